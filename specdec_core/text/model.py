"""A model as text knows it: its tokenizer, its chat template and its limits, and none of its weights."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

from specdec_core.errors import ContextOverflow, InvalidRequest
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.text.chat import ChatPrompt, ChatTemplate, ReasoningEffort, Tools
from specdec_core.text.codec import Codec
from specdec_core.text.history import read_messages
from specdec_core.text.quoting import ControlTokens
from specdec_core.text.tools.formats import TAGS


class ChatOptions(Protocol):
    """The fields of a request that steer the chat template."""

    @property
    def reasoning_effort(self) -> ReasoningEffort | None: ...
    @property
    def chat_template_kwargs(self) -> Mapping[str, Any]: ...
    @property
    def add_generation_prompt(self) -> bool: ...
    @property
    def continue_final_message(self) -> bool: ...


class TextModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.context_length = checkpoint.context_length
        self.vocab_size = checkpoint.vocab_size
        self.eos_token_ids = checkpoint.eos_token_ids
        self.codec = Codec(checkpoint.tokenizer.backend_tokenizer)
        self._template = ChatTemplate(checkpoint.tokenizer.renderer)
        # Some tokenizers, such as DeepSeek's, do not mark the tokens that start a turn as special.
        in_turns = {text for text in self.codec.added_ids if text.strip() and text in self._template.sample}
        self.control_tokens = ControlTokens(self.codec.special_ids.keys() | (in_turns - TAGS))

    def check_ids(self, token_ids: Collection[int], field: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequest(
                    f"token id {token_id} is outside the vocabulary, 0 to {self.vocab_size - 1}", field
                )

    def check_length(self, text: str, field: str) -> None:
        """Text that cannot fit the context, however it falls into tokens, is refused without that work."""
        if (at_least := len(text) // self.codec.max_token_chars) > self.context_length:
            raise ContextOverflow(at_least, self.context_length, field)

    def render(self, messages: Iterable[Mapping[str, Any]], tools: Tools, options: ChatOptions) -> ChatPrompt:
        """Only the template writes control tokens, but system and assistant turns may use the tags of replies."""
        quote = self.control_tokens.quote
        turns = [
            quote(turn, TAGS if turn["role"] in ("system", "assistant") else ()) for turn in read_messages(messages)
        ]
        if not turns:
            raise InvalidRequest("is empty", "messages")
        shown = [{"type": "function", "function": _without_strict(tool["function"])} for tool in tools]
        return self._template.render(
            turns,
            quote(shown),
            reasoning_effort=options.reasoning_effort,
            chat_template_kwargs=quote(dict(options.chat_template_kwargs)),
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
        )


def _without_strict(function: Mapping[str, Any]) -> dict[str, Any]:
    """In one order, so that every API gives the same prompt."""
    return {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}
