"""The base of the dialects whose reply is a list of blocks. A stream opens, fills and closes each block in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Literal

from deployments.api.common.calls import current_call
from deployments.api.common.streaming import data_event
from specdec_core.frontend.deltas import NO_USAGE, Delta, Usage, merge
from specdec_core.frontend.strict_json import Json
from specdec_core.text.tools.calls import ToolCall

Kind = Literal["reasoning", "text"]
Events = Iterator[Json]


class BlockWriter(ABC):
    """Writes the reply to one request. A whole reply is what its stream would have built.

    Calls come last, so that the blocks are the same however rounds grouped the tokens.
    """

    def __init__(self, reply: Json) -> None:
        self._reply = reply
        self._has_started = False
        self._open: Kind | None = None
        self._pieces: list[str] = []  # of the open block
        self._calls: list[ToolCall] = []

    def body(self, deltas: list[Delta]) -> Json:
        [whole] = merge(deltas)
        for _ in self._read(whole):
            pass
        return self._reply

    def events(self, delta: Delta) -> str:
        return _as_text(self._read(delta))

    def heartbeat(self) -> str:
        if self._has_started:
            return _as_text([self._heartbeat()])
        meter = current_call().meter
        return _as_text(self._start_once(meter.usage if meter else NO_USAGE))

    def failure(self, error: Exception) -> str:
        return _as_text(self._fail(error))

    def _start_once(self, usage: Usage) -> Events:
        if not self._has_started:
            self._has_started = True
            yield from self._start(usage)

    def _read(self, delta: Delta) -> Events:
        yield from self._start_once(delta.usage)
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("text", delta.text)
        self._calls += delta.tool_calls
        if not delta.finish_reason:
            return
        is_cut = delta.finish_reason == "length"
        if not (self._calls or self._open == "text" or (self._open and is_cut)):
            yield from self._switch("text")  # clients take the last block for the answer, even an empty one
        yield from self._switch(None, is_cut=is_cut)
        for call in self._calls:
            yield from self._write_call(call)
        self._reply["metrics"] = delta.metrics
        if warnings := list(delta.warnings):
            self._reply["warnings"] = warnings
        yield from self._finish(delta)

    def _write(self, kind: Kind, text: str) -> Events:
        if kind != self._open:
            yield from self._switch(kind)
        self._pieces.append(text)
        yield self._fill_block(kind, text)

    def _switch(self, kind: Kind | None, *, is_cut: bool = False) -> Events:
        if self._open:
            yield from self._close_block(self._open, "".join(self._pieces), is_cut=is_cut)
        self._open, self._pieces = kind, []
        if kind:
            yield from self._open_block(kind)

    @abstractmethod
    def _start(self, usage: Usage) -> Events: ...

    @abstractmethod
    def _heartbeat(self) -> Json: ...

    @abstractmethod
    def _open_block(self, kind: Kind) -> Events: ...

    @abstractmethod
    def _fill_block(self, kind: Kind, text: str) -> Json: ...

    @abstractmethod
    def _close_block(self, kind: Kind, text: str, *, is_cut: bool) -> Events: ...

    @abstractmethod
    def _write_call(self, call: ToolCall) -> Events: ...

    @abstractmethod
    def _finish(self, last: Delta) -> Events: ...

    @abstractmethod
    def _fail(self, error: Exception) -> Events: ...


def _as_text(events: Iterable[Json]) -> str:
    """Each event is encoded before the next is made, since they share objects that change."""
    return "".join(f"event: {event['type']}\n{data_event(event)}" for event in events)
