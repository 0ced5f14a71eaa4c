"""Timing work that may run on a GPU, whose kernels finish after the calls that queued them."""

from time import monotonic

import torch

from specdec_core.backends.cuda import streams


class Stopwatch:
    """Times work from when it is made. On a GPU it uses CUDA events, so work queued before then is left out."""

    def __init__(self) -> None:
        self._started_s = monotonic()
        self._stopped_s: float | None = None
        self._events = [streams.record_event(is_timed=True)] if torch.cuda.is_initialized() else []

    def stop(self) -> None:
        """End the timing after the work queued so far, without waiting for that work."""
        self._stopped_s = monotonic()
        if self._events:
            self._events[1:] = [streams.record_event(is_timed=True)]

    def elapsed_s(self) -> float:
        """Stop if it still runs, and wait for the timed work. After a later `Download` has ended, there is no wait."""
        if self._stopped_s is None:
            self.stop()
        assert self._stopped_s is not None
        if not self._events:
            return self._stopped_s - self._started_s
        start, end = self._events
        if not end.query():
            end.synchronize()
        return start.elapsed_time(end) / 1000
