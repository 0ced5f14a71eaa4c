"""A request's figures, for the log and the metrics."""

import time

from deployments.api.common.backend import FinishedRequest, Outcome
from specdec_core.frontend import meter
from specdec_core.frontend.meter import ratio


class Meter(meter.Meter):
    def summary(self) -> dict[str, float]:
        """For the log line, however far the request got."""
        figures: dict[str, float] = {
            "prompt_tokens": self._usage.prompt_tokens,
            "cached_tokens": self._num_cached,
            "output_tokens": self._usage.completion_tokens,
        }
        if self._first_s is None:
            return figures
        first, rounds = next(iter(self._prefills.values())), self._stats.as_dict()
        return figures | {
            "draft_tokens": rounds["num_draft_tokens"],
            "accepted_tokens": rounds["num_accepted_draft_tokens"],
            "first_token_ms": 1e3 * (self._first_s - self._arrival_s),
            "queue_ms": 1e3 * first.queue_s,
            "prefill_ms": 1e3 * first.prefill_s,
            "decode_ms": 1e3 * self._decode_s,
        }

    def finished(self, outcome: Outcome) -> FinishedRequest:
        return FinishedRequest(
            outcome=outcome,
            num_prompt_tokens=self._usage.prompt_tokens,
            num_cached_tokens=self._num_cached,
            num_output_tokens=self._usage.completion_tokens,
            total_s=time.monotonic() - self._arrival_s,
            time_to_first_token_s=None if self._first_s is None else self._first_s - self._arrival_s,
            time_per_token_s=ratio(self._decode_s * len(self._sequences), self._num_decoded),
        )
