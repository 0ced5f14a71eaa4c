"""Reading bytes of a checkpoint, and counting them."""

import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

_thread = threading.local()


class Extent(NamedTuple):
    """Where a matrix of plain numbers lies, row after row."""

    path: Path
    offset: int  # in bytes
    dtype: torch.dtype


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
