"""Finds which sequence crashes its replica, so that the others that were lost with it are not blamed.

A resumed sequence goes on from where it stopped, so the one at fault crashes again within its first rounds. A suspect
runs those as a trial, with the target to itself.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

NUM_TRIAL_ROUNDS = 8


class Quarantine:
    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._evictions: set[Callable[[], None]] = set()
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    @asynccontextmanager
    async def shared(self, evict: Callable[[], None]) -> AsyncIterator[None]:
        """Around an ordinary sequence. `evict` must make it leave."""
        async with self._door:
            self._evictions.add(evict)
            self._is_empty.clear()
        try:
            yield
        finally:
            self._evictions.remove(evict)
            if not self._evictions:
                self._is_empty.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._door:
            for evict in self._evictions:
                evict()
            await self._is_empty.wait()
            yield
