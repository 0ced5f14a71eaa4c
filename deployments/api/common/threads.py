"""Keeping a large request's parsing off the event loop, without making a small one pay for a thread."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

MAX_INLINE_BYTES = 16 * 2**10


async def run_by_size(num_bytes: int, function: Callable[..., Result], *arguments: Any) -> Result:
    if num_bytes <= MAX_INLINE_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)
