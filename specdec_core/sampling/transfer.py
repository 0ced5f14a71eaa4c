"""Copies to the device that do not wait for it."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch


def upload_ids(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """As `upload` to int64, but many times faster, since `torch.tensor` inspects each element."""
    ids = torch.frombuffer(array("q", values), dtype=torch.int64) if values else torch.empty(0, dtype=torch.int64)
    return ids if device.type == "cpu" else ids.to(device, non_blocking=True)


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Unlike `torch.tensor(..., device=)`, this does not wait for the kernels already queued."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)
