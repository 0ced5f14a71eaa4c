"""Carry one sequence from a target to the gateway, and resume it elsewhere when that target is lost.

Each message is a list of updates, or the error that ends the attempt. The first list is empty and says that the
target has taken the sequence. Later empty lists are heartbeats, which tell a slow forward from a frozen process.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Protocol

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException

from specdec_core.errors import Overloaded, SpecdecError, Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate

logger = logging.getLogger("ray.serve")

Message = list[SequenceUpdate] | SpecdecError

MAX_RESUMES = 2  # so that a request which crashes its replica cannot go on to crash all the others
RETRY_PAUSE_S = 0.25  # keeps a request that no replica takes from spinning
HEARTBEATS_PER_SILENCE = 4  # one late heartbeat must not look like a frozen target


class Stream(Protocol):
    """The part of Serve's streaming response that is used here."""

    async def __anext__(self) -> Message: ...

    def cancel(self) -> None: ...


def abandon(call: Stream) -> None:
    with contextlib.suppress(RayError, RayServeException):  # cancelling raises again whatever kept it from a replica
        call.cancel()


async def send(
    updates: AsyncIterator[SequenceUpdate], find_fault: Callable[[], str | None], silent_after_s: float
) -> AsyncGenerator[Message, None]:
    """The target's end. Updates that are ready together travel together."""
    if fault := find_fault():
        yield Unavailable(fault)
        return
    ready: list[SequenceUpdate] = []
    has_news = asyncio.Event()

    async def collect() -> None:
        try:
            async for update in updates:
                ready.append(update)
                has_news.set()
        finally:
            has_news.set()

    yield []
    collector = asyncio.create_task(collect())
    try:
        while ready or not collector.done():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(silent_after_s / HEARTBEATS_PER_SILENCE):
                    await has_news.wait()
            has_news.clear()
            if ready:
                message, ready = ready, []
                yield message
            elif fault := find_fault():
                raise Unavailable(fault)
            elif not collector.done():
                yield []
        collector.result()
    except SpecdecError as error:
        yield error  # raising it would put a traceback in the log for every refusal
    finally:
        collector.cancel()


class _NotTaken(Exception):
    """No target took the sequence, so trying again endangers none."""


class _Lost(Exception):
    """The target that held the sequence died, froze or gave up."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Failover:
    """The gateway's end."""

    open_stream: Callable[[SequenceRequest], Stream]
    on_resume: Callable[[], None]
    silent_after_s: float
    wait_for_target_s: float

    async def generate(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        """Yield what one undisturbed target would have."""
        clock = asyncio.get_running_loop().time
        sequence_id = request.sequence_id
        deadline_s = clock() + self.wait_for_target_s
        num_resumes, has_begun = 0, False
        for number in itertools.count():
            # A new id each time, because a replica that thaws may still hold the old one.
            attempt = self._attempt(dataclasses.replace(request, sequence_id=f"{sequence_id}.{number}"))
            try:
                async with contextlib.aclosing(attempt):
                    async for update in attempt:
                        yield _restamp(update, sequence_id, is_first=not has_begun)
                        request, has_begun = _advance(request, update), True
                return
            except _Lost as loss:
                logger.warning("Sequence %s lost its target: %s", sequence_id, loss)
                if num_resumes == MAX_RESUMES:
                    raise Unavailable(f"gave up after losing {MAX_RESUMES + 1} target replicas in a row") from None
                num_resumes += 1
                deadline_s = clock() + self.wait_for_target_s
                self.on_resume()
            except (_NotTaken, Overloaded) as refusal:
                if isinstance(refusal, Overloaded) and num_resumes == 0:
                    raise  # a sequence that was admitted once waits for room instead
                if clock() > deadline_s:
                    raise Unavailable(f"no target replica was ready within {self.wait_for_target_s:g} s") from None
                await asyncio.sleep(RETRY_PAUSE_S)

    async def _attempt(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        stream = self.open_stream(request)
        try:
            await self._receive(stream, failure=_NotTaken)
            while True:
                for update in await self._receive(stream, failure=_Lost):
                    yield update
                    if update.finish_reason:
                        return
        finally:
            abandon(stream)

    async def _receive(self, stream: Stream, failure: type[Exception]) -> list[SequenceUpdate]:
        try:
            async with asyncio.timeout(self.silent_after_s):
                message = await anext(stream)
        except TimeoutError:
            raise failure(f"it was silent for {self.silent_after_s:g} s") from None
        except BackPressureError:
            raise Overloaded("too many requests are waiting for a target replica") from None
        except (RayError, RayServeException, StopAsyncIteration) as error:
            # The router retries by itself on a replica that was already dead, so this one died holding the sequence.
            raise _Lost(type(error).__name__) from None
        if isinstance(message, Unavailable):
            raise failure(str(message))
        if isinstance(message, SpecdecError):
            raise message
        return message


def _advance(request: SequenceRequest, update: SequenceUpdate) -> SequenceRequest:
    return dataclasses.replace(request, output_ids=request.output_ids + update.token_ids, prompt_logprobs=False)


def _restamp(update: SequenceUpdate, sequence_id: str, *, is_first: bool) -> SequenceUpdate:
    """Hide the attempt: only the very first update describes the prefill."""
    if is_first:
        return dataclasses.replace(update, sequence_id=sequence_id)
    return dataclasses.replace(update, sequence_id=sequence_id, num_cached_tokens=0, queue_s=0.0, prefill_s=0.0)
