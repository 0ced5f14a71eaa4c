"""The served model as the gateway knows it: its tokenizer and its limits, and none of its weights."""

from collections.abc import Collection, Sequence
from typing import Any

from deployments.api.errors import UnknownModel
from deployments.api.schema import Conversation, Message, Tool
from deployments.api.strict_json import parse_json
from specdec_core.errors import InvalidRequest
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings
from specdec_core.text.chat import ChatPrompt, ChatTemplate
from specdec_core.text.codec import Codec


class ServedModel:
    def __init__(self, settings: ModelSettings) -> None:
        checkpoint = fetch(settings, weights=False)
        tokenizer = checkpoint.tokenizer
        self.name = checkpoint.short_name
        self._names = {self.name, settings.model}
        self.context_length = checkpoint.context_length
        self.vocab_size = checkpoint.vocab_size
        self.eos_token_ids = checkpoint.eos_token_ids
        self.codec = Codec(tokenizer.backend_tokenizer)
        self._template = ChatTemplate(tokenizer.renderer)

    def check_name(self, name: str | None) -> None:
        if name and name not in self._names:
            raise UnknownModel(f"this service has only {self.name!r}, not {name!r}", "model")

    def check_ids(self, token_ids: Collection[int], field: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequest(
                    f"token id {token_id} is outside the vocabulary, 0 to {self.vocab_size - 1}", field
                )

    def encode(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        """Text that cannot fit the context, however it falls into tokens, is refused without that work."""
        if len(text) > self.context_length * self.codec.max_token_chars:
            limit = f"the context's limit of {self.context_length} tokens"
            raise InvalidRequest(f"has {len(text)} characters, far more than {limit}", field)
        return self.codec.encode(text, add_special_tokens=add_special_tokens)

    def render(self, conversation: Conversation, tools: Sequence[Tool]) -> ChatPrompt:
        return self._template.render(
            [_for_template(message, f"messages[{i}]") for i, message in enumerate(conversation.messages)],
            [tool.model_dump(exclude_none=True) for tool in tools],
            conversation.chat_template_kwargs,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
        )


def _for_template(message: Message, field: str) -> dict[str, Any]:
    calls = []
    for i, call in enumerate(message.tool_calls):
        arguments = parse_json(call.function.arguments or "{}", f"{field}.tool_calls[{i}].function.arguments")
        function = {"name": call.function.name, "arguments": arguments}
        calls.append({"id": call.id, "type": "function", "function": function})
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning or message.reasoning_content,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in message.content),
    } | {name: value for name, value in optional.items() if value}
