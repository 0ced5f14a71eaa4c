"""The target's end: it runs what its gateways send, and sends each of them one message a round."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, closing
from typing import Any

from deployments.service.feed.channel import CONNECTION_ERRORS, Address, Channel, TlsChannel
from deployments.service.feed.messages import (
    AbortSequence,
    Event,
    QueueLength,
    SequenceFailed,
    SequenceReturned,
    SoloRunStarted,
    StartSequence,
    TargetHello,
    UpdateBatch,
)
from deployments.service.feed.prefixes import TOKENS_PER_HASH, PrefixIndex
from deployments.service.feed.quarantine import NUM_SOLO_ROUNDS, Quarantine
from specdec_core.errors import RequestFailed, SpecdecError
from specdec_core.request import SequenceRequest, SequenceUpdate

logger = logging.getLogger("ray.serve")

HEARTBEATS_PER_SILENCE = 4  # one late heartbeat must not look like a frozen target
MAX_PREFIX_HASHES = 2**15  # a million tokens, and 3 MB in each gateway


class Feeds:
    """All the feeds of one target."""

    def __init__(
        self,
        replica_id: str,
        generate: Callable[[SequenceRequest], AsyncGenerator[SequenceUpdate, None]],
        find_fault: Callable[[], str | None],
        *,
        prefix_cache_tokens: int,
        silent_after_s: float,
        max_length: int | None = None,
    ) -> None:
        self.replica_id = replica_id
        self.max_length = max_length
        self.generate = generate
        self.find_fault = find_fault
        self.silent_after_s = silent_after_s
        self.prefixes = PrefixIndex(min(prefix_cache_tokens // TOKENS_PER_HASH, MAX_PREFIX_HASHES))
        self.quarantine = Quarantine()
        self.is_draining = False
        self.open_feeds: set[_Feed] = set()
        self._tasks: dict[Address | Channel, asyncio.Task[None]] = {}
        self._peak_demand = 0

    @property
    def num_sequences(self) -> int:
        return sum(len(feed.sequences) for feed in self.open_feeds)

    @property
    def num_waiting(self) -> int:
        """This target's share of the sequences that wait at the gateways."""
        return 0 if self.is_draining else sum(feed.num_waiting for feed in self.open_feeds)

    def take_peak_demand(self) -> int:
        """The most sequences that ran or waited since the last call. A plain sample would miss short requests."""
        peak, self._peak_demand = self._peak_demand, self.num_sequences + self.num_waiting
        return max(peak, self._peak_demand)

    def note_demand(self) -> None:
        self._peak_demand = max(self._peak_demand, self.num_sequences + self.num_waiting)

    def join(self, gateway: Address) -> None:
        """Connect in the background, unless there is a feed to this gateway already."""
        if gateway not in self._tasks and not self.is_draining and self.find_fault() is None:
            self._start(gateway, self._connect(gateway))

    def serve(self, channel: Channel) -> None:
        """Open a feed on a channel that is already connected."""
        self._start(channel, self._serve(channel))

    async def drain(self) -> None:
        """Return once every gateway has hung up, which it does when its last sequence here has ended."""
        self.is_draining = True
        self.notify_gateways()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def notify_gateways(self, source: "_Feed | None" = None, prefix_hashes: list[int] | None = None) -> None:
        """Send the load, and a new prompt's prefix hashes, to all gateways but the one that caused the change."""
        for feed in self.open_feeds - {source}:
            if prefix_hashes:
                feed.batch.prefixes.append(prefix_hashes)
            feed.is_due.set()

    def _start(self, key: Address | Channel, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[key] = asyncio.create_task(work)
        self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key))

    async def _connect(self, gateway: Address) -> None:
        try:
            channel = await asyncio.wait_for(TlsChannel.connect(gateway), self.silent_after_s)
        except CONNECTION_ERRORS as error:
            logger.warning("Cannot open a feed to the gateway at %s:%d: %r", gateway.host, gateway.port, error)
        else:
            await self._serve(channel)

    async def _serve(self, channel: Channel) -> None:
        self.open_feeds.add(feed := _Feed(self, channel))
        self.notify_gateways()
        try:
            with closing(channel):
                await feed.run()
        except* CONNECTION_ERRORS as errors:
            logger.info("The feed to a gateway has ended: %r", errors.exceptions[0])
        finally:
            self.open_feeds.remove(feed)
            self.notify_gateways()


class _Feed:
    def __init__(self, target: Feeds, channel: Channel) -> None:
        self.sequences: dict[str, asyncio.Task[None]] = {}
        self.num_waiting = 0
        self.batch = UpdateBatch(prefixes=[target.prefixes.all_hashes()])  # the next message
        self.is_due = asyncio.Event()
        self._target = target
        self._channel = channel

    async def run(self) -> None:
        """Handle the gateway's messages. However this ends, its sequences end too."""
        self._channel.send(
            TargetHello(self._target.replica_id, self._target.prefixes.max_hashes, self._target.max_length)
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send_batches())
            tasks.create_task(self._keep_alive())
            while True:
                match await self._channel.receive():
                    case StartSequence() as start:
                        self._start(start, tasks)
                    case AbortSequence(sequence_id) if sequence_id in self.sequences:
                        self._remove(sequence_id).cancel()
                    case QueueLength(num_sequences):
                        self.num_waiting = num_sequences
                self._target.note_demand()

    async def _send_batches(self) -> None:
        """Send one message a round. A round wakes all its sequences at once, so all add their updates first."""
        while True:
            self._send_batch()
            await self.is_due.wait()

    async def _keep_alive(self) -> None:
        """Send heartbeats, and give up on a gateway that has stopped reading."""
        while True:
            await asyncio.sleep(self._target.silent_after_s / HEARTBEATS_PER_SILENCE)
            self.is_due.set()
            async with asyncio.timeout(self._target.silent_after_s):
                await self._channel.drain()

    def _send_batch(self) -> None:
        batch, self.batch, target = self.batch, UpdateBatch(), self._target
        batch.num_foreign, batch.num_gateways = target.num_sequences - len(self.sequences), len(target.open_feeds)
        batch.is_draining, batch.fault = target.is_draining, target.find_fault()
        self.is_due.clear()
        self._channel.send(batch)

    def _add(self, event: Event) -> None:
        self.batch.events.append(event)
        self.is_due.set()

    def _start(self, start: StartSequence, tasks: asyncio.TaskGroup) -> None:
        sequence_id = start.request.sequence_id
        if start.max_load is not None and self._target.num_sequences >= start.max_load:
            self._add(SequenceReturned(sequence_id))  # another gateway has taken the last slot
            return
        self.sequences[sequence_id] = tasks.create_task(self._run(start))
        self._target.prefixes.add(start.prefix_hashes)
        self._target.notify_gateways(self, start.prefix_hashes)

    def _remove(self, sequence_id: str) -> asyncio.Task[None]:
        self._target.notify_gateways(self)
        return self.sequences.pop(sequence_id)

    async def _run(self, start: StartSequence) -> None:
        sequence_id = start.request.sequence_id
        try:
            await (self._run_solo(start.request) if start.is_suspect else self._run_shared(start.request))
        except SpecdecError as error:
            self._add(SequenceFailed(sequence_id, error))
        except Exception as error:
            logger.exception("Sequence %s failed", sequence_id)
            failure = RequestFailed(f"the target could not run this ({type(error).__name__})")
            self._add(SequenceFailed(sequence_id, failure))
        if sequence_id in self.sequences:
            self._remove(sequence_id)

    async def _run_shared(self, request: SequenceRequest) -> None:
        def evict() -> None:
            if request.sequence_id in self.sequences:
                self._remove(request.sequence_id).cancel()
                self._add(SequenceReturned(request.sequence_id))

        async with self._target.quarantine.shared(evict), aclosing(self._target.generate(request)) as updates:
            async for update in updates:
                self._add(update)

    async def _run_solo(self, request: SequenceRequest) -> None:
        """Run a suspect alone. Its start and its end are sent at once, since the next forward may end the process."""
        async with self._target.quarantine.solo(), aclosing(self._target.generate(request)) as updates:
            self._add(SoloRunStarted(request.sequence_id))
            self._send_batch()
            num_rounds = 0
            async for update in updates:
                self._add(update)
                if update.num_prefilled_tokens is None:
                    num_rounds += 1
                if num_rounds == NUM_SOLO_ROUNDS and not update.finish_reason:
                    self._add(SequenceReturned(request.sequence_id))
                    break
            self._send_batch()
