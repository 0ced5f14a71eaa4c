"""Deltas in the shapes of OpenAI's replies and chunks."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from deployments.api.common.calls import new_reply_id
from deployments.api.common.events import Delta, Logprob, Position, ToolCall, Usage, merge
from deployments.api.openai.request import ChatRequest, Request
from specdec_core.request import RoundRecord
from specdec_core.text.codec import REPLACEMENT

Json = dict[str, Any]


class Writer:
    """Writes the reply to one request."""

    def __init__(self, request: Request, model_name: str) -> None:
        self._request = request
        self._is_chat = isinstance(request, ChatRequest)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": new_reply_id("chatcmpl-" if self._is_chat else "cmpl-"),
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._started: set[int] = set()  # choices that have had a chunk
        self._num_calls = Counter[int]()  # sent so far, by choice

    def body(self, deltas: list[Delta]) -> Json:
        choices, last = [self._choice(whole) for whole in merge(deltas)], deltas[-1]
        return self._head | {"choices": choices, "usage": _usage(last.usage)} | _figures(last)

    async def chunks(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[Json]:
        options = self._request.stream_options
        held: dict[int, Delta] = {}
        async for delta in deltas:
            if earlier := held.pop(delta.index, None):
                earlier.extend(delta)
                delta = earlier
            # Benchmarks take a completion's first chunk for its first token, so that one is never empty.
            if not (self._is_chat or delta.index in self._started or delta.text or delta.finish_reason):
                held[delta.index] = delta
                continue
            chunk = self._head | {"choices": [self._choice(delta)]}
            self._started.add(delta.index)
            if options.include_usage:
                chunk["usage"] = _usage(delta.usage) if options.continuous_usage_stats else None
            if delta.metrics and options.include_usage:
                yield chunk
                chunk = self._head | {"choices": [], "usage": _usage(delta.usage)}
            yield chunk | _figures(delta) if delta.metrics else chunk

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if not self._is_chat:
            choice["text"] = delta.text
        elif self._request.stream:
            choice["delta"] = self._message_delta(delta)
        else:
            choice["message"] = _message(delta)
        if self._request.num_logprobs is not None:
            choice["logprobs"] = (_chat_logprobs if self._is_chat else _completion_logprobs)(delta.logprobs)
        if self._request.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        if self._request.return_token_origins:
            choice["token_origins"] = [{"text": token.text, "origin": token.origin} for token in delta.tokens]
            choice["rounds"] = [_round(record) for record in delta.rounds]
        return choice

    def _message_delta(self, delta: Delta) -> Json:
        message = _reasoning(delta)
        if delta.index not in self._started:
            message["role"] = "assistant"
        if delta.text or not (delta.reasoning or delta.tool_calls):
            message["content"] = delta.text
        if delta.tool_calls:
            numbered = enumerate(delta.tool_calls, self._num_calls[delta.index])
            message["tool_calls"] = [{"index": i} | _tool_call(call) for i, call in numbered]
            self._num_calls[delta.index] += len(delta.tool_calls)
        return message


def _figures(last: Delta) -> Json:
    return {"metrics": last.metrics} | ({"warnings": list(last.warnings)} if last.warnings else {})


def _message(whole: Delta) -> Json:
    message = {"role": "assistant", "content": whole.text} | _reasoning(whole)
    if whole.tool_calls:
        message |= {"content": whole.text or None, "tool_calls": [_tool_call(call) for call in whole.tool_calls]}
    return message


def _reasoning(delta: Delta) -> Json:
    """Clients are divided between the two names."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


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


def _round(record: RoundRecord) -> Json:
    return {
        "drafter": record.drafter,
        "num_drafted": record.num_drafted,
        "num_accepted": record.num_accepted,
        "draft_ms": 1e3 * record.draft_s,
        "link_ms": 1e3 * record.link_s,
        "verify_ms": 1e3 * record.verify_s,
        "is_probe": record.is_probe,
    }


def _chat_logprobs(positions: list[Position]) -> Json:
    def entry(logprob: Logprob) -> Json:
        return {"token": logprob.text, "logprob": logprob.value, "bytes": list(logprob.utf8)}

    return {"content": [entry(p.token) | {"top_logprobs": [entry(top) for top in p.top]} for p in positions]}


def _completion_logprobs(positions: list[Position]) -> Json:
    return {
        "tokens": [_key(position.token) for position in positions],
        "token_logprobs": [position.token.value for position in positions],
        "top_logprobs": [_top_by_key(position) for position in positions],
        "text_offset": [position.text_offset for position in positions],
    }


def _top_by_key(position: Position) -> dict[str, float | None] | None:
    """The best tokens and the chosen one. Of two with the same text, the better stays."""
    if position.token.value is None:
        return None
    top: dict[str, float | None] = {}
    for logprob in [*position.top, position.token]:
        top.setdefault(_key(logprob), logprob.value)
    return top


def _key(logprob: Logprob) -> str:
    if REPLACEMENT in logprob.text:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.utf8)
    return logprob.text
