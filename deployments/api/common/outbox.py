"""The one buffer between a model and a client: everything upstream hands its output on at once.

Serve's proxy costs far more for a chunk than the gateway does for a token, so a busy gateway sends several rounds in
one chunk.
"""

import asyncio
import math
import time
from collections import deque

from specdec_core.frontend.deltas import Delta

BURST_S = 0.25  # a round's chunks come all at once, so this much of the allowance may be saved up
TICK_S = 0.01
MAX_UNREAD = 64  # past this, what a slow client has yet to read gathers in one delta for each choice


class Pacer:
    """Lets a gateway's streams take turns, at no more than `chunks_per_s` in all. Below that rate nothing waits."""

    def __init__(self, chunks_per_s: float = math.inf) -> None:
        self.chunks_per_s = chunks_per_s
        self._waiting: dict[Outbox, None] = {}
        self._next_turn_s = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def request_turn(self, outbox: "Outbox") -> None:
        self._waiting[outbox] = None
        if self._timer is None:
            self._give_turns()

    def _give_turns(self) -> None:
        now_s = time.monotonic()
        self._next_turn_s = max(self._next_turn_s, now_s - BURST_S)
        while self._waiting and self._next_turn_s <= now_s:
            del self._waiting[outbox := next(iter(self._waiting))]
            self._next_turn_s += outbox.release() / self.chunks_per_s
        wait_s = max(TICK_S, self._next_turn_s - now_s)
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._give_turns) if self._waiting else None


class Outbox:
    """One request's unsent deltas. `put` never waits, so a slow client holds text here, and no memory in a model."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._held: dict[int, Delta] = {}  # by choice
        self._unread: deque[Delta | Exception] = deque()
        self._has_begun: set[int] = set()
        self._has_unread = asyncio.Event()

    def put(self, delta: Delta) -> None:
        """Hold a delta until the pacer releases it. A choice's first and last tokens never wait."""
        if (held := self._held.setdefault(delta.index, delta)) is not delta:
            held.extend(delta)
        if delta.finish_reason or delta.index not in self._has_begun:
            if delta.progress is None:
                self._has_begun.add(delta.index)
            self._unread.append(self._held.pop(delta.index))
            self._has_unread.set()
        elif len(self._unread) < MAX_UNREAD:
            self._pacer.request_turn(self)

    def fail(self, error: Exception) -> None:
        self.release()
        self._unread.append(error)
        self._has_unread.set()

    def release(self) -> int:
        """Let the client have all that is held, and return how many chunks that makes."""
        deltas, self._held = self._held.values(), {}
        self._unread.extend(deltas)
        self._has_unread.set()
        return len(deltas)

    async def get(self) -> Delta:
        if self._held and not self._unread:
            self._pacer.request_turn(self)
        while not self._unread:
            self._has_unread.clear()
            await self._has_unread.wait()
        if isinstance(item := self._unread.popleft(), Exception):
            raise item
        return item
