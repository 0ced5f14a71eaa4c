"""Timing work that may run on a GPU, whose kernels finish after the calls that queued them."""

from time import monotonic

import torch


class Stopwatch:
    """Starts when it is made. On a GPU it counts by CUDA events, so work queued before it is left out."""

    def __init__(self) -> None:
        self._started_s = monotonic()
        self._start = _mark() if torch.cuda.is_initialized() else None

    def elapsed_s(self) -> float:
        """Waits for the work queued so far. After a step's tokens have been fetched, there is none."""
        if self._start is None:
            return monotonic() - self._started_s
        end = _mark()
        end.synchronize()
        return self._start.elapsed_time(end) / 1000


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
