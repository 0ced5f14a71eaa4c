"""The interface that every file format's reader implements."""

from typing import Protocol

import torch

from specdec_core.weights.disk import Extent
from specdec_core.weights.matrices import Stored, as_tensor

ALL_ROWS = slice(None)


class Weights(Protocol):
    """A model's tensors under the names of `models/spec.py`. Nothing is held between two reads."""

    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, rows: slice = ALL_ROWS) -> Stored:
        """Consecutive rows, at the cost of those alone, and with no rounding. Raises `ModelError`.

        Only a matrix that is multiplied by, or an embedding, comes quantised. All slices of one have the same form.
        """

    def extent(self, name: str) -> Extent | None:
        """Where a matrix lies, for a back end that reads the file itself. None if an `Extent` cannot describe it."""


def read_float32(weights: Weights, name: str) -> torch.Tensor:
    return as_tensor(weights.read(name)).float().contiguous()


def read_optional(weights: Weights, name: str) -> torch.Tensor | None:
    return read_float32(weights, name) if name in weights else None
