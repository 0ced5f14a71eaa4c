"""A request's options as plain values, whichever API or caller they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from specdec_core.settings import Ahead, DrafterName

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """docs/api.md describes each. The defaults are greedy."""

    max_tokens: int | None = None  # None or -1: the rest of the context, to which a larger number is cut too
    min_tokens: int = 0
    n: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None or -1: random
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the best tokens to give beside each token
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # None: to a prompt, and not to messages
    echo: bool = False  # for a prompt alone
    cache_salt: str = ""
    prompt_cache_key: str = ""
    user: str = ""
    user_id: str = ""
    caller: str = ""
    resume_token_ids: Sequence[Sequence[int]] = ()  # for each choice, what a request that broke off had produced

    depth: int | None = None
    drafters: Sequence[DrafterName] | None = None
    ahead: Ahead | None = None
    prediction: str = ""  # text that much of the answer is expected to repeat

    # The form of the answer: at most one of the first four.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    strict: bool = False  # refuse a schema that cannot be enforced in full
    whitespace_pattern: str | None = None  # between the values of JSON

    # For messages alone.
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's shape
    tool_choice: str | Mapping[str, Any] = "auto"  # "auto", "none", "required", a tool's name, or OpenAI's object
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def shapes_answer(self) -> bool:
        return any(each is not None for each in (self.json_schema, self.regex, self.choices, self.grammar))
