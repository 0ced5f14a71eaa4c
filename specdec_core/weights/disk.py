"""Reading bytes of a checkpoint, and counting them."""

import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

_thread = threading.local()


class Extent(NamedTuple):
    """Where a matrix lies in a file, row after row, and what turns that into what `Weights.read` gives."""

    path: Path
    offset: int  # in bytes
    dtype: torch.dtype
    block_type: str | None = None  # the GGUF type of quantised rows, whose dtype is uint8
    row_order: np.ndarray | None = None  # row i is the file's row_order[i], counted from `offset`
    quantise_bits: int | None = None  # `read` rounds the file's numbers to this many bits

    @property
    def is_plain(self) -> bool:
        """Whether the file holds just what `read` gives."""
        return self.block_type is None and self.row_order is None and self.quantise_bits is None


def read_into(path: Path, offset: int, buffer: np.ndarray) -> bool:
    """False if the file ends first. Raises `OSError`."""
    with path.open("rb") as file:
        file.seek(offset)
        count_read(num_bytes := file.readinto(buffer.data))
    return num_bytes == buffer.nbytes


def count_read(num_bytes: int) -> None:
    _thread.num_bytes = bytes_read() + num_bytes


def bytes_read() -> int:
    """By the calling thread, so far."""
    return getattr(_thread, "num_bytes", 0)
