"""Makes a request from the arguments of a Python call, for the client and `LLM` alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from specdec_core.errors import InvalidRequest
from specdec_core.frontend.request import Request
from specdec_core.frontend.strict_json import to_json
from specdec_core.proto.inference_pb2 import GenerateReply, Message

PromptMessage = Message | GenerateReply | Mapping[str, Any]  # a reply stands for the assistant's turn that it was
Prompt = str | Sequence[int] | Sequence[PromptMessage]  # text, token ids or chat messages
Options = dict[str, Any]  # the fields of `Request`, by name. None leaves one unset


def make_request(prompt: Prompt, options: Mapping[str, Any]) -> Request:
    """Validate a call's arguments. Raises `InvalidRequest`, also for a name that is no option."""
    if unknown := options.keys() - (set(Request.field_names()) - {"prompt", "messages"}):
        Request.refuse_misspelling(min(unknown), min_likeness=0.6)
        raise InvalidRequest("is not a field", min(unknown))
    return Request.parse(to_json(_prompt_field(prompt) | dict(options)))


def _prompt_field(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise InvalidRequest("should be text, a list of token ids or a list of messages", "prompt")
    items = list(prompt)
    if items and isinstance(items[0], str):
        raise InvalidRequest("should be one prompt, not a list of them", "prompt")
    if items and isinstance(items[0], Message | GenerateReply | Mapping):
        return {"messages": [_as_message(turn) for turn in items]}
    return {"prompt": [items]}


def _as_message(turn: PromptMessage) -> Any:
    if isinstance(turn, GenerateReply):
        return {"role": "assistant", "content": turn.text, "reasoning": turn.reasoning, "tool_calls": turn.tool_calls}
    return turn
