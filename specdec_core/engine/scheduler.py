"""Decides which sequences are in the next forward. It counts tokens and pages, and holds no tensors."""

import collections
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic

from specdec_core.engine.sequence import LiveSequence
from specdec_core.errors import Overloaded
from specdec_core.runner.interface import Runner
from specdec_core.settings import BatchSettings

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class ScheduledBatch:
    decoding: list[LiveSequence] = field(default_factory=list)
    prefilling: list[tuple[LiveSequence, int]] = field(default_factory=list)  # and how many tokens each reads
    too_large: list[LiveSequence] = field(default_factory=list)  # for the whole KV budget, even alone
    unopenable: list[LiveSequence] = field(default_factory=list)  # the runner raised

    @property
    def sequences(self) -> list[LiveSequence]:
        return self.decoding + [sequence for sequence, _ in self.prefilling]

    @property
    def num_prefill_tokens(self) -> int:
        return sum(num_tokens for _, num_tokens in self.prefilling)


def refuse_if_full(num_sequences: int, settings: BatchSettings) -> None:
    if num_sequences >= settings.max_sequences + settings.max_queued:
        raise Overloaded(f"the server already holds {num_sequences} sequences; try again shortly")


class Scheduler:
    """First come, first served. When KV runs out the youngest sequence gives up its own, and is recomputed later."""

    def __init__(
        self,
        runner: Runner,
        settings: BatchSettings,
        on_open: Callable[[LiveSequence], None],
        on_close: Callable[[LiveSequence], None],
    ) -> None:
        self.waiting: collections.deque[LiveSequence] = collections.deque()
        self.running: list[LiveSequence] = []  # oldest first; exactly these are open in the runner
        self.num_preemptions = 0
        self._runner = runner
        self.settings = settings
        self._on_open = on_open
        self._on_close = on_close
        # Set from a shortage of KV until a sequence leaves. Trying sooner would only start another preemption.
        self._is_short_of_kv = False

    def add(self, sequence: LiveSequence) -> None:
        refuse_if_full(len(self.waiting) + len(self.running), self.settings)
        self.waiting.append(sequence)

    def remove(self, sequence: LiveSequence) -> None:
        self._is_short_of_kv = False
        if sequence in self.running:
            self._close(sequence)
        else:
            self.waiting.remove(sequence)

    def requeue(self, sequences: Iterable[LiveSequence]) -> None:
        """Drop the KV of these running sequences, and put them first in line."""
        chosen = set(sequences)
        for sequence in reversed([sequence for sequence in self.running if sequence in chosen]):
            self._close(sequence)
            self.waiting.appendleft(sequence)
        self._is_short_of_kv = False

    def schedule(self) -> ScheduledBatch:
        """Every sequence in the batch has room for its committed tokens."""
        batch = ScheduledBatch()
        self._grow(batch)
        if not batch.too_large:
            self._admit(batch)
        room = self.settings.prefill_chunk
        suspects = [sequence for sequence in self.running if sequence.is_suspect]
        for sequence in suspects[:1] or self.running:
            if sequence in batch.too_large:
                continue
            if sequence.is_decoding:
                batch.decoding.append(sequence)
            elif num_tokens := min(room, len(sequence.token_ids) - sequence.num_computed_tokens):
                batch.prefilling.append((sequence, num_tokens))
                room -= num_tokens
        return batch

    def _grow(self, batch: ScheduledBatch) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self._runner.reserve(sequence.id, len(sequence.token_ids)):
                index += 1
            elif len(self.running) == 1:
                batch.too_large.append(sequence)
                return
            else:
                self.requeue(self.running[-1:])
                self.num_preemptions += 1
                self._is_short_of_kv = True

    def _admit(self, batch: ScheduledBatch) -> None:
        # A prompt is opened only when its turn has come, so that it finds the prompts before it in the prefix cache.
        num_pending_tokens = sum(
            len(one.token_ids) - one.num_computed_tokens for one in self.running if not one.is_decoding
        )
        while self.waiting and not self._is_short_of_kv:
            if len(self.running) >= self.settings.max_sequences or num_pending_tokens >= self.settings.prefill_chunk:
                return
            sequence = self.waiting[0]
            try:
                has_room = self._open(sequence)
            except Exception:
                logger.exception("A sequence could not be opened")
                self._runner.close(sequence.id)
                batch.unopenable.append(sequence)
                return
            if not has_room:
                self._is_short_of_kv = True
                if not self.running:
                    batch.too_large.append(sequence)
                return
            self.running.append(self.waiting.popleft())
            self._on_open(sequence)
            num_pending_tokens += len(sequence.token_ids) - sequence.num_computed_tokens

    def _open(self, sequence: LiveSequence) -> bool:
        # The cache holds no logits: the last token is always computed, and so is a prompt that is to be scored.
        reusable_ids = () if sequence.scores_prompt else sequence.token_ids[:-1]
        sequence.num_computed_tokens = self._runner.open(sequence.id, reusable_ids, sequence.request.cache_salt)
        if not self._runner.reserve(sequence.id, len(sequence.token_ids)):
            self._runner.close(sequence.id)
            return False
        if not sequence.has_reported:
            sequence.num_cached_tokens = min(sequence.num_computed_tokens, len(sequence.request.prompt_ids))
            sequence.prompt_logprobs = []
            sequence.admitted_s = monotonic()
        return True

    def _close(self, sequence: LiveSequence) -> None:
        self.running.remove(sequence)
        sequence.is_decoding = False
        self._runner.close(sequence.id)
        self._on_close(sequence)
