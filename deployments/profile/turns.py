"""How settings take turns on a case, and how one turn is timed. The profiler and the benchmarks both use this."""

import asyncio
from collections.abc import Sequence
from typing import TypeVar

from deployments.profile.client import CallFailed, CountTokens, Json, Server
from deployments.profile.results import Trial

T = TypeVar("T")


def rotated(settings: Sequence[T], number: int) -> list[T]:
    """The order for turn `number`. It rotates, so that no setting always runs first and drift favours none."""
    first = number % len(settings)
    return [*settings[first:], *settings[:first]]


async def time_batch(server: Server, requests: Sequence[Json], count_tokens: CountTokens) -> Trial:
    """Send the requests at once. If one fails, the trial holds the reason and no answer."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(server.answer(request, count_tokens)) for request in requests]
    except* CallFailed as failures:
        trial = Trial(error=str(failures.exceptions[0]))
    else:
        answers = [task.result() for task in tasks]
        trial = Trial(answers=answers, wall_s=max(answer.total_s for answer in answers))
    return trial
