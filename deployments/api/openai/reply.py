"""Writes deltas in the shapes of OpenAI's completions and chat APIs."""

import time

from deployments.api.common.calls import new_reply_id
from deployments.api.common.request import HttpRequest
from deployments.api.common.streaming import ReplyWriter, data_event
from specdec_core.frontend.deltas import Delta, Logprob, Position, Usage, merge, round_fields
from specdec_core.frontend.strict_json import Json
from specdec_core.text.escaping import REPLACEMENT
from specdec_core.text.tools.calls import ToolCall, ToolCallDelta

DONE = "data: [DONE]\n\n"


class ChoiceWriter(ReplyWriter):
    """Writes the reply to one request, as a list of choices."""

    def __init__(self, request: HttpRequest, model_name: str) -> None:
        self._request = request
        self._is_chat = bool(request.messages)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": new_reply_id("chatcmpl-" if self._is_chat else "cmpl-"),
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._started: set[int] = set()  # choices that have had a chunk
        self._held: dict[int, Delta] = {}  # by choice, tokens that have given no text yet

    def body(self, deltas: list[Delta]) -> Json:
        choices, last = [self._choice(whole) for whole in merge(deltas)], deltas[-1]
        return self._head | {"choices": choices, "usage": _usage(last.usage)} | _figures(last)

    def events(self, delta: Delta) -> str:
        if delta.progress:
            return data_event(self._head | {"choices": [], "prompt_progress": delta.progress._asdict()})
        if earlier := self._held.pop(delta.index, None):
            earlier.extend(delta)
            delta = earlier
        # Benchmarks take a completion's first chunk for its first token, so that one is never empty.
        if not (self._is_chat or delta.index in self._started or delta.text or delta.finish_reason):
            self._held[delta.index] = delta
            return ""
        chunk = self._head | {"choices": [self._choice(delta)]}
        self._started.add(delta.index)
        options = self._request.stream_options
        if options.include_usage:
            chunk["usage"] = _usage(delta.usage) if options.continuous_usage_stats else None
        if not delta.metrics:
            return data_event(chunk)
        chunks = [chunk]
        if options.include_usage:
            chunks.append(self._head | {"choices": [], "usage": _usage(delta.usage)})
        chunks[-1] |= _figures(delta)
        return "".join(map(data_event, chunks)) + DONE

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if not self._is_chat:
            choice["text"] = delta.text
        elif self._request.stream:
            choice["delta"] = self._message_delta(delta)
        else:
            choice["message"] = _message(delta)
        if self._request.logprobs is not None and self._is_chat:
            choice["logprobs"] = {"content": [position.as_dict() for position in delta.logprobs]}
        elif self._request.logprobs is not None:
            choice["logprobs"] = _completion_logprobs(delta.logprobs)
        if self._request.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        if self._request.return_token_origins:
            choice["token_origins"] = [{"text": token.text, "origin": token.origin} for token in delta.tokens]
        if self._request.return_token_origins or self._request.return_rounds:
            choice["rounds"] = [round_fields(record) for record in delta.rounds]
        return choice

    def _message_delta(self, delta: Delta) -> Json:
        message = _reasoning(delta)
        if delta.index not in self._started:
            message["role"] = "assistant"
        if delta.text or not (delta.reasoning or delta.call_deltas):
            message["content"] = delta.text
        if delta.call_deltas:
            message["tool_calls"] = [_call_delta(piece) for piece in delta.call_deltas]
        return message


def _figures(last: Delta) -> Json:
    return {"metrics": last.metrics} | ({"warnings": list(last.warnings)} if last.warnings else {})


def _message(whole: Delta) -> Json:
    message = {"role": "assistant", "content": whole.text} | _reasoning(whole)
    if whole.tool_calls:
        message |= {"content": whole.text or None, "tool_calls": [_tool_call(call) for call in whole.tool_calls]}
    return message


def _reasoning(delta: Delta) -> Json:
    """The reasoning under both of its names, since clients are divided between them."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}


def _tool_call(call: ToolCall | ToolCallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(piece: ToolCallDelta) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index} | _tool_call(piece)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }


def _completion_logprobs(positions: list[Position]) -> Json:
    return {
        "tokens": [_label(position.token) for position in positions],
        "token_logprobs": [position.token.value for position in positions],
        "top_logprobs": [_top_by_label(position) for position in positions],
        "text_offset": [position.text_offset for position in positions],
    }


def _top_by_label(position: Position) -> dict[str, float | None] | None:
    """The best tokens and the chosen one. Of two with the same text, the better stays."""
    if position.token.value is None:
        return None
    top: dict[str, float | None] = {}
    for logprob in [*position.top, position.token]:
        top.setdefault(_label(logprob), logprob.value)
    return top


def _label(logprob: Logprob) -> str:
    if REPLACEMENT in logprob.text:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.utf8)
    return logprob.text
