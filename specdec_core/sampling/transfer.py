"""Copies between host and device that keep a step to one synchronisation."""

from collections.abc import Sequence
from typing import Any

import torch


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Unlike `torch.tensor(..., device=)`, this does not wait for the kernels already queued."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def download(columns: dict[str, torch.Tensor]) -> dict[str, list[Any]]:
    """Fetch tensors of one length in one copy. Ids come back as floats, which hold them exactly below 2**24."""
    blocks = [(column[:, None] if column.dim() == 1 else column).float() for column in columns.values()]
    parts = torch.cat(blocks, dim=1).cpu().split([block.shape[1] for block in blocks], dim=1)
    return {name: part.reshape(columns[name].shape).tolist() for name, part in zip(columns, parts, strict=True)}
