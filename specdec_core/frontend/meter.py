"""Counting and timing one request, over all its choices."""

import time
from typing import TypedDict

from specdec_core.control.stats import SpeculationStats, SpeculationSummary
from specdec_core.frontend.deltas import Delta, Usage
from specdec_core.request import SequenceRequest, SequenceUpdate


class RequestMetrics(TypedDict):
    time_to_first_token_ms: float
    queue_ms: float
    prefill_ms: float
    decode_ms: float
    prefill_tokens_per_second: float | None  # None where there was nothing to time
    decode_tokens_per_second: float | None
    speculative_decoding: SpeculationSummary


class Meter:
    def __init__(self, sequences: list[SequenceRequest], arrival_s: float, num_prompt_tokens: int = 0) -> None:
        self._sequences = sequences
        self._arrival_s = arrival_s
        self._stats = SpeculationStats()
        self._prefills: dict[int, SequenceUpdate] = {}  # each choice's first update
        self._first_s: float | None = None
        self._last_s = arrival_s
        self._num_decoded = 0  # tokens after the request's first update
        self._num_cached = 0
        self._usage = Usage(num_prompt_tokens)

    def produced(self, update: SequenceUpdate, delta: Delta) -> None:
        """Called as tokens come, so that a slow reader does not change the timings."""
        self._last_s = time.monotonic()
        if self._first_s is None:
            self._first_s = self._last_s
        else:
            self._num_decoded += len(delta.tokens)
        if delta.index not in self._prefills:
            self._prefills[delta.index] = update
            if self._sequences[delta.index].sampling.choice_index == 0:
                self._num_cached += update.num_cached_tokens
        for record in delta.rounds:
            self._stats.add(record)

    def sent(self, delta: Delta) -> Usage:
        """The usage up to and with this delta."""
        self._usage = self._usage.after(delta, self._num_cached)
        return self._usage

    def metrics(self) -> RequestMetrics:
        """The prefill is that of the choice that answered first."""
        index, first = next(iter(self._prefills.items()))
        num_computed = len(self._sequences[index].prompt_ids) - first.num_cached_tokens
        return {
            "time_to_first_token_ms": 1e3 * (self._last_s - self._decode_s - self._arrival_s),
            "queue_ms": 1e3 * first.queue_s,
            "prefill_ms": 1e3 * first.prefill_s,
            "decode_ms": 1e3 * self._decode_s,
            "prefill_tokens_per_second": ratio(num_computed, first.prefill_s),
            "decode_tokens_per_second": ratio(self._num_decoded, self._decode_s),
            "speculative_decoding": self._stats.as_dict(),
        }

    @property
    def _decode_s(self) -> float:
        return 0.0 if self._first_s is None else self._last_s - self._first_s


def ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if numerator and denominator else None
