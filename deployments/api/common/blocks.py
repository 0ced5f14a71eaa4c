"""The base of the dialects whose reply is a list of blocks. A stream opens, fills and closes each block in turn."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Literal

from deployments.api.common.calls import current_call
from deployments.api.common.streaming import ReplyWriter, data_event
from specdec_core.errors import SpecdecError
from specdec_core.frontend.deltas import NO_USAGE, Delta, Usage, merge
from specdec_core.frontend.strict_json import Json
from specdec_core.text.tools.calls import ToolCallDelta

BlockKind = Literal["reasoning", "text", "call"]
Events = Iterator[Json]


class BlockWriter(ReplyWriter):
    """Writes the reply to one request. A whole reply is what its stream would have built."""

    # If not, a stream whose call breaks off ends in an error, or clients would run as much of the call as they have.
    # A call that the token limit cuts needs none, since clients know that finish reason.
    CAN_MARK_CALL_INCOMPLETE = False

    def __init__(self, reply: Json) -> None:
        self._reply = reply
        self._has_started = False
        self._open: BlockKind | None = None
        self._pieces: list[str] = []  # of the open block
        self._call_id: str | None = None  # of the open block, if it is a call
        self._complete_call_ids: set[str | None] = set()

    def body(self, deltas: list[Delta]) -> Json:
        [whole] = merge(deltas)
        # A call that was cut short or is malformed has deltas, which a whole reply need not show.
        whole.call_deltas = [ToolCallDelta(i, c.arguments, c.id, c.name) for i, c in enumerate(whole.tool_calls)]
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
        self._complete_call_ids.update(call.id for call in delta.tool_calls)
        continued = list(takewhile(lambda piece: piece.name is None, delta.call_deltas))
        yield from self._write_calls(continued)
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("text", delta.text)
        yield from self._write_calls(delta.call_deltas[len(continued) :])
        if not delta.finish_reason:
            return
        is_cut = delta.finish_reason == "length"
        if not (self._complete_call_ids or self._open == "text" or (self._open and is_cut)):
            yield from self._write("text", "")  # clients take the last block for the answer, even an empty one
        yield from self._close(is_cut=is_cut)
        self._reply["metrics"] = delta.metrics
        if warnings := list(delta.warnings):
            self._reply["warnings"] = warnings
        yield from self._finish(delta)

    def _write(self, kind: BlockKind, text: str) -> Events:
        if kind != self._open:
            yield from self._close()
            self._open = kind
            yield from self._open_block(kind)
        if text:
            self._pieces.append(text)
            yield from self._fill_block(kind, text)

    def _write_calls(self, pieces: list[ToolCallDelta]) -> Events:
        for piece in pieces:
            if piece.name is not None:
                yield from self._close()
                self._open, self._call_id = "call", piece.id
                yield from self._open_call(piece.id or "", piece.name)
            yield from self._write("call", piece.arguments)
        if self._open == "call" and self._call_id in self._complete_call_ids:
            yield from self._close()

    def _close(self, *, is_cut: bool = False) -> Events:
        if self._open == "call":
            is_complete = self._call_id in self._complete_call_ids
            if not (is_complete or is_cut or self.CAN_MARK_CALL_INCOMPLETE):
                raise SpecdecError("the model began a tool call and did not finish it, so the call must not be run")
            is_cut = not is_complete
        if self._open:
            yield from self._close_block(self._open, "".join(self._pieces), is_cut=is_cut)
        self._open, self._pieces = None, []

    @abstractmethod
    def _start(self, usage: Usage) -> Events: ...

    @abstractmethod
    def _heartbeat(self) -> Json: ...

    @abstractmethod
    def _open_block(self, kind: BlockKind) -> Events: ...

    @abstractmethod
    def _fill_block(self, kind: BlockKind, text: str) -> Events: ...

    @abstractmethod
    def _close_block(self, kind: BlockKind, text: str, *, is_cut: bool) -> Events: ...

    @abstractmethod
    def _open_call(self, call_id: str, name: str) -> Events: ...

    @abstractmethod
    def _finish(self, last: Delta) -> Events: ...

    @abstractmethod
    def _fail(self, error: Exception) -> Events: ...


def _as_text(events: Iterable[Json]) -> str:
    """Encode server-sent events, each before the next is made, since they share objects that change."""
    return "".join(f"event: {event['type']}\n{data_event(event)}" for event in events)
