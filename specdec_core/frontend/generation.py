"""Runs the sequences of a job, and turns their updates into deltas. The gateway and `LLM` both use this."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing

from specdec_core.errors import Unavailable
from specdec_core.frontend.choice import Choice
from specdec_core.frontend.deltas import Delta, Progress
from specdec_core.frontend.job import Job
from specdec_core.frontend.meter import Meter
from specdec_core.request import SequenceRequest, SequenceUpdate
from specdec_core.text.codec import Codec

Generate = Callable[[SequenceRequest], AsyncGenerator[SequenceUpdate, None]]


async def run_job(job: Job, codec: Codec, meter: Meter, generate: Generate, put: Callable[[Delta], None]) -> None:
    """Call `put` with each delta of each choice. A failure or a cancellation aborts every sequence."""
    choices = [Choice(job, index, codec) for index in range(len(job.sequences))]
    is_scored = {choice: asyncio.Event() for choice in choices if choice.sequence.prompt_logprobs}

    async def run_choice(choice: Choice) -> None:
        sequence, source = choice.sequence, generate
        first = choices[choice.index - sequence.sampling.choice_index]
        if first is not choice and first in is_scored:  # a prompt is scored once, by the first of its choices
            await is_scored[first].wait()
            choice.prompt_positions = first.prompt_positions
            if not sequence.max_tokens:
                source = _generate_nothing
        async with aclosing(source(sequence)) as updates:
            async for update in updates:
                if update.num_prefilled_tokens is not None:
                    put(Delta(choice.index, progress=Progress(update.num_prefilled_tokens, len(sequence.prompt_ids))))
                    continue
                if update.prompt_logprobs is not None:  # up to a context's worth of them
                    delta = await asyncio.to_thread(choice.advance, update)
                else:
                    delta = choice.advance(update)
                if choice in is_scored:
                    is_scored[choice].set()
                meter.count_produced(update, delta)
                if delta.finish_reason:
                    break
                put(delta)
            else:
                raise Unavailable("the answer broke off before its end")
        put(delta)  # only now, so that the sequence has given up its place before the caller sends another

    await run_all(map(run_choice, choices))


async def _generate_nothing(sequence: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
    yield SequenceUpdate(sequence_id=sequence.sequence_id, finish_reason="length")


async def run_all(awaitables: Iterable[Awaitable[None]]) -> None:
    """Run these at once. The first failure cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
