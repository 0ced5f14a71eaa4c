"""Runs a request's slow work, such as parsing and tokenising, off the event loop."""

import asyncio
import contextvars
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from deployments.api.common.calls import current_call

Result = TypeVar("Result")

MAX_INLINE_BYTES = 16 * 2**10  # parsing this much costs less than a hop to a thread

# Tokenising takes over a hundred times its text in memory, so the larger the requests, the fewer run at once.
# Each size has threads of its own, so that no request waits behind far larger ones.
_THREADS_BY_MAX_BYTES = {64 * 2**10: 8, 512 * 2**10: 2, math.inf: 1}


async def run_in_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """Run `function` on a thread for requests of the current call's size. Callers take turns."""
    call, context = current_call(), contextvars.copy_context()
    max_bytes = min(each for each in _THREADS_BY_MAX_BYTES if call.num_bytes <= each)
    shared, own = _pool(max_bytes, None), _pool(max_bytes, call.caller)

    def run() -> Result:  # a caller's backlog waits in its own pool, and so is never ahead of another caller
        return shared.submit(context.run, function, *arguments).result()

    return await asyncio.get_running_loop().run_in_executor(own, run)


@functools.cache
def _pool(max_bytes: float, caller: str | None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS_BY_MAX_BYTES[max_bytes], "specdec-request")


async def run_by_size(function: Callable[..., Result], *arguments: Any) -> Result:
    """Run `function` at once for a small request, or else on a thread. Its time should follow the request's size."""
    if current_call().num_bytes <= MAX_INLINE_BYTES:
        return function(*arguments)
    return await run_in_thread(function, *arguments)
