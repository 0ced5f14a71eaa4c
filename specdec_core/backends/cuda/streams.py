"""CUDA streams and events: reading and timing a GPU's work without waiting for more of it than is needed.

A GPU runs its kernels after the calls that queued them have returned. Everything here also works on a CPU.
"""

import torch


def use_own_stream(device: torch.device) -> None:
    """Give the calling thread its own CUDA stream, so that two models in one process do not wait for each other."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device))


def record_event(*, is_timed: bool = False) -> torch.cuda.Event:
    """Mark the end of the work that the calling thread has queued so far."""
    event = torch.cuda.Event(enable_timing=is_timed)
    event.record()
    return event


class Download:
    """A copy of a tensor to the host, which starts when it is made. Work that is queued later does not delay it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)  # torch puts it in pinned memory
        self._copied = None if tensor.is_cpu else record_event()

    def wait(self) -> torch.Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy
