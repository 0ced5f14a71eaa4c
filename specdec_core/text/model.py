"""The text side of a model: its tokenizer, its chat template and its limits, and none of its weights."""

import functools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from specdec_core.errors import ContextOverflow, InvalidRequest
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.models.tokenizer import BARRED_MARK, marks_in
from specdec_core.text.chat import jinja
from specdec_core.text.chat.messages import ChatTurn, ReasoningEffort, read_messages
from specdec_core.text.chat.template import MAX_RENDER_SECONDS, ChatPrompt, ChatTemplate, Tools
from specdec_core.text.codec import Codec
from specdec_core.text.cpu_limit import cpu_limit
from specdec_core.text.escaping import ControlTokens
from specdec_core.text.infill import find_infill_format
from specdec_core.text.tools.formats import TAGS

MAX_TEMPLATE_KWARGS_CHARS = 1 << 20  # as JSON. A template may repeat a variable for each message


class ChatOptions(Protocol):
    """The fields of a request that steer the chat template."""

    reasoning_effort: ReasoningEffort | None
    chat_template_kwargs: dict[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool


class TextModel:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None = None) -> None:
        """`chat_template` is the source of one to use in place of the model's own."""
        tokenizer = checkpoint.tokenizer
        if chat_template is not None:
            jinja.check_template(chat_template)
            tokenizer = tokenizer.with_chat_template(chat_template)
        self.context_length = checkpoint.context_length
        self.vocab_size = checkpoint.vocab_size
        self.eos_token_ids = checkpoint.eos_token_ids
        self.codec = Codec(tokenizer.backend_tokenizer)
        self._template = ChatTemplate(tokenizer)
        self._infill = find_infill_format(self.codec.added_ids)
        self.infill_stop_ids = self._infill.stop_ids if self._infill else frozenset()

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What an operator should be told at load."""
        return self._template.notes()

    @functools.cached_property
    def control_tokens(self) -> ControlTokens:
        """The tokens that structure a conversation. Many files mark only some of them as special."""
        sample, in_template = self._template.sample(), marks_in(self._template.source)
        infill_marks = [self.codec.tokenizer.id_to_token(token_id) for token_id in self.infill_stop_ids]
        known = TAGS.union(self.codec.special_ids, in_template, infill_marks)
        return ControlTokens(
            [
                text
                for text in self.codec.added_ids
                if text in known or BARRED_MARK.fullmatch(text) or (text.strip() and text in sample)
            ]
        )

    def check_ids(self, token_ids: Collection[int], field: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequest(
                    f"token id {token_id} is outside the vocabulary, 0 to {self.vocab_size - 1}", field
                )

    def check_length(self, text: str, field: str) -> None:
        """Text that cannot fit the context, however it falls into tokens, is refused without that work."""
        if len(text) <= self.context_length:
            return
        if (at_least := len(text) // self.codec.max_token_chars) > self.context_length:
            raise ContextOverflow(at_least, self.context_length, field)

    def render(self, messages: Iterable[Mapping[str, Any]], tools: Tools, options: ChatOptions) -> ChatPrompt:
        """Apply the chat template. Only it writes control tokens: where a caller's text spells one, it stays text."""
        escape = self.control_tokens.escape
        if len(json.dumps(options.chat_template_kwargs, ensure_ascii=False)) > MAX_TEMPLATE_KWARGS_CHARS:
            raise InvalidRequest(f"is over the limit of {MAX_TEMPLATE_KWARGS_CHARS} characters", "chat_template_kwargs")
        with cpu_limit(MAX_RENDER_SECONDS, "reading them", "messages"):
            turns = [self._escape_turn(turn) for turn in read_messages(messages)]
        shown = [{"type": "function", "function": _without_strict(tool["function"])} for tool in tools]
        return self._template.render(
            turns,
            escape(shown),
            reasoning_effort=options.reasoning_effort,
            chat_template_kwargs=escape(options.chat_template_kwargs),
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
        )

    def infill_ids(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> list[int]:
        """The prompt for the text between `prefix` and `suffix`. `files` are the names and texts of other files."""
        if not self._infill:
            raise InvalidRequest("this model has no tokens for filling in the middle", "suffix")
        prompt = self._infill.prompt(*self.control_tokens.escape([prefix, suffix, files]))
        self.check_length(prompt, "prompt")
        return self.codec.encode(prompt, add_special_tokens=True)

    def _escape_turn(self, turn: ChatTurn) -> ChatTurn:
        """The system's and the assistant's own text may use the tags of replies, as a reply that is sent back does."""
        fields_with_tags = ("content", "reasoning_content") if turn["role"] in ("system", "assistant") else ()
        return {
            key: self.control_tokens.escape(value, TAGS if key in fields_with_tags else ())
            for key, value in turn.items()
        }


def _without_strict(function: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the model is shown, in one order, so that every API gives the same prompt."""
    return {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}
