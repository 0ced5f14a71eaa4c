"""Runs a gateway's sequences on its targets, as though those were one target that never fails.

A sequence waits here until some target has a slot for it, so a target that joins takes work that is already waiting.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Iterator

from deployments.api.common.calls import current_call
from deployments.service.feed.channel import CONNECTION_ERRORS, Address, Channel, Credentials, LocalChannel, TlsChannel
from deployments.service.feed.gateway_end import RemoteTarget
from deployments.service.feed.messages import Event, SequenceFailed, SequenceReturned, SoloRunStarted
from deployments.service.gateway.admission import FairQueue
from deployments.service.gateway.failover import ResumableSequence
from deployments.service.gateway.routing import choose_target
from deployments.settings.config import Health
from specdec_core.errors import Overloaded, RequestFailed, Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate
from specdec_core.settings import BatchSettings

logger = logging.getLogger("ray.serve")


class TargetPool:
    """Queues sequences and routes them to targets. Call `listen`, and have targets join the address that it returns."""

    def __init__(self, batch: BatchSettings, health: Health, on_resume: Callable[[], None] = lambda: None) -> None:
        self.batch = batch  # the slots and the queue of one target
        self.health = health
        self.joined: list[RemoteTarget] = []
        self.last_loss: str | None = None  # why the latest target was lost, until another joins
        self.on_max_length: Callable[[int], None] = lambda _: None  # gets the longest sequence that fits every target
        self.needs_targets = asyncio.Event()  # set when a feed ends, or a sequence finds no target
        self._on_resume = on_resume
        self._queue = FairQueue[ResumableSequence]()
        self._attempts: dict[str, ResumableSequence] = {}  # the running sequences, by their ids on the targets
        self._server: asyncio.Server | None = None
        self._feeds: set[asyncio.Task[None]] = set()
        self._is_dispatch_due = False
        self._why_none_will_join: str | None = None
        self._targetless_since_s: float | None = None
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def targets(self) -> list[RemoteTarget]:
        """Those that take new sequences."""
        return [target for target in self.joined if target.takes_work]

    @property
    def num_waiting(self) -> int:
        return len(self._queue.waiting)

    @property
    def capacity(self) -> int:
        """The most sequences that the service holds, counting those on targets that drain."""
        draining = sum(target.load for target in self.joined if not target.takes_work)
        return (self.batch.max_sequences + self.batch.max_queued) * max(1, len(self.targets)) + draining

    async def listen(self, host: str) -> Address:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._start_feed(TlsChannel(reader, writer), self.health.silent_after_s)

        credentials = Credentials.generate()
        self._server = await asyncio.start_server(accept, host, 0, ssl=credentials.context(is_server=True))
        return Address(host, self._server.sockets[0].getsockname()[1], credentials)

    def open_local_feed(self) -> Channel:
        """The channel for a target on this event loop, which cannot fall silent unless this gateway does too."""
        ours, theirs = LocalChannel.pair()
        self._start_feed(ours, None)
        return theirs

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for feed in self._feeds:
            feed.cancel()
        await asyncio.gather(*self._feeds, return_exceptions=True)

    def expect_no_target(self, reason: str | None) -> None:
        """With a reason, a sequence that finds no target fails at once."""
        if reason != self._why_none_will_join:
            self._why_none_will_join = reason
            self._dispatch_soon()

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place for a request that is not yet tokenised."""
        self._refuse_if_full(caller := current_call().caller)
        with self._queue.preparing(caller):
            yield

    async def generate(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        """Queue a sequence and yield its updates. Raises `Overloaded` before it first waits, or never."""
        call, request_id = current_call(), request.request_id or request.sequence_id
        if not self._queue.has_request(call.caller, request_id):  # a request is admitted whole
            self._refuse_if_full(call.caller)
        sequence = ResumableSequence(request, shows_causes=call.is_operator)
        with self._queue.holding(sequence, call.caller, request_id):
            self._dispatch_soon()
            try:
                while True:
                    if isinstance(update := await sequence.updates.get(), Exception):
                        raise update
                    yield update
                    if update.finish_reason:
                        return
            finally:
                if sequence.target:
                    self._abort(sequence)
                self._dispatch_soon()

    def _refuse_if_full(self, caller: str) -> None:
        """Raise if this gateway's part of the queue is full. A caller is not refused for what other callers hold."""
        limits, targets = self.batch, self.targets
        num_places = limits.max_sequences + limits.max_queued
        if targets:
            num_free_slots = sum(max(0, limits.max_sequences - target.load) for target in targets)
            num_places = num_free_slots + int(sum(limits.max_queued / target.latest.num_gateways for target in targets))
        if self.num_waiting + self._queue.num_preparing >= num_places and not self._queue.is_under_share(caller):
            raise Overloaded(
                f"the queue is at its limit of {limits.max_queued} sequences for each target replica; try again shortly"
            )

    # Giving out slots.

    def _dispatch_soon(self) -> None:
        """Give out slots once the other choices of the same request have arrived, or left."""
        if not self._is_dispatch_due:
            self._is_dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        if self._expiry:
            self._expiry.cancel()
        if not (targets := self.targets):
            return self._wait_for_targets()
        self._targetless_since_s = None
        self._recall_stranded(targets)
        while self._queue.waiting and self._try_to_start(self._queue.first(), targets):
            pass
        for index, target in enumerate(targets):
            target.report_waiting(len(range(index, self.num_waiting, len(targets))))

    def _try_to_start(self, sequence: ResumableSequence, targets: list[RemoteTarget]) -> bool:
        num_slots = self.batch.max_sequences
        if with_room := [target for target in targets if target.load < num_slots]:
            self._start(sequence, choose_target(with_room, sequence.prefix_hashes), num_slots)
            return True
        for other in self._queue.preemptible_for(sequence):
            if (target := other.target) and target.takes_work and not other.is_suspect:
                self._abort(other)
                self._start(sequence, target, None)
                return True
        # Other gateways refill a slot as soon as it is free. So this one may queue on a target, up to its own share.
        if owed := [each for each in targets if len(each.sequence_ids) < num_slots / each.latest.num_gateways]:
            self._start(sequence, choose_target(owed, sequence.prefix_hashes), None)
            return True
        return False

    def _recall_stranded(self, targets: list[RemoteTarget]) -> None:
        """Take back what is queued on one target while another has a free slot."""
        num_slots = self.batch.max_sequences
        num_free = sum(max(0, num_slots - target.load) for target in targets)
        if not (num_free and any(target.load > num_slots for target in targets)):
            return
        for sequence in reversed(list(self._queue.running)):
            if num_free and not sequence.has_begun and sequence.target and sequence.target.load > num_slots:
                self._abort(sequence)
                num_free -= 1

    def _wait_for_targets(self) -> None:
        """Fail the sequences that have waited too long for any target, and come back for the next."""
        loop, wait_s = asyncio.get_running_loop(), self.health.wait_for_target_s
        since_s = self._targetless_since_s = self._targetless_since_s or loop.time()
        deadlines_s = []
        for sequence in list(self._queue.waiting):
            deadline_s = max(sequence.queued_s, since_s) + wait_s
            if self._why_none_will_join or deadline_s <= loop.time():
                message = self._why_none_will_join or f"no target replica was ready within {wait_s:g} s"
                sequence.give_up(message, self.last_loss)
                del self._queue.waiting[sequence]
            else:
                deadlines_s.append(deadline_s)
        if deadlines_s:
            self.needs_targets.set()
            self._expiry = loop.call_at(min(deadlines_s), self._dispatch_soon)

    def _start(self, sequence: ResumableSequence, target: RemoteTarget, max_load: int | None) -> None:
        self._queue.mark_running(sequence)
        sequence.start_on(target, max_load)
        self._attempts[sequence.attempt_id] = sequence

    def _abort(self, sequence: ResumableSequence) -> None:
        assert sequence.target
        sequence.target.abort(sequence.attempt_id)
        self._requeue(sequence)

    def _requeue(self, sequence: ResumableSequence) -> None:
        assert sequence.target
        sequence.target.sequence_ids.remove(sequence.attempt_id)
        del self._attempts[sequence.attempt_id]
        sequence.target, sequence.queued_s = None, asyncio.get_running_loop().time()
        self._queue.mark_waiting(sequence)

    def _end(self, sequence: ResumableSequence) -> None:
        self._requeue(sequence)
        del self._queue.waiting[sequence]

    # Following the targets.

    def _start_feed(self, channel: Channel, silent_after_s: float | None) -> None:
        self._feeds.add(feed := asyncio.create_task(self._run_feed(channel, silent_after_s)))
        feed.add_done_callback(self._feeds.remove)

    async def _run_feed(self, channel: Channel, silent_after_s: float | None) -> None:
        with contextlib.closing(channel):
            try:
                async with asyncio.timeout(silent_after_s):
                    target = RemoteTarget(channel, await channel.receive(), await channel.receive())
            except CONNECTION_ERRORS:
                return
            self.joined.append(target)
            if max_lengths := [each.max_length for each in self.targets if each.max_length]:
                self.on_max_length(min(max_lengths))
            self.last_loss = None
            self._dispatch_soon()
            cause: str | None = "the gateway has stopped"
            try:
                if cause := await self._follow(target, channel, silent_after_s):
                    logger.warning("Target replica %s is lost: %s", target.replica_id, cause)
                    self.last_loss = cause
            finally:
                self.joined.remove(target)
                for attempt_id in list(target.sequence_ids):
                    self._lose(self._attempts[attempt_id], str(cause))
                self.needs_targets.set()
                self._dispatch_soon()

    async def _follow(self, target: RemoteTarget, channel: Channel, silent_after_s: float | None) -> str | None:
        """Hand out its events until it has drained, or else until it is lost, and then return why."""
        try:
            while not (target.latest.fault or target.has_drained):
                async with asyncio.timeout(silent_after_s):
                    batch = await channel.receive()
                before = target.load, target.takes_work, target.latest.num_gateways
                target.update(batch)
                for event in batch.events:
                    if sequence := self._attempts.get(event.sequence_id):
                        self._handle(event, sequence)
                if (target.load, target.takes_work, batch.num_gateways) != before:
                    self._dispatch_soon()
        except TimeoutError:
            return f"it was silent for {silent_after_s:g} s"
        except CONNECTION_ERRORS:
            return "its process ended, or its connection broke"
        return target.latest.fault

    def _handle(self, event: Event, sequence: ResumableSequence) -> None:
        match event:
            case SequenceUpdate():
                sequence.deliver(event)
                if event.finish_reason:
                    self._end(sequence)
            case SoloRunStarted():
                sequence.is_running_solo = True
            case SequenceReturned():
                sequence.end_solo_run()
                self._requeue(sequence)
                self._dispatch_soon()
            case SequenceFailed(error=Unavailable() as error) if not isinstance(error, RequestFailed):
                self._lose(sequence, str(error))
                self._dispatch_soon()
            case SequenceFailed(error=error):
                sequence.updates.put_nowait(error)
                self._end(sequence)

    def _lose(self, sequence: ResumableSequence, cause: str) -> None:
        if sequence.survives_loss(cause):
            self._requeue(sequence)
            self._on_resume()
        else:
            self._end(sequence)
