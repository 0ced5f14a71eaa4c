"""The product with a `DeviceMatrix` in prefill: dequantise a slice of it, and multiply by cuBLAS or `grouped_mm`.

A wide product is bound by arithmetic and not by memory, and there the libraries are much faster than our kernel.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from specdec_core.backends.cuda import matmul
from specdec_core.backends.cuda.dequantise import dequantise
from specdec_core.backends.eager.matrices import DeviceMatrix

MIN_ROWS = 192  # of x. With fewer, writing the weights out and reading them again costs more than cuBLAS saves
MIN_EXPERT_ROWS = 96  # for each expert, on average
SLICE_BYTES = 128 << 20  # of dequantised weights at once
ALIGNMENT = 8  # `grouped_mm` needs rows of a multiple of 16 bytes


def multiply(matrix: DeviceMatrix, x: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
    """As `matrices.multiply`. Narrow batches and experts go to the Triton kernel."""
    if starts is not None or len(x) < MIN_ROWS:
        return matmul.multiply(matrix, x, starts)
    x, y = matmul.in_stored_order(matrix, x), x.new_empty((len(x), matrix.num_rows))
    for rows in _slices(matrix, 1):
        torch.mm(x, dequantise(matrix, 1, rows)[0].T, out=y[:, rows.start : rows.stop])
    return y


def multiply_grouped(
    matrix: DeviceMatrix, x: torch.Tensor, starts: torch.Tensor | None = None, *, min_rows: int = MIN_EXPERT_ROWS
) -> torch.Tensor:
    """As `multiply`, and experts that average `min_rows` rows go to `grouped_mm`."""
    if starts is None:
        return multiply(matrix, x)
    num_experts = len(starts) - 1
    height = matrix.num_rows // num_experts
    if len(x) < min_rows * num_experts or height % ALIGNMENT or matrix.num_inputs % ALIGNMENT:
        return matmul.multiply(matrix, x, starts)
    x, y, ends = matmul.in_stored_order(matrix, x), x.new_empty((len(x), height)), starts[1:].int()
    has_expert = torch.arange(len(x), device=x.device)[:, None] < starts[-1]  # `grouped_mm` leaves the others unset
    zero = x.new_zeros(())
    for rows in _slices(matrix, num_experts):
        products = F.grouped_mm(x, dequantise(matrix, num_experts, rows).mT, offs=ends)
        torch.where(has_expert, products, zero, out=y[:, rows.start : rows.stop])
    return y


def _slices(matrix: DeviceMatrix, num_experts: int) -> Iterator[range]:
    """The rows of each expert, in as few equal slices as fit in `SLICE_BYTES` once dequantised."""
    height = matrix.num_rows // num_experts
    num_bytes = matrix.num_rows * matrix.num_inputs * matrix.dtype.itemsize
    num_slices = -(-num_bytes // SLICE_BYTES) if matrix.format.bits else 1
    step = ALIGNMENT * -(-height // (ALIGNMENT * num_slices))
    return (range(start, min(start + step, height)) for start in range(0, height, step))
