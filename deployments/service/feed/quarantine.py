"""Finds which sequence crashes its replica, so that the others that were lost with it are not blamed.

A resumed sequence goes on from where it stopped, so the one at fault crashes again within its first rounds. A suspect
runs those solo, with the target to itself.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

NUM_SOLO_ROUNDS = 8


class Quarantine:
    def __init__(self) -> None:
        self._entry = asyncio.Lock()
        self._evictions: set[Callable[[], None]] = set()
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    @asynccontextmanager
    async def shared(self, evict: Callable[[], None]) -> AsyncIterator[None]:
        """Run an ordinary sequence in this block. `evict` must make it leave."""
        async with self._entry:
            self._evictions.add(evict)
            self._is_empty.clear()
        try:
            yield
        finally:
            self._evictions.remove(evict)
            if not self._evictions:
                self._is_empty.set()

    @asynccontextmanager
    async def solo(self) -> AsyncIterator[None]:
        """Evict all other sequences, and keep them out until the block ends."""
        async with self._entry:
            for evict in self._evictions:
                evict()
            await self._is_empty.wait()
            yield
