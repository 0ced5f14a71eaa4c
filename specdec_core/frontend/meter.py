"""Counts and times one request, over all its choices."""

import time
from collections.abc import Sequence
from typing import Any

from specdec_core.control.stats import summarise_rounds
from specdec_core.frontend.deltas import Delta, Usage
from specdec_core.request import RoundRecord, SequenceRequest, SequenceUpdate


class Meter:
    def __init__(self, sequences: Sequence[SequenceRequest], arrival_s: float, num_prompt_tokens: int = 0) -> None:
        self.usage = Usage(num_prompt_tokens)  # of what has been sent
        self.num_unfinished = len(sequences)  # choices whose last delta has not been sent
        self._sequences = sequences
        self._arrival_s = arrival_s
        self._rounds: list[RoundRecord] = []
        self._prefills: dict[int, SequenceUpdate] = {}  # each choice's first update
        self._first_s: float | None = None
        self._last_s = arrival_s
        self._num_decoded = 0  # tokens after the request's first update
        self._num_cached = 0

    def count_produced(self, update: SequenceUpdate, delta: Delta) -> None:
        """Time the tokens as they come, so that a slow reader does not change the figures."""
        self._last_s = time.monotonic()
        if self._first_s is None:
            self._first_s = self._last_s
        else:
            self._num_decoded += len(delta.tokens)
        if delta.index not in self._prefills:
            self._prefills[delta.index] = update
            if self._sequences[delta.index].sampling.choice_index == 0:
                self._num_cached += update.num_cached_tokens
        self._rounds += delta.rounds

    def count_sent(self, delta: Delta) -> Delta:
        """Give the delta the usage so far, and if it is the request's last, the metrics."""
        delta.usage = self.usage = self.usage.after(delta, self._num_cached)
        if delta.finish_reason:
            self.num_unfinished -= 1
            if not self.num_unfinished:
                delta.metrics = self._metrics()
        return delta

    @property
    def time_to_first_token_s(self) -> float | None:
        return None if self._first_s is None else self._first_s - self._arrival_s

    @property
    def time_per_token_s(self) -> float | None:
        """For one choice, after the first token."""
        return _ratio(self._decode_s * len(self._sequences), self._num_decoded)

    def summary(self) -> dict[str, float]:
        """The figures for a log line, however far the request got."""
        figures: dict[str, float] = {
            "prompt_tokens": self.usage.prompt_tokens,
            "cached_tokens": self.usage.cached_tokens,
            "output_tokens": self.usage.completion_tokens,
        }
        if self._first_s is None:
            return figures
        metrics = self._metrics()
        return figures | {
            "draft_tokens": metrics["speculative_decoding"]["num_draft_tokens"],
            "accepted_tokens": metrics["speculative_decoding"]["num_accepted_draft_tokens"],
            "first_token_ms": metrics["time_to_first_token_ms"],
            "queue_ms": metrics["queue_ms"],
            "prefill_ms": metrics["prefill_ms"],
            "decode_ms": metrics["decode_ms"],
        }

    def _metrics(self) -> dict[str, Any]:
        """The figures of a reply. The prefill is that of the choice that answered first. A rate may be None."""
        index, first = next(iter(self._prefills.items()))
        num_computed = len(self._sequences[index].prompt_ids) - first.num_cached_tokens
        return {
            "time_to_first_token_ms": 1e3 * (self.time_to_first_token_s or 0.0),
            "queue_ms": 1e3 * first.queue_s,
            "prefill_ms": 1e3 * first.prefill_s,
            "decode_ms": 1e3 * self._decode_s,
            "prefill_tokens_per_second": _ratio(num_computed, first.prefill_s),
            "decode_tokens_per_second": _ratio(self._num_decoded, self._decode_s),
            "speculative_decoding": summarise_rounds(self._rounds),
        }

    @property
    def _decode_s(self) -> float:
        return 0.0 if self._first_s is None else self._last_s - self._first_s


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if numerator and denominator else None
