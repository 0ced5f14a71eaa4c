"""Copies between host and device that keep a step to one synchronisation."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch


def is_asynchronous(device: torch.device) -> bool:
    """Whether the device works beside the host, which must then wait for it to read any result."""
    return device.type != "cpu"


def upload_ids(values: Sequence[int], device: torch.device) -> torch.Tensor:
    """As `upload` to int64, but many times faster, since `torch.tensor` inspects each element."""
    ids = torch.frombuffer(array("q", values), dtype=torch.int64) if values else torch.empty(0, dtype=torch.int64)
    return ids if device.type == "cpu" else ids.to(device, non_blocking=True)


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Unlike `torch.tensor(..., device=)`, this does not wait for the kernels already queued."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def download(columns: dict[str, torch.Tensor]) -> dict[str, list[Any]]:
    """Fetch tensors of one length in one copy. Ids come back as floats, which hold them exactly below 2**24."""
    blocks = [(column[:, None] if column.dim() == 1 else column).float() for column in columns.values()]
    parts = torch.cat(blocks, dim=1).cpu().split([block.shape[1] for block in blocks], dim=1)
    return {name: part.reshape(columns[name].shape).tolist() for name, part in zip(columns, parts, strict=True)}
