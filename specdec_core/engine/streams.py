"""Carries updates from the engine's thread to their readers on the event loop."""

import asyncio
import contextlib
from collections.abc import Iterable

from specdec_core.engine.engine import Engine
from specdec_core.engine.reporting import SequenceFailure
from specdec_core.engine.sequence import LiveSequence
from specdec_core.errors import SpecdecError
from specdec_core.request import SequenceUpdate

Item = SequenceUpdate | SpecdecError
Stream = asyncio.Queue[Item]


class Streams:
    """Holds a queue for each sequence. All methods but `_hand_over` run on the engine's thread."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self.unfinished: set[Stream] = set()  # belongs to the event loop, which counts it to refuse without waiting
        self._engine = engine
        self._loop = loop
        self._streams: dict[str, Stream] = {}

    def add(self, sequence: LiveSequence, stream: Stream) -> None:
        try:
            self._engine.add(sequence)
            self._streams[sequence.id] = stream
        except SpecdecError as error:
            self._send([(stream, error)])

    def abort(self, sequence_id: str, stream: Stream) -> None:
        if self._streams.get(sequence_id) is stream:  # the id may belong to a later request by now
            del self._streams[sequence_id]
            self._engine.abort(sequence_id)

    def deliver(self, events: Iterable[SequenceUpdate | SequenceFailure]) -> None:
        items: list[tuple[Stream, Item]] = []
        for event in events:
            if (stream := self._streams.get(event.sequence_id)) is None:
                continue
            item = event.error if isinstance(event, SequenceFailure) else event
            items.append((stream, item))
            if _is_last(item):
                self.abort(event.sequence_id, stream)
        self._send(items)

    def fail_all(self, error: SpecdecError) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and its readers with it
            self._loop.call_soon_threadsafe(lambda: self._hand_over([(stream, error) for stream in self.unfinished]))

    def _send(self, items: list[tuple[Stream, Item]]) -> None:
        if items:
            self._loop.call_soon_threadsafe(self._hand_over, items)  # one wake-up for the whole batch

    def _hand_over(self, items: list[tuple[Stream, Item]]) -> None:
        for stream, item in items:
            stream.put_nowait(item)
            if _is_last(item):
                self.unfinished.discard(stream)


def _is_last(item: Item) -> bool:
    return not isinstance(item, SequenceUpdate) or item.finish_reason is not None
