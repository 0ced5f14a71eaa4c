"""The gateway's end: what it knows of one target, and the sequences that it has there."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from deployments.service.feed.channel import BROKEN, Channel
from deployments.service.feed.messages import Abort, Event, Failure, Hello, Open, Paused, SoloRun, UpdateBatch
from deployments.service.feed.prefixes import PrefixIndex
from specdec_core.errors import RequestFailed, SpecdecError, Unavailable
from specdec_core.request import SequenceUpdate

# A sequence whose reader is this many updates behind is paused, so that it holds neither KV nor a place in the batch.
MAX_BACKLOG = 256


class Lost(Exception):
    """The target died, froze or gave up while it held the sequence."""

    def __init__(self, cause: str, *, was_on_trial: bool) -> None:
        super().__init__(cause)
        self.was_on_trial = was_on_trial


@dataclass(slots=True)
class _Reader:
    inbox: asyncio.Queue[SequenceUpdate | SpecdecError | Lost | None] = field(default_factory=asyncio.Queue)
    is_on_trial: bool = False


class RemoteTarget:
    def __init__(self, channel: Channel, hello: Hello, first: UpdateBatch) -> None:
        self.replica_id = hello.replica_id
        self.prefixes = PrefixIndex(hello.max_prefix_keys)
        self._channel = channel
        self._readers: dict[str, _Reader] = {}
        self._take(first)

    @property
    def load(self) -> int:
        """The sequences that it runs or queues, for all gateways."""
        return self._news.num_foreign + len(self._readers)

    @property
    def takes_work(self) -> bool:
        return not (self._news.is_draining or self._news.fault)

    async def generate(self, order: Open) -> AsyncGenerator[SequenceUpdate, None]:
        """Ends with no finish reason if the sequence was paused. Raises `Lost`, or the target's refusal."""
        sequence_id = order.request.sequence_id
        reader = self._readers[sequence_id] = _Reader()
        self.prefixes.add(order.prefix_keys)
        self._channel.send(order)
        try:
            while item := await reader.inbox.get():
                if isinstance(item, Exception):
                    raise item
                yield item
                if item.finish_reason:
                    return
        finally:
            self._abort(sequence_id)

    async def listen(self, silent_after_s: float) -> str | None:
        """Hand out the news until the target has drained, or else until it is lost, and then return why."""
        cause: str | None = "the gateway has stopped"
        try:
            while not self._news.fault and (self._readers or not self._news.is_draining):
                async with asyncio.timeout(silent_after_s):
                    self._take(await self._channel.receive())
            cause = self._news.fault
        except TimeoutError:
            cause = f"it was silent for {silent_after_s:g} s"
        except BROKEN:
            cause = "its process ended, or its connection broke"
        finally:
            for reader in self._readers.values():
                reader.inbox.put_nowait(Lost(str(cause), was_on_trial=reader.is_on_trial))
            self._readers.clear()
        return cause

    def _take(self, news: UpdateBatch) -> None:
        self._news = news
        for keys in news.prefixes:
            self.prefixes.add(keys)
        for event in news.events:
            if reader := self._readers.get(event.sequence_id):
                self._deliver(event, reader)

    def _deliver(self, event: Event, reader: _Reader) -> None:
        match event:
            case SequenceUpdate():
                reader.inbox.put_nowait(event)
                if event.finish_reason:
                    del self._readers[event.sequence_id]
                elif reader.inbox.qsize() >= MAX_BACKLOG:
                    reader.inbox.put_nowait(None)
                    self._abort(event.sequence_id)
            case SoloRun():
                reader.is_on_trial = True
            case Paused():
                reader.inbox.put_nowait(None)
                del self._readers[event.sequence_id]
            case Failure(error=error):
                is_targets_fault = isinstance(error, Unavailable) and not isinstance(error, RequestFailed)
                reader.inbox.put_nowait(
                    Lost(str(error), was_on_trial=reader.is_on_trial) if is_targets_fault else error
                )
                del self._readers[event.sequence_id]

    def _abort(self, sequence_id: str) -> None:
        if self._readers.pop(sequence_id, None):
            self._channel.send(Abort(sequence_id))
