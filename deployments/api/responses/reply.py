"""Writes deltas in the shapes of OpenAI's Responses API."""

import itertools
import json
import time
import uuid
from typing import Any

from pydantic_core import from_json

from deployments.api.common.blocks import BlockKind, BlockWriter, Events
from deployments.api.common.calls import new_reply_id
from deployments.api.common.errors import openai_error
from deployments.api.common.request import HttpRequest
from deployments.api.responses.request import ResponsesRequest
from specdec_core.frontend.deltas import Delta, Usage
from specdec_core.frontend.strict_json import Json

_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}  # each also names the part's events


class ResponseWriter(BlockWriter):
    CAN_MARK_CALL_INCOMPLETE = True

    def __init__(self, request: ResponsesRequest, chat: HttpRequest, model_name: str) -> None:
        self._offered = request.offered
        self._items: list[Json] = []
        self._numbers = itertools.count()
        self._logprobs: list[Json] = []
        self._num_logprobs_sent = 0
        self._num_input_chars = 0  # sent of the open call, if its tool is a custom one
        response = {
            "id": new_reply_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "previous_response_id", "usage")),
            "store": False,
            "background": False,
            "text": {"format": request.text.format or {"type": "text"}},
            **request.model_dump(include={"instructions", "max_output_tokens", "metadata", "reasoning"}),
            **request.model_dump(include={"tools", "tool_choice"}),
            **chat.model_dump(include={"temperature", "top_p", "top_logprobs", "parallel_tool_calls", "truncation"}),
        }
        super().__init__(response)

    def _read(self, delta: Delta) -> Events:
        self._logprobs += [position.as_dict() for position in delta.logprobs]
        return super()._read(delta)

    def _start(self, usage: Usage) -> Events:
        yield self._event("created", response=self._reply)
        yield self._heartbeat()

    def _heartbeat(self) -> Json:
        """An `in_progress` event, since Codex counts only events as signs of life, and not comments."""
        return self._event("in_progress", response=self._reply)

    def _open_block(self, kind: BlockKind) -> Events:
        if kind == "reasoning":
            yield self._add({"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []})
        else:
            yield self._add({"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []})
        yield self._item_event("content_part.added", content_index=0, part=_part(kind, "", []))

    def _open_call(self, call_id: str, name: str) -> Events:
        tool, self._num_input_chars = self._offered[name], 0
        if tool.is_custom:
            item = {"id": _new_id("ctc"), "type": "custom_tool_call", "input": ""}
        else:
            item = {"id": _new_id("fc"), "type": "function_call", "arguments": ""}
        item |= {"call_id": call_id, "name": tool.name}
        yield self._add(item | ({"namespace": tool.namespace} if tool.namespace else {}))

    def _fill_block(self, kind: BlockKind, text: str) -> Events:
        if kind == "reasoning":
            yield self._item_event("reasoning_text.delta", content_index=0, delta=text)
        elif kind == "text":
            logprobs, self._num_logprobs_sent = self._logprobs[self._num_logprobs_sent :], len(self._logprobs)
            yield self._item_event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)
        elif "arguments" in self._items[-1]:
            yield self._item_event("function_call_arguments.delta", delta=text)
        else:
            yield from self._fill_input(_input_so_far("".join(self._pieces)))

    def _fill_input(self, text: str) -> Events:
        """Send what is new in a custom tool's input."""
        if new_text := text[self._num_input_chars :]:
            self._num_input_chars = len(text)
            yield self._item_event("custom_tool_call_input.delta", delta=new_text)

    def _close_block(self, kind: BlockKind, text: str, *, is_cut: bool) -> Events:
        status = "incomplete" if is_cut else "completed"
        if kind == "call":
            item, field = self._items[-1], "arguments"
            if "input" in item:
                field, text = "input", _input_so_far(text) if is_cut else _custom_input(text)
                yield from self._fill_input(text)
            yield self._item_event(f"{item['type']}_{field}.done", name=item["name"], **{field: text})
            yield self._done(status=status, **{field: text})
            return
        part = _part(kind, text, self._logprobs)
        scores = {"logprobs": self._logprobs} if kind == "text" else {}
        yield self._item_event(f"{_PART_TYPES[kind]}.done", content_index=0, text=text, **scores)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._done(content=[part], status=status)

    def _finish(self, last: Delta) -> Events:
        if last.finish_reason == "length":
            self._reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._reply |= {"status": "completed", "completed_at": int(time.time())}
        self._reply["usage"] = _usage(last.usage)
        yield self._event(self._reply["status"], response=self._reply)

    def _fail(self, error: Exception) -> Events:
        """Send `error`, at which the `openai` package raises, and then `response.failed`, which other clients await."""
        details = openai_error(error)
        yield details | {"type": "error", "sequence_number": next(self._numbers), "error": details}
        code = {"rate_limit_error": "rate_limit_exceeded", "invalid_request_error": "invalid_prompt"}
        failure = {"code": code.get(details["type"], "server_error"), "message": details["message"]}
        yield self._event("failed", response=self._reply | {"status": "failed", "error": failure})

    def _add(self, item: Json) -> Json:
        self._items.append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _done(self, **fields: Any) -> Json:
        self._items[-1] |= fields
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _part(kind: BlockKind, text: str, logprobs: list[Json]) -> Json:
    extras = {"annotations": [], "logprobs": logprobs} if kind == "text" else {}
    return {"type": _PART_TYPES[kind], "text": text, **extras}


def _input_so_far(arguments: str) -> str:
    """The start of a custom tool's input, from the start of the arguments that hold it."""
    try:
        text = from_json(arguments, allow_partial="trailing-strings").get("input")
    except ValueError:  # as between the two escapes of one character
        return ""
    return text if isinstance(text, str) else ""


def _custom_input(arguments: str) -> str:
    """A custom tool's input. A model that is not held to the schema may give the parameter another name, or none."""
    values = json.loads(arguments)
    match [values["input"]] if "input" in values else list(values.values()):
        case [str(text)]:
            return text
    return arguments


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
