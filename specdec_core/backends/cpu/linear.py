"""A linear layer on the native kernels, for networks that otherwise run in torch."""

from functools import partial

import torch

from specdec_core.backends.cpu import library
from specdec_core.backends.cpu.packing import Arena, PackedMatrix
from specdec_core.weights.matrices import IntegerMatrix, Stored, rows_of

_ARENA = Arena()


class NativeLinear(torch.nn.Module):
    """A linear layer that keeps the weight's own precision, and computes in float32."""

    def __init__(self, weight: Stored, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._matrix = PackedMatrix(partial(rows_of, weight), weight.shape, None, _ARENA.take)
        self._bias = None if bias is None else bias.float()
        self._rounds_inputs = isinstance(weight, IntegerMatrix)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows, num_threads = x.float().reshape(-1, self.in_features), torch.get_num_threads()
        if self._rounds_inputs:
            # torch's last bits change with the width, and rounding to int8 would turn them into another token.
            # So what rounding takes away is multiplied too.
            rounding_error = rows - rounded_inputs(self._matrix, rows)
            y = torch.add(*multiply(self._matrix, torch.cat([rows, rounding_error]), num_threads).tensor_split(2))
        else:
            y = multiply(self._matrix, rows, num_threads)
        return (y if self._bias is None else y + self._bias).view(*x.shape[:-1], self.out_features)


def multiply(matrix: PackedMatrix, x: torch.Tensor, num_threads: int) -> torch.Tensor:
    y = torch.empty(len(x), matrix.struct.num_outputs, dtype=torch.float32)
    library.call("linear", num_threads, matrix.struct, x.contiguous(), y, len(x))
    return y


def rounded_inputs(matrix: PackedMatrix, x: torch.Tensor) -> torch.Tensor:
    """`x` as an integer matrix multiplies it: quantised to int8, and scaled back."""
    rounded = torch.empty(x.shape, dtype=torch.float32)
    library.call("rounded_inputs", 1, matrix.struct, x.contiguous(), rounded, len(x))
    return rounded
