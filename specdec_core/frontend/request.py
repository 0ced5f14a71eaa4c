"""The one validated request. Every HTTP dialect, gRPC, the client and `LLM` make one of these.

To add an option, declare it here and under the same name in protos/inference.proto. docs/api.md describes each.
"""

import difflib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from specdec_core.errors import InvalidRequest
from specdec_core.frontend import limits
from specdec_core.frontend.conversation import (
    Message,
    ToolChoice,
    ToolChoiceFields,
    Tools,
    join_parts,
    leave_out_old_media,
)
from specdec_core.frontend.fields import (
    ONE_OR_MANY,
    AnswerFormat,
    Fields,
    JsonObject,
    Name,
    OtherFile,
    RequestMetadata,
    ResponseFormat,
    Speculation,
    TokenIds,
    UserName,
    drop_nulls,
)
from specdec_core.frontend.strict_json import Json, parse_json
from specdec_core.text.chat.messages import ReasoningEffort

MIN_LIKENESS = 0.85  # takes "temprature" for a typing error, and no field of another server


def _as_prompts(prompt: Any) -> Any:
    """Make a list of prompts, each either text or token ids."""
    is_one = not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list))
    prompts = [prompt] if is_one else prompt
    if len(prompts) > limits.MAX_CHOICES:
        raise ValueError(f"holds more prompts than the limit of {limits.MAX_CHOICES}")
    if not all(isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) <= {int}) for one in prompts):
        raise ValueError("should be text, token ids, or a list of either")
    return prompts


def _read_logprobs(value: Any) -> Any:
    if isinstance(value, bool):
        return 0 if value else None
    return value


def _read_prediction(value: Any) -> Any:
    return join_parts(value.get("content"), separator="") if isinstance(value, dict) else value


MaxTokens = Annotated[int, Field(ge=-1, description="-1 is the rest of the context, to which more is cut too.")]
NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARS)]


class Request(Fields):
    """A prompt or messages, with every option that bears on the answer."""

    # Other names that a field is taken under, each with the path of that field.
    ALIASES: ClassVar[Mapping[str, str]] = {
        **{name: f"speculation.{name}" for name in Speculation.model_fields},
        **{name: f"structured_outputs.{name}" for name in ("regex", "grammar", "whitespace_pattern")},
        "choices": "structured_outputs.choice",
        "chat_template_kwargs_json": "chat_template_kwargs",
        "structured_outputs_json": "structured_outputs",
    }

    prompt: Annotated[
        list[str | list[int]],
        BeforeValidator(_as_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
    ] = Field(default=[])
    messages: list[Message] = Field(default=[], min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    model: Name | None = None
    add_special_tokens: bool | None = Field(default=None, description="Left out: to a prompt, and not to messages.")

    # When to stop.
    max_tokens: MaxTokens | None = None
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    stop: Annotated[list[Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True), ONE_OR_MANY] = Field(default=[])
    stop_token_ids: TokenIds = Field(default=[], max_length=limits.MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    prewarm: bool = Field(default=False, description="Read the prompt into the prefix cache, and generate nothing.")

    # Sampling.
    n: int = Field(default=1, ge=1, le=limits.MAX_N)
    temperature: float | None = Field(default=None, ge=0, le=100, description="0 is greedy.")
    top_k: int = Field(default=0, ge=-1, lt=2**31, description="0 and -1 turn it off.")
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="-1 is random.")
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Bias] = Field(
        default={}, max_length=limits.MAX_LISTED_TOKENS, fail_fast=True
    )

    # The form of the answer. `answer_format` joins these.
    response_format: ResponseFormat | None = None
    structured_outputs: AnswerFormat | None = None
    json_schema: JsonObject | None = None
    strict: bool = False

    # To fill in the middle, after a prompt of text.
    suffix: str | None = None
    input_extra: list[OtherFile] = Field(default=[], max_length=limits.MAX_MESSAGES, fail_fast=True)

    # For messages alone.
    tools: Tools = Field(default=[])
    tool_choice: ToolChoice = Field(default=ToolChoiceFields(type="auto"))
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: JsonObject = Field(default={})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"

    # What the reply holds.
    echo: bool = False
    logprobs: Annotated[NumLogprobs | None, BeforeValidator(_read_logprobs, json_schema_input_type=bool | int)] = None
    skip_special_tokens: bool = True
    return_rounds: bool = False
    return_progress: bool = False

    # These change only the speed.
    speculation: Speculation = Field(default_factory=Speculation)
    prediction: Annotated[str, BeforeValidator(_read_prediction, json_schema_input_type=Json | str)] = ""
    resume_token_ids: list[TokenIds] = Field(default=[], max_length=limits.MAX_CHOICES, fail_fast=True)
    cache_salt: Name = ""
    prompt_cache_key: Name = ""
    user: UserName = ""
    metadata: RequestMetadata = Field(default_factory=RequestMetadata)

    # No option: validation lists here what it has left out, for the reply.
    warnings: SkipJsonSchema[list[str]] = Field(default=[], exclude=True)

    @classmethod
    def normalise(cls, data: Json) -> Json:
        for alias in [name for name in data if name in cls.ALIASES]:
            set_field(data, cls.ALIASES[alias], data.pop(alias), alias)
        if isinstance(data.get("structured_outputs"), str):
            data["structured_outputs"] = parse_json(data["structured_outputs"], "structured_outputs")
        names, mode = data.pop("allowed_tools", None), data.get("tool_choice", "auto")
        if names is not None and mode in ("auto", "required"):
            if not names:
                raise InvalidRequest('allows no tool; send tool_choice "none" for that', "allowed_tools")
            tools = [{"name": name} for name in (names[: limits.MAX_TOOLS + 1] if isinstance(names, list) else [names])]
            data["tool_choice"] = {"allowed_tools": {"mode": mode, "tools": tools}}
        data["warnings"] = []
        if isinstance(messages := data.get("messages"), list) and len(messages) <= limits.MAX_MESSAGES:
            data["messages"] = leave_out_old_media(messages, data["warnings"])
        return data

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.prompt and self.messages:
            raise InvalidRequest("give either this or messages", "prompt")
        if len(self.prompt) * self.n > limits.MAX_CHOICES:
            raise InvalidRequest(f"times the number of prompts is over the limit of {limits.MAX_CHOICES} choices", "n")
        if self.messages and self.echo:
            raise InvalidRequest("needs a prompt, not messages", "echo")
        if self.suffix is not None and (self.messages or self.echo or not all(isinstance(p, str) for p in self.prompt)):
            raise InvalidRequest("needs a prompt of text, and no echo", "suffix")
        if self.input_extra and self.suffix is None:
            raise InvalidRequest("needs a suffix", "input_extra")
        needs_messages = {
            "tools": self.tools,
            "tool_choice": self.tool_choice["type"] not in ("auto", "none"),
            "reasoning_effort": self.reasoning_effort not in (None, "none"),
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        for name, is_given in needs_messages.items():
            if is_given and not self.messages:
                raise InvalidRequest("is not supported with a prompt; send messages", name)
        return self

    def answer_format(self) -> AnswerFormat | None:
        """What the answer must match, whichever field said it. None leaves the answer free."""
        outputs = self.structured_outputs or AnswerFormat()
        wanted = self.response_format or ResponseFormat(type="text")
        schema = self.json_schema if wanted.schema_ is None else wanted.schema_
        if self.json_schema not in (None, schema):
            raise InvalidRequest("differs from the schema in response_format", "json_schema")
        if outputs.num_constraints:
            if schema is not None:
                raise InvalidRequest("cannot be combined with a schema in another field", "structured_outputs")
            schema = outputs.json_schema
        elif schema is None:
            if not (outputs.json_object or wanted.type == "json_object"):
                return None
            schema = {"type": "object"}
        changes = {
            "json_schema": schema,
            "json_object": False,
            "strict": self.strict or wanted.strict or outputs.strict,
            "whitespace_pattern": " " if outputs.disable_any_whitespace else outputs.whitespace_pattern,
        }
        return outputs.model_copy(update=changes)

    @classmethod
    def field_names(cls) -> Collection[str]:
        """Every name that a caller may give."""
        return {*cls.model_fields, *cls.ALIASES, "allowed_tools"} - {"warnings"}

    @classmethod
    def refuse_misspelling(cls, name: str, min_likeness: float = MIN_LIKENESS) -> None:
        """Raise if this unknown name is close to that of a field."""
        if meant := difflib.get_close_matches(name[:100], cls.field_names(), n=1, cutoff=min_likeness):
            raise InvalidRequest(f"is not a field; did you mean {meant[0]!r}?", name)


def set_field(data: Json, path: str, value: Any, alias: str) -> None:
    """Put a value that was given as `alias` at `path`, which is `name` or `parent.name`."""
    parent, _, name = path.rpartition(".")
    holder = data
    if value == "":  # as clients of llama.cpp send `grammar` when they have none
        return
    if parent:
        if not isinstance(data.get(parent, {}), dict):
            raise InvalidRequest("should be a JSON object", parent)
        holder = data[parent] = drop_nulls(data.get(parent, {}))
    if holder.setdefault(name, value) != value:
        raise InvalidRequest(f"means the same as {path}, and the two differ", alias)
