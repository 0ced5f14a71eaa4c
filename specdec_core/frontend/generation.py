"""Runs the sequences of a job, and turns their updates into deltas. The gateway and `LLM` both use this."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing

from specdec_core.errors import Unavailable
from specdec_core.frontend.choice import Choice
from specdec_core.frontend.deltas import Delta
from specdec_core.frontend.job import Job
from specdec_core.frontend.meter import Meter
from specdec_core.request import SequenceRequest, SequenceUpdate
from specdec_core.text.codec import Codec

Generate = Callable[[SequenceRequest], AsyncGenerator[SequenceUpdate, None]]


async def run_job(job: Job, codec: Codec, meter: Meter, generate: Generate, put: Callable[[Delta], None]) -> None:
    """Call `put` with each delta of each choice. A failure or a cancellation aborts every sequence."""

    async def run_choice(choice: Choice) -> None:
        async with aclosing(generate(choice.sequence)) as updates:
            async for update in updates:
                if update.prompt_logprobs:  # up to a context's worth of them
                    delta = await asyncio.to_thread(choice.advance, update)
                else:
                    delta = choice.advance(update)
                meter.count_produced(update, delta)
                if delta.finish_reason:
                    break
                put(delta)
            else:
                raise Unavailable("the answer broke off before its end")
        put(delta)  # only now, so that the sequence has given up its place before the caller sends another

    await run_all(run_choice(Choice(job, index, codec)) for index in range(len(job.sequences)))


async def run_all(awaitables: Iterable[Awaitable[None]]) -> None:
    """Run these at once. The first failure cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
