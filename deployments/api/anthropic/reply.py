"""Writes deltas in the shapes of Anthropic's Messages API."""

import json

from deployments.api.common.blocks import BlockKind, BlockWriter, Events
from deployments.api.common.calls import new_reply_id
from deployments.api.common.errors import anthropic_error, status_of
from specdec_core.frontend.deltas import Delta, Usage
from specdec_core.frontend.strict_json import Json

SIGNATURE = "unsigned"  # some clients drop a thinking block that has none. Nothing checks it on the way back
_BLOCK_TYPES = {"reasoning": "thinking", "text": "text"}  # each is also the name of the field that holds the text
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageWriter(BlockWriter):
    def __init__(self, model_name: str, thinking_budget: int | None) -> None:
        self._thinking_budget = thinking_budget
        self._blocks: list[Json] = []
        message = {
            "id": new_reply_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }
        super().__init__(message)

    def _start(self, usage: Usage) -> Events:
        yield {"type": "message_start", "message": self._reply | {"usage": _usage(usage)}}

    def _heartbeat(self) -> Json:
        return {"type": "ping"}

    def _open_block(self, kind: BlockKind) -> Events:
        name = _BLOCK_TYPES[kind]
        yield self._add({"type": name, name: ""} | ({"signature": ""} if kind == "reasoning" else {}))

    def _open_call(self, call_id: str, name: str) -> Events:
        yield self._add({"type": "tool_use", "id": call_id, "name": name, "input": {}})

    def _fill_block(self, kind: BlockKind, text: str) -> Events:
        if kind == "call":
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
        else:
            yield self._event("delta", delta={"type": f"{_BLOCK_TYPES[kind]}_delta", _BLOCK_TYPES[kind]: text})

    def _close_block(self, kind: BlockKind, text: str, *, is_cut: bool) -> Events:
        if kind != "call":
            self._blocks[-1][_BLOCK_TYPES[kind]] = text
        elif not is_cut:
            self._blocks[-1]["input"] = json.loads(text)
        if kind == "reasoning":
            self._blocks[-1]["signature"] = SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        yield self._event("stop")

    def _finish(self, last: Delta) -> Events:
        reason = _STOP_REASONS[last.finish_reason or "stop"]
        stop_string = last.stop_string if reason == "end_turn" else None
        ending = {"stop_reason": "stop_sequence" if stop_string else reason, "stop_sequence": stop_string}
        self._reply |= ending | {"usage": _usage(last.usage)}
        if self._thinking_budget and last.usage.reasoning_tokens > self._thinking_budget:
            warning = f"thinking.budget_tokens: not enforced, and the thinking took {last.usage.reasoning_tokens}"
            self._reply.setdefault("warnings", []).append(warning)
        totals = {name: self._reply[name] for name in ("usage", "metrics", "warnings") if name in self._reply}
        yield {"type": "message_delta", "delta": ending} | totals
        yield {"type": "message_stop"}

    def _fail(self, error: Exception) -> Events:
        yield anthropic_error(error, status_of(error).http)

    def _add(self, block: Json) -> Json:
        self._blocks.append(block)
        return self._event("start", content_block=block)

    def _event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}


def _usage(usage: Usage) -> Json:
    """Usage in this API's shape, where `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
