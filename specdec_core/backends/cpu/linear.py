"""A linear layer on the native kernels, for networks that otherwise run in torch."""

from functools import partial

import torch
import torch.nn.functional as F

from specdec_core.backends.cpu import library
from specdec_core.backends.cpu.packing import CHUNK, Arena, PackedMatrix
from specdec_core.weights.matrices import IntegerMatrix, Stored, rows_of

_ARENA = Arena()


class NativeLinear(torch.nn.Module):
    """Keeps the weight's own precision, and computes in float32."""

    def __init__(self, weight: Stored, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._matrix = PackedMatrix(partial(rows_of, weight), weight.shape, None, _ARENA.take)
        self._bias = None if bias is None else bias.float()
        self._rounds_inputs = isinstance(weight, IntegerMatrix)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.float().reshape(-1, self.in_features)
        if self._rounds_inputs:
            # torch's last bits change with the width, and rounding to int8 would turn them into another token.
            # So what rounding takes away is multiplied too.
            rounded = _round_chunks(rows)
            y = torch.add(*self._multiply(torch.cat([rounded, rows - rounded])).tensor_split(2))
        else:
            y = self._multiply(rows)
        return (y if self._bias is None else y + self._bias).view(*x.shape[:-1], self.out_features)

    def _multiply(self, rows: torch.Tensor) -> torch.Tensor:
        return multiply(self._matrix, rows, torch.get_num_threads())


def multiply(matrix: PackedMatrix, x: torch.Tensor, num_threads: int) -> torch.Tensor:
    y = torch.empty(len(x), matrix.struct.num_outputs, dtype=torch.float32)
    library.call("linear", num_threads, matrix.struct, x.contiguous(), y, len(x))
    return y


def _round_chunks(rows: torch.Tensor) -> torch.Tensor:
    """Rows that the kernel's own rounding leaves as they are."""
    chunks = F.pad(rows, (0, -rows.shape[1] % CHUNK)).unflatten(1, (-1, CHUNK))
    scales = chunks.abs().amax(2, keepdim=True).clamp_min(1e-30) / 127
    return ((chunks / scales).round() * scales).flatten(1)[:, : rows.shape[1]]
