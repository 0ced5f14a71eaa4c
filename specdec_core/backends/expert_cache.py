"""Experts that stay in the checkpoint until a token is routed to them. The most used ones are kept."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Protocol

from specdec_core.weights import disk

NUM_READERS = 8  # reads in flight, which is what an SSD needs to reach its rate
HALF_LIFE_USES = 50_000  # after this many, all counts are halved, so that the cache follows a change of text
ADMISSION_LEAD = 1.5  # a newcomer's uses over the least used resident's; at 1, equals would keep evicting each other


class Expert(Hashable, Protocol):
    num_bytes: int  # once read
    is_lazy: bool  # `read` only names the memory, and the kernels fill it as they go, one expert at a time

    def read(self, *, keeps: bool) -> Any:
        """Read the expert. The result holds its memory, and is what the network runs."""


@dataclass(frozen=True, slots=True)
class ExpertUsage:
    num_hits: int  # an expert counts once in a forward, however many tokens take it
    num_misses: int
    bytes_read: int
    bytes_held: int
    budget_bytes: int


class ExpertCache:
    """An LFU cache of experts. A token visits the layers in a cycle, on which LRU would never hit."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._held: dict[Expert, Any] = {}
        self._uses: dict[Expert, float] = {}
        self._least_uses = 0.0  # no resident has fewer
        self._bytes_held = self._bytes_read = self._num_hits = self._num_misses = self._uses_since_halving = 0
        self._readers = ThreadPoolExecutor(NUM_READERS, "specdec-experts")

    def fetch(self, wanted: Sequence[Expert]) -> list[Any]:
        """Load as many of the wanted experts as fit at once, from the first, and at least one."""
        largest = max(expert.num_bytes for expert in wanted)
        num_passing = 1 if wanted[0].is_lazy else max(1, min(NUM_READERS, self._budget_bytes // (2 * largest)))
        room_to_keep, taken, misses = self._budget_bytes - num_passing * largest, [], {}
        for expert in wanted:
            if expert not in self._held and not (num_passing or expert.is_lazy):
                break
            taken.append(expert)
            self._uses[expert] = self._uses.get(expert, 0.0) + 1
            if expert not in self._held:
                misses[expert] = self._make_room(expert, room_to_keep, wanted)
                num_passing -= not misses[expert]
        found = self._read(misses) if misses else {}
        self._count(len(taken) - len(misses), len(misses))
        return [found[expert] if expert in found else self._held[expert] for expert in taken]

    def clear(self) -> None:
        """Drop all experts. After a failed read, a lazy one may be only half loaded."""
        self._held.clear()
        self._bytes_held, self._least_uses = 0, 0.0

    def usage(self) -> ExpertUsage:
        return ExpertUsage(self._num_hits, self._num_misses, self._bytes_read, self._bytes_held, self._budget_bytes)

    def _make_room(self, expert: Expert, room: int, spared: Sequence[Expert]) -> bool:
        while self._bytes_held + expert.num_bytes > room:
            if self._uses[expert] <= ADMISSION_LEAD * self._least_uses:
                return False
            victim = min(self._held.keys() - spared, key=self._uses.__getitem__, default=None)
            if victim is None:
                return False
            self._least_uses = self._uses[victim]
            if self._uses[expert] > ADMISSION_LEAD * self._least_uses:
                self._bytes_held -= victim.num_bytes
                del self._held[victim]
        self._bytes_held += expert.num_bytes
        self._least_uses = min(self._least_uses, self._uses[expert])
        return True

    def _read(self, misses: dict[Expert, bool]) -> dict[Expert, Any]:
        def read(expert: Expert) -> tuple[Any, int]:
            before = disk.bytes_read()
            return expert.read(keeps=misses[expert]), disk.bytes_read() - before

        reads = {expert: self._readers.submit(read, expert) for expert in misses if not expert.is_lazy}
        wait(reads.values())  # one that outlived another's failure would point the network at memory that nobody holds
        try:
            results = {expert: read(expert) if expert.is_lazy else reads[expert].result() for expert in misses}
        except BaseException:
            self.clear()
            raise
        self._bytes_read += sum(num_bytes for _, num_bytes in results.values())
        self._held |= {expert: results[expert][0] for expert, keeps in misses.items() if keeps}
        return {expert: value for expert, (value, _) in results.items()}

    def _count(self, num_hits: int, num_misses: int) -> None:
        self._num_hits += num_hits
        self._num_misses += num_misses
        self._uses_since_halving += num_hits + num_misses
        if self._uses_since_halving > HALF_LIFE_USES:
            self._uses = {expert: uses / 2 for expert, uses in self._uses.items()}
            self._least_uses, self._uses_since_halving = self._least_uses / 2, 0
