"""A gateway's targets as though they were one that never fails: admission, routing and failover."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import random
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator

from deployments.service.feed.channel import BROKEN, Address, Channel
from deployments.service.feed.gateway_end import Lost, RemoteTarget
from deployments.service.feed.messages import Open
from deployments.service.feed.prefixes import prefix_keys
from deployments.service.gateway.routing import choose_target
from specdec_core.errors import Overloaded, Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate

logger = logging.getLogger("ray.serve")

NUM_LOSSES_TO_SUSPECT = 2  # one is any replica's bad luck
MAX_LOSSES = 16  # ends a crash that takes several sequences together, which no trial shows


@dataclasses.dataclass(frozen=True, kw_only=True)
class FleetLimits:
    max_sequences: int  # that one target runs
    max_queued: int
    silent_after_s: float
    wait_for_target_s: float

    @property
    def capacity(self) -> int:
        return self.max_sequences + self.max_queued


class Fleet:
    """Call `listen`, and have targets join the address that it returns."""

    def __init__(self, limits: FleetLimits, on_resume: Callable[[], None] = lambda: None) -> None:
        self.limits = limits
        self.last_loss: str | None = None  # why the latest target was lost, until another joins
        self._on_resume = on_resume
        self._key = secrets.token_bytes(32)
        self._targets: list[RemoteTarget] = []
        self._feeds: set[asyncio.Task[None]] = set()
        self._num_unplaced = 0  # being tokenised, or waiting for a target
        self._why_none_will_join: str | None = None
        self._has_changed = asyncio.Event()

    @property
    def targets(self) -> list[RemoteTarget]:
        """Those that take new sequences."""
        return [target for target in self._targets if target.takes_work]

    @property
    def capacity(self) -> int:
        """The most sequences that the service holds, counting those on targets that drain."""
        draining = sum(target.load for target in self._targets if not target.takes_work)
        return self.limits.capacity * max(1, len(self.targets)) + draining

    async def listen(self, host: str) -> Address:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._feeds.add(feed := asyncio.create_task(self._follow(Channel(reader, writer))))
            feed.add_done_callback(self._feeds.remove)

        self._server = await asyncio.start_server(accept, host, 0)
        return Address(host, self._server.sockets[0].getsockname()[1], self._key)

    async def close(self) -> None:
        self._server.close()
        for feed in self._feeds:
            feed.cancel()
        await asyncio.gather(*self._feeds, return_exceptions=True)

    def expect_no_target(self, reason: str | None) -> None:
        """With a reason, a sequence that finds no target fails at once."""
        self._why_none_will_join = reason
        self._has_changed.set()

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a place for a request that is not yet tokenised."""
        self._refuse_if_full(self._num_unplaced)
        with self._unplaced():
            yield

    async def generate(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        """Yield what one undisturbed target would have. A sequence that has been admitted is never refused later."""
        keys, output_ids = prefix_keys(request), list(request.output_ids)
        num_losses, is_admitted, has_begun, is_suspect = 0, False, False, False
        for number in itertools.count():
            if not is_admitted:
                self._refuse_if_full(0 if self.targets else self._num_unplaced)
                is_admitted = not self.targets
            target = await self._choose(keys)
            attempt = dataclasses.replace(
                request,
                sequence_id=f"{request.sequence_id}.{number}",  # the target may not have let go of the last one yet
                output_ids=tuple(output_ids),
                prompt_logprobs=request.prompt_logprobs and not has_begun,
            )
            order = Open(attempt, keys, None if is_admitted else self.limits.capacity, is_suspect)
            is_resumed, is_suspect = has_begun, False
            try:
                async with contextlib.aclosing(target.generate(order)) as updates:
                    async for update in updates:
                        output_ids += update.token_ids
                        yield _without_prefill(update) if is_resumed else update
                        if update.finish_reason:
                            return
                        has_begun, is_resumed = True, False
            except Overloaded:
                continue  # the news that brought this also brought the target's true load
            except Lost as loss:
                num_losses += 1
                logger.warning("Sequence %s lost its target: %s", request.sequence_id, loss)
                if loss.was_on_trial or num_losses == MAX_LOSSES:
                    raise Unavailable(f"gave up after losing {num_losses} target replicas; the last: {loss}") from None
                is_suspect = num_losses >= NUM_LOSSES_TO_SUSPECT
                self._on_resume()
            is_admitted = True

    def _refuse_if_full(self, num_unplaced: int) -> None:
        capacity, targets = self.limits.capacity, self.targets
        num_free = sum(max(0, capacity - target.load) for target in targets) if targets else capacity
        if num_unplaced >= num_free:
            raise Overloaded(f"every target replica already holds {capacity} sequences; try again shortly")

    @contextlib.contextmanager
    def _unplaced(self) -> Iterator[None]:
        self._num_unplaced += 1
        try:
            yield
        finally:
            self._num_unplaced -= 1

    async def _choose(self, keys: list[int]) -> RemoteTarget:
        if not self.targets:
            with self._unplaced():
                await self._wait_for_target()
        targets = self.targets
        random.shuffle(targets)  # or in a tie every gateway would pick the same one
        return choose_target(targets, keys, self.limits.max_sequences, self.limits.capacity)

    async def _wait_for_target(self) -> None:
        wait_s = self.limits.wait_for_target_s
        try:
            async with asyncio.timeout(wait_s):
                while not self.targets:
                    if self._why_none_will_join:
                        raise Unavailable(self._why_none_will_join)
                    self._has_changed.clear()
                    await self._has_changed.wait()
        except TimeoutError:
            cause = f"; the last was lost: {self.last_loss}" if self.last_loss else ""
            raise Unavailable(f"no target replica was ready within {wait_s:g} s{cause}") from None

    async def _follow(self, channel: Channel) -> None:
        with contextlib.closing(channel):
            try:
                async with asyncio.timeout(self.limits.silent_after_s):
                    await channel.authenticate(self._key, own_role=b"gateway", peer_role=b"target")
                    target = RemoteTarget(channel, await channel.receive(), await channel.receive())
            except BROKEN:
                return
            self._targets.append(target)
            self.last_loss = None
            self._has_changed.set()
            try:
                if cause := await target.listen(self.limits.silent_after_s):
                    logger.warning("Target replica %s is lost: %s", target.replica_id, cause)
                    self.last_loss = cause
            finally:
                self._targets.remove(target)


def _without_prefill(update: SequenceUpdate) -> SequenceUpdate:
    """Only a sequence's very first update describes its prefill."""
    return dataclasses.replace(update, num_cached_tokens=0, queue_s=0.0, prefill_s=0.0)
