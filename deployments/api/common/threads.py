"""Runs a request's slow work, such as parsing and tokenising, off the event loop."""

import asyncio
import contextvars
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from deployments.api.common.calls import current_call

Result = TypeVar("Result")

MAX_INLINE_BYTES = 16 * 2**10  # parsing this much costs less than a hop to a thread

# Tokenising takes over a hundred times its text in memory, so the larger the requests, the fewer run at once.
# Each size has threads of its own, so that no request waits behind far larger ones.
_POOLS_BY_MAX_BYTES = {
    max_bytes: ThreadPoolExecutor(num_threads, "specdec-request")
    for max_bytes, num_threads in ((64 * 2**10, 8), (512 * 2**10, 2), (math.inf, 1))
}


async def run_in_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """Run `function` on a thread for requests of the current call's size."""
    num_bytes = current_call().num_bytes
    pool = next(pool for max_bytes, pool in _POOLS_BY_MAX_BYTES.items() if num_bytes <= max_bytes)
    return await asyncio.get_running_loop().run_in_executor(pool, contextvars.copy_context().run, function, *arguments)


async def run_by_size(num_bytes: int, function: Callable[..., Result], *arguments: Any) -> Result:
    """For work whose time follows the request's size, such as parsing."""
    if num_bytes <= MAX_INLINE_BYTES:
        return function(*arguments)
    return await run_in_thread(function, *arguments)
