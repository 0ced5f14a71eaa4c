"""A gateway's queue. Slots are shared evenly between callers, and a caller's slots between its requests."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
Key = TypeVar("Key")

MIN_LEAD_TO_PREEMPT = 2  # with a lead of one slot, the two would only trade places


@dataclass(slots=True)
class _Share:
    """What one caller, or one request, has in this gateway."""

    last_turn: int  # when it last got a slot, or else arrived
    num_held: int = 0  # waiting or running
    num_running: int = 0


@dataclass(frozen=True, slots=True)
class _Entry:
    caller: _Share
    request: _Share
    arrival: int

    def priority(self) -> tuple[int, ...]:
        """The lowest goes first."""
        caller, request = self.caller, self.request
        return caller.num_running, caller.last_turn, request.num_running, request.last_turn, self.arrival


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self.waiting: dict[T, _Entry] = {}
        self.running: dict[T, _Entry] = {}
        self.num_preparing = 0  # requests that are being tokenised
        self._callers: dict[str, _Share] = {}
        self._requests: dict[tuple[str, str], _Share] = {}
        self._clock = itertools.count()

    def has_request(self, caller: str, request_id: str) -> bool:
        return (caller, request_id) in self._requests

    def is_under_share(self, caller: str) -> bool:
        """Whether it holds fewer places than the mean of the callers here, itself included."""
        num_held = self._callers[caller].num_held if caller in self._callers else 0
        num_in_all = len(self.waiting) + len(self.running) + self.num_preparing
        return num_held * len(self._callers.keys() | {caller}) < num_in_all

    @contextlib.contextmanager
    def preparing(self, caller: str) -> Iterator[None]:
        self.num_preparing += 1
        try:
            with self._share(self._callers, caller):
                yield
        finally:
            self.num_preparing -= 1

    @contextlib.contextmanager
    def holding(self, sequence: T, caller: str, request_id: str) -> Iterator[None]:
        """The sequence waits from the start of the block. It must not be running at the end."""
        with self._share(self._callers, caller) as ours, self._share(self._requests, (caller, request_id)) as own:
            self.waiting[sequence] = _Entry(ours, own, next(self._clock))
            try:
                yield
            finally:
                self.waiting.pop(sequence, None)

    def first(self) -> T:
        """The waiting sequence whose turn it is."""
        return min(self.waiting, key=lambda sequence: self.waiting[sequence].priority())

    def mark_running(self, sequence: T) -> None:
        entry = self.running[sequence] = self.waiting.pop(sequence)
        for share in (entry.caller, entry.request):
            share.num_running += 1
            share.last_turn = next(self._clock)

    def mark_waiting(self, sequence: T) -> None:
        entry = self.waiting[sequence] = self.running.pop(sequence)
        for share in (entry.caller, entry.request):
            share.num_running -= 1

    def preemptible_for(self, sequence: T) -> list[T]:
        """The running sequences that should give this one their slot, best first: those that hold more than a share."""
        own = self.waiting[sequence]

        def is_ahead(other: _Entry) -> bool:
            if other.caller is own.caller:
                return other.request.num_running >= own.request.num_running + MIN_LEAD_TO_PREEMPT
            return other.caller.num_running >= own.caller.num_running + MIN_LEAD_TO_PREEMPT

        ahead = [other for other, entry in self.running.items() if is_ahead(entry)]
        return sorted(ahead, key=lambda other: self.running[other].priority(), reverse=True)

    @contextlib.contextmanager
    def _share(self, shares: dict[Key, _Share], key: Key) -> Iterator[_Share]:
        share = shares.setdefault(key, _Share(next(self._clock)))
        share.num_held += 1
        try:
            yield share
        finally:
            share.num_held -= 1
            if not share.num_held:
                del shares[key]
