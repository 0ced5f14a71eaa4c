"""Decides which sequences are in the next forward. It counts tokens and pages, and holds no tensors."""

import bisect
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from time import monotonic

from specdec_core.engine.sequence import LiveSequence
from specdec_core.errors import Overloaded
from specdec_core.runner.interface import Runner
from specdec_core.settings import BatchSettings

logger = logging.getLogger(__name__)

ARRIVAL = attrgetter("arrival")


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


def refuse_if_full(num_sequences: int, settings: BatchSettings) -> None:
    if num_sequences >= settings.max_sequences + settings.max_queued:
        raise Overloaded(f"the server already holds {num_sequences} sequences; try again shortly")


class Scheduler:
    """First come, first served, except that a younger sequence may use KV that an older one cannot use yet.

    So a small request passes a large one that does not fit, and is preempted if that would let the large one start.
    A preempted sequence is recomputed later.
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
        self.settings = settings
        usage = runner.usage()
        self.kv_capacity = usage.num_pages * usage.page_size  # tokens
        self.max_length = usage.max_length
        self._reusable_length = reusable_length
        self._runner = runner
        self._on_open = on_open
        self._on_close = on_close
        self._arrivals = itertools.count()
        # These wait until a running sequence leaves. Trying sooner would fail, or only start another preemption.
        self._short_of_kv: set[LiveSequence] = set()

    def add(self, sequence: LiveSequence) -> None:
        refuse_if_full(len(self.waiting) + len(self.running), self.settings)
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: LiveSequence) -> None:
        if was_running := sequence in self.running:
            self._close(sequence)
        else:
            self.waiting.remove(sequence)
        if was_running or not self.running:
            self._short_of_kv.clear()

    def requeue(self, sequences: Iterable[LiveSequence]) -> None:
        """Drop the KV of those of these sequences that run. They keep their place in line."""
        for sequence in set(sequences).intersection(self.running):
            self._close(sequence)
            bisect.insort(self.waiting, sequence, key=ARRIVAL)
        self._short_of_kv.clear()

    def schedule(self) -> ScheduledBatch:
        """The next batch. Each of its sequences has room for its committed tokens."""
        batch = ScheduledBatch()
        self._grow(batch)
        if batch.too_large:
            return batch
        self._admit(batch)
        sequences = [sequence for sequence in self.running if sequence.is_suspect][:1] or self.running
        batch.decoding = [sequence for sequence in sequences if sequence.is_decoding]
        room = chunk = self.settings.prefill_chunk
        prefilling = [sequence for sequence in sequences if not sequence.is_decoding]
        for sequence in sorted(prefilling, key=lambda one: one.num_pending_tokens >= chunk):  # long ones last
            if num_tokens := min(room, sequence.num_pending_tokens):
                batch.prefilling.append((sequence, num_tokens))
                room -= num_tokens
        return batch

    def _grow(self, batch: ScheduledBatch) -> None:
        for sequence in self.running:  # a preemption shortens the list from its end
            while not self._reserve(sequence):
                if len(self.running) == 1:
                    batch.too_large.append(sequence)
                    return
                if self._preempt_youngest() is sequence:
                    return

    def _admit(self, batch: ScheduledBatch) -> None:
        # A prompt is opened only when its turn has come, so that it finds the prompts before it in the prefix cache.
        # Behind a long one, short ones may take half of each chunk.
        chunk = self.settings.prefill_chunk
        num_pending_tokens = sum([one.num_pending_tokens for one in self.running if not one.is_decoding])
        room_to_pass = chunk // 2
        for sequence in self.waiting.copy():
            length = len(sequence.token_ids)
            is_full = len(self.running) >= self.settings.max_sequences
            if chunk <= num_pending_tokens < 2 * chunk or (is_full and self.running[-1].arrival < sequence.arrival):
                return
            is_passing = num_pending_tokens >= chunk
            if sequence in self._short_of_kv or (is_passing and length > room_to_pass):
                continue
            if is_passing:
                room_to_pass -= length
            if self._start(sequence, batch):
                num_pending_tokens += sequence.num_pending_tokens

    def _start(self, sequence: LiveSequence, batch: ScheduledBatch) -> bool:
        try:
            while not self._open(sequence):
                if not self._is_held_up_by_younger(sequence):
                    self._short_of_kv.add(sequence)
                    if not self.running or len(sequence.token_ids) > self.max_length:
                        batch.too_large.append(sequence)
                    return False
                self._preempt_youngest()
        except Exception as error:
            logger.exception("A sequence could not be opened")
            self._runner.close(sequence.id)
            batch.unopenable.append((sequence, error))
            return False
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=ARRIVAL)
        self._on_open(sequence)
        return True

    def _is_held_up_by_younger(self, sequence: LiveSequence) -> bool:
        if not self.running or self.running[-1].arrival < sequence.arrival:
            return False
        elders = [one for one in self.running if one.arrival < sequence.arrival]
        return len(sequence.token_ids) + sum(self._runner.num_reserved(one.id) for one in elders) <= self.kv_capacity

    def _open(self, sequence: LiveSequence) -> bool:
        if len(self.running) >= self.settings.max_sequences:
            return False
        # The cache holds no logits: the last token is always computed, and so is a prompt that is to be scored.
        reusable_ids = () if sequence.scores_prompt else sequence.token_ids[:-1]
        sequence.num_computed_tokens = self._open_at_prefix(sequence, reusable_ids)
        if not self._reserve(sequence):
            self._runner.close(sequence.id)
            return False
        if not sequence.has_reported:
            sequence.num_cached_tokens = min(sequence.num_computed_tokens, len(sequence.request.prompt_ids))
            sequence.prompt_logprobs = []
            sequence.admitted_s = monotonic()
        return True

    def _open_at_prefix(self, sequence: LiveSequence, reusable_ids: Sequence[int]) -> int:
        """Open at the longest cached prefix, or a little earlier if a head needs that and the model allows it."""
        length = self._runner.open(sequence.id, reusable_ids, sequence.request.cache_salt)
        wanted = length and self._reusable_length(sequence, length)
        for token_ids in (reusable_ids[:wanted], reusable_ids) if wanted < length else ():
            self._runner.close(sequence.id)
            if (length := self._runner.open(sequence.id, token_ids, sequence.request.cache_salt)) == wanted:
                break
        return length

    def _reserve(self, sequence: LiveSequence) -> bool:
        return self._runner.reserve(sequence.id, len(sequence.token_ids), self.settings.prefill_chunk)

    def _preempt_youngest(self) -> LiveSequence:
        sequence = self.running[-1]
        self._close(sequence)
        bisect.insort(self.waiting, sequence, key=ARRIVAL)
        self._short_of_kv.add(sequence)
        self.num_preemptions += 1
        return sequence

    def _close(self, sequence: LiveSequence) -> None:
        self.running.remove(sequence)
        sequence.is_decoding = False
        self._runner.close(sequence.id)
        self._on_close(sequence)
