"""Decides which sequences are in the next forward. It counts tokens and pages, and holds no tensors."""

import bisect
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from time import monotonic

from specdec_core.engine.sequence import LiveSequence, Priority
from specdec_core.runner.interface import Runner
from specdec_core.settings import BatchSettings

logger = logging.getLogger(__name__)

PRIORITY = attrgetter("priority")
NUM_FAIR_SHARES = 8  # one request holds this part of the slots by right, and more only while nobody else wants them
# Beside a long prompt, others decode only one token for each of its chunks. A CPU loses little by smaller ones.
SHARED_CHUNK_DIVISOR = 4
# Defaults of `BatchSettings`: the prompt tokens, and all the tokens, in one forward.
CPU_PREFILL_CHUNK, GPU_PREFILL_CHUNK = 256, 2048
CPU_MAX_WIDTH, GPU_MAX_WIDTH = 512, 2560
MAX_SCORED_TOKENS = 256  # of one prompt in one forward, since each token that is scored needs its logits


@dataclass(slots=True)
class ScheduledBatch:
    decoding: list[LiveSequence] = field(default_factory=list)
    prefilling: list[tuple[LiveSequence, int]] = field(default_factory=list)  # and how many tokens each reads
    too_large: list[LiveSequence] = field(default_factory=list)  # for the whole KV budget, even alone
    unopenable: list[tuple[LiveSequence, Exception]] = field(default_factory=list)  # and what the runner raised

    @property
    def sequences(self) -> list[LiveSequence]:
        return self.decoding + [sequence for sequence, _ in self.prefilling]

    @property
    def num_prefill_tokens(self) -> int:
        return sum(num_tokens for _, num_tokens in self.prefilling)

    @property
    def width(self) -> int:
        """Before any guesses."""
        return len(self.decoding) + self.num_prefill_tokens


class Scheduler:
    """First come, first served, except that a younger sequence may use KV that an older one cannot use yet.

    So a small request passes a large one that does not fit, and is preempted if that would let the large one start.
    A preempted sequence is recomputed later. Sequences beyond their request's share of the slots count as youngest.
    """

    def __init__(
        self,
        runner: Runner,
        settings: BatchSettings,
        on_open: Callable[[LiveSequence], None],
        on_close: Callable[[LiveSequence], None],
        reusable_length: Callable[[LiveSequence, int], int],
    ) -> None:
        self.waiting: list[LiveSequence] = []  # both are oldest first
        self.running: list[LiveSequence] = []  # exactly these are open in the runner
        self.num_preemptions = 0
        is_cpu = runner.device.type == "cpu"
        self.max_sequences = settings.max_sequences
        self.max_width = settings.max_width or (CPU_MAX_WIDTH if is_cpu else GPU_MAX_WIDTH)
        self._chunk = settings.prefill_chunk or (CPU_PREFILL_CHUNK if is_cpu else GPU_PREFILL_CHUNK)
        usage = runner.usage()
        self.kv_capacity = usage.num_pages * usage.page_size  # tokens
        self.max_length = usage.max_length
        self._reusable_length = reusable_length
        self._runner = runner
        self._on_open = on_open
        self._on_close = on_close
        self._arrivals = itertools.count()
        self._siblings: defaultdict[str, list[LiveSequence]] = defaultdict(list)  # by request, oldest first
        self._num_uncached: dict[LiveSequence, int] = {}  # for those that have waited behind a long prompt
        # These wait until a running sequence leaves. Trying sooner would fail, or only start another preemption.
        self._short_of_kv: set[LiveSequence] = set()

    def add(self, sequence: LiveSequence) -> None:
        siblings = self._siblings[_request_of(sequence)]
        share = max(1, self.max_sequences // NUM_FAIR_SHARES)
        sequence.priority = Priority(is_over_share=len(siblings) >= share, arrival=next(self._arrivals))
        siblings.append(sequence)
        bisect.insort(self.waiting, sequence, key=PRIORITY)

    def remove(self, sequence: LiveSequence) -> None:
        if was_running := sequence in self.running:
            self._close(sequence)
        else:
            self.waiting.remove(sequence)
        if was_running or not self.running:
            self._short_of_kv.clear()
        self._num_uncached.pop(sequence, None)
        self._promote_sibling(sequence)

    def requeue(self, sequences: Iterable[LiveSequence]) -> None:
        """Drop the KV of those of these sequences that run. They keep their place in line."""
        for sequence in set(sequences).intersection(self.running):
            self._close(sequence)
            bisect.insort(self.waiting, sequence, key=PRIORITY)
        self._short_of_kv.clear()

    def schedule(self) -> ScheduledBatch:
        """The next batch. Each of its sequences has room for its committed tokens."""
        batch = ScheduledBatch()
        self._reserve_or_preempt(batch)
        if batch.too_large:
            return batch
        self._admit(batch)
        sequences = [sequence for sequence in self.running if sequence.is_suspect][:1] or self.running
        batch.decoding = [sequence for sequence in sequences if sequence.is_decoding]
        batch.prefilling = self._share_chunk([each for each in sequences if not each.is_decoding], bool(batch.decoding))
        return batch

    def _share_chunk(self, prefilling: list[LiveSequence], others_decode: bool) -> list[tuple[LiveSequence, int]]:
        """The shortest prompts go first, but the oldest keeps half of the chunk."""
        if not prefilling:
            return []
        room, oldest = self._chunk, prefilling[0]
        is_long = oldest.num_pending_tokens > SHARED_CHUNK_DIVISOR * room
        if others_decode and is_long and self._runner.device.type == "cpu":
            room = max(1, room // SHARED_CHUNK_DIVISOR)
        wanted = {
            each: min(each.num_pending_tokens, MAX_SCORED_TOKENS if each.scores_prompt else room) for each in prefilling
        }
        counts = dict.fromkeys(prefilling, 0)
        counts[oldest] = min(wanted[oldest], room // 2)
        room -= counts[oldest]
        for sequence in sorted(prefilling, key=attrgetter("num_pending_tokens")):
            more = min(room, wanted[sequence] - counts[sequence])
            counts[sequence] += more
            room -= more
        return [(sequence, count) for sequence, count in counts.items() if count]

    def _promote_sibling(self, leaving: LiveSequence) -> None:
        siblings = self._siblings[_request_of(leaving)]
        siblings.remove(leaving)
        if not siblings:
            del self._siblings[_request_of(leaving)]
        if leaving.priority.is_over_share:
            return
        if sibling := next((each for each in siblings if each.priority.is_over_share), None):
            sibling.priority = Priority(is_over_share=False, arrival=next(self._arrivals))
            self.waiting.sort(key=PRIORITY)
            self.running.sort(key=PRIORITY)

    def _reserve_or_preempt(self, batch: ScheduledBatch) -> None:
        for sequence in self.running:  # a preemption shortens the list from its end
            while not self._reserve(sequence):
                if len(self.running) == 1:
                    batch.too_large.append(sequence)
                    return
                if self._preempt_youngest() is sequence:
                    return

    def _admit(self, batch: ScheduledBatch) -> None:
        """Open waiting sequences. Behind a chunk or more of prefill, only a much shorter prompt may pass.

        The others wait for their turn, and so find the prompts before them in the prefix cache.
        """
        if not self.waiting:
            return
        pending = [one.num_pending_tokens for one in self.running if not one.is_decoding]
        for sequence in self.waiting.copy():
            if len(self.running) >= self.max_sequences and self.running[-1].priority < sequence.priority:
                return
            if sequence in self._short_of_kv:
                continue
            try:
                has_turn = sum(pending) < self._chunk or self._may_pass(sequence, pending)
                if not (has_turn and self._make_room_and_open(sequence, batch)):
                    continue
            except Exception as error:
                logger.exception("A sequence could not be opened")
                self._runner.close(sequence.id)
                batch.unopenable.append((sequence, error))
                continue
            self.waiting.remove(sequence)
            bisect.insort(self.running, sequence, key=PRIORITY)
            self._on_open(sequence)
            pending.append(sequence.num_pending_tokens)

    def _may_pass(self, sequence: LiveSequence, pending: list[int]) -> bool:
        """Whether it and all else that passes the longest prompt have less than half as much to read."""
        if sequence not in self._num_uncached:
            num_cached = self._runner.open(sequence.id, self._reusable_ids(sequence), sequence.request.cache_salt)
            self._runner.close(sequence.id)
            self._num_uncached[sequence] = len(sequence.token_ids) - num_cached
        longest = max(pending)
        return self._num_uncached[sequence] + sum(pending) - longest <= longest // 2

    def _make_room_and_open(self, sequence: LiveSequence, batch: ScheduledBatch) -> bool:
        while not self._open(sequence):
            if not self._is_held_up_by_younger(sequence):
                self._short_of_kv.add(sequence)
                if not self.running or len(sequence.token_ids) > self.max_length:
                    batch.too_large.append(sequence)
                return False
            self._preempt_youngest()
        return True

    def _is_held_up_by_younger(self, sequence: LiveSequence) -> bool:
        if not self.running or self.running[-1].priority < sequence.priority:
            return False
        older = [one for one in self.running if one.priority < sequence.priority]
        return len(sequence.token_ids) + sum(self._runner.num_reserved(one.id) for one in older) <= self.kv_capacity

    def _open(self, sequence: LiveSequence) -> bool:
        if len(self.running) >= self.max_sequences:
            return False
        sequence.num_computed_tokens = self._open_at_prefix(sequence, self._reusable_ids(sequence))
        if not self._reserve(sequence):
            self._runner.close(sequence.id)
            return False
        if not sequence.has_reported:
            sequence.num_cached_tokens = min(sequence.num_computed_tokens, len(sequence.request.prompt_ids))
            sequence.prompt_logprobs = []
            sequence.admitted_s = monotonic()
        return True

    @staticmethod
    def _reusable_ids(sequence: LiveSequence) -> Sequence[int]:
        """The cache holds no logits: the last token is always computed, and so is a prompt that is to be scored."""
        return () if sequence.scores_prompt else sequence.token_ids[:-1]

    def _open_at_prefix(self, sequence: LiveSequence, reusable_ids: Sequence[int]) -> int:
        """Open at the longest cached prefix, or a little earlier if a head needs that and the model allows it."""
        length = self._runner.open(sequence.id, reusable_ids, sequence.request.cache_salt)
        wanted = length and self._reusable_length(sequence, length)
        if wanted == length:
            return length
        for token_ids in (reusable_ids[:wanted], reusable_ids):
            self._runner.close(sequence.id)
            if (length := self._runner.open(sequence.id, token_ids, sequence.request.cache_salt)) == wanted:
                break
        return length

    def _reserve(self, sequence: LiveSequence) -> bool:
        return self._runner.reserve(sequence.id, len(sequence.token_ids), self._chunk)

    def _preempt_youngest(self) -> LiveSequence:
        sequence = self.running[-1]
        self._close(sequence)
        bisect.insort(self.waiting, sequence, key=PRIORITY)
        self._short_of_kv.add(sequence)
        self.num_preemptions += 1
        return sequence

    def _close(self, sequence: LiveSequence) -> None:
        self.running.remove(sequence)
        sequence.is_decoding = False
        self._runner.close(sequence.id)
        self._on_close(sequence)


def _request_of(sequence: LiveSequence) -> str:
    return sequence.request.request_id or sequence.id
