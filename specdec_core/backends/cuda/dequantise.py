"""Triton code that turns a `DeviceMatrix`'s codes into weights, in the dtype of the arithmetic.

A GPU converts integers to floats far more slowly than it multiplies, so at a narrow width that conversion would set
the pace. A 16-bit weight is made without one: the code is written into the mantissa of a power of two.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from specdec_core.backends.eager import matrices
from specdec_core.backends.eager.matrices import DeviceMatrix

HALF = tl.constexpr(matrices.BLOCK // 2)  # columns. In 4 bits, a byte holds one of each half of a block
ROWS = 32  # that one program of `dequantise` writes


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for. See `matrices.WeightFormat`."""

    width: int
    bits: int
    is_fp8: bool
    group_size: int
    run: int  # neighbouring columns that always share a group
    zero: int


def kernel_arguments(matrix: DeviceMatrix) -> tuple[tuple[torch.Tensor | None, ...], Layout]:
    """A matrix as the two arguments of `load_block`."""
    fmt, half = matrix.format, matrices.BLOCK // 2
    run = half if fmt.group_size >= matrix.num_inputs else math.gcd(fmt.group_size, half)
    layout = Layout(matrix.num_inputs, fmt.bits, fmt.is_fp8, fmt.group_size, run, fmt.zero)
    return (matrix.codes, matrix.scales, matrix.offsets, matrix.levels), layout


def dequantise(matrix: DeviceMatrix, num_experts: int, rows: range) -> torch.Tensor:
    """These rows of each expert, as [experts, rows, inputs]. The columns stay in their stored order."""
    height = matrix.num_rows // num_experts
    if not matrix.format.bits:
        return matrix.codes.view(num_experts, height, -1)[:, rows.start : rows.stop]
    output = matrix.codes.new_empty((num_experts, len(rows), matrix.num_inputs), dtype=matrix.dtype)
    _dequantise[triton.cdiv(matrix.num_inputs, matrices.BLOCK), triton.cdiv(len(rows), ROWS), num_experts](
        *kernel_arguments(matrix), output, height, rows.start, len(rows), ROWS
    )
    return output


@triton.jit(do_not_specialize=["height", "first_row", "num_rows"])
def _dequantise(matrix, LAYOUT: tl.constexpr, output, height, first_row, num_rows, ROWS: tl.constexpr):
    """One program for each block of columns, tile of rows and expert."""
    block, expert = tl.program_id(0), tl.program_id(2).to(tl.int64)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    stored_rows = expert * height + first_row + tl.minimum(rows, num_rows - 1)
    halves = load_block(matrix, LAYOUT, stored_rows, block, output.dtype.element_ty)
    for half in tl.static_range(2):
        columns = (2 * block + half) * HALF + tl.arange(0, HALF)
        cells = (expert * num_rows + rows)[:, None] * LAYOUT.width + columns[None, :]
        tl.store(output + cells, halves[half], (rows < num_rows)[:, None] & (columns < LAYOUT.width)[None, :])


@triton.jit
def load_block(matrix, LAYOUT: tl.constexpr, rows, block, DTYPE: tl.constexpr):
    """The weights of these rows in one block of columns, as its two halves, each [rows, HALF]."""
    NUM_BLOCKS: tl.constexpr = (LAYOUT.width + 2 * HALF - 1) // (2 * HALF)
    codes, columns = matrix[0], tl.arange(0, HALF)[None, :]
    if LAYOUT.bits == 0:
        columns += block * 2 * HALF
        first = tl.load(codes + rows[:, None] * LAYOUT.width + columns, columns < LAYOUT.width, 0.0)
        second = tl.load(codes + rows[:, None] * LAYOUT.width + columns + HALF, columns + HALF < LAYOUT.width, 0.0)
    else:
        if LAYOUT.bits == 4:
            pairs = tl.load(codes + (rows[:, None] * NUM_BLOCKS + block) * HALF + columns)
            low, high = pairs & 15, pairs >> 4
        else:
            codes += (rows[:, None] * NUM_BLOCKS + block) * 2 * HALF + columns
            low, high = tl.load(codes), tl.load(codes + HALF)
        first = _weights(low, matrix, LAYOUT, rows, 2 * block * HALF, DTYPE)
        second = _weights(high, matrix, LAYOUT, rows, (2 * block + 1) * HALF, DTYPE)
    return first, second


@triton.jit
def _weights(codes, matrix, LAYOUT: tl.constexpr, rows, first_column, DTYPE: tl.constexpr):
    """scale * (level - zero) + offset, for half a block."""
    RUN: tl.constexpr = LAYOUT.run
    NUM_GROUPS: tl.constexpr = (LAYOUT.width + LAYOUT.group_size - 1) // LAYOUT.group_size
    groups = tl.minimum((first_column + tl.arange(0, HALF // RUN) * RUN) // LAYOUT.group_size, NUM_GROUPS - 1)
    cells = rows[:, None] * NUM_GROUPS + groups[None, :]
    scales = tl.load(matrix[1] + cells)
    if LAYOUT.is_fp8:
        # By its bits, as sm_80 has no such type. A wider exponent has a larger bias, which the scale makes up for.
        wide = codes.to(tl.uint16)
        if DTYPE.is_bf16():
            levels = _from_bits(((wide & 128) << 8) | ((wide & 127) << 4), tl.bfloat16)
            scales *= 2.0**120
        else:
            levels = _from_bits(((wide & 128) << 8) | ((wide & 127) << 7), tl.float16).to(DTYPE)
            scales *= 2.0**8
    elif matrix[3] is not None:
        levels = _to_float(tl.load(matrix[3] + codes.to(tl.int32)), DTYPE, 8, LAYOUT.zero)
    else:
        levels = _to_float(codes, DTYPE, LAYOUT.bits, LAYOUT.zero)
    weights = levels * _repeat(scales.to(DTYPE), RUN)
    if matrix[2] is not None:
        weights += _repeat(tl.load(matrix[2] + cells).to(DTYPE), RUN)
    return weights


@triton.jit
def _to_float(codes, DTYPE: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr):
    """Exactly `codes - ZERO`. In float16 the bits 0x6400 + n mean 1024 + n, and in bfloat16 0x4300 + n mean 128 + n."""
    wide = codes.to(tl.uint16)
    if DTYPE.is_fp16():
        levels = _from_bits(wide | 0x6400, DTYPE) - (1024.0 + ZERO)
    elif DTYPE.is_bf16():
        if BITS == 4:
            levels = _from_bits(wide | 0x4300, DTYPE) - (128.0 + ZERO)
        else:  # its mantissa holds 7 bits, so a byte goes in two parts
            levels = (_from_bits(wide >> 4 | 0x4300, DTYPE) - (128.0 + ZERO // 16)) * 16.0
            levels += _from_bits(wide & 15 | 0x4300, DTYPE) - (128.0 + ZERO % 16)
    else:
        levels = codes.to(DTYPE) - ZERO
    return levels


@triton.jit
def _from_bits(bits, DTYPE: tl.constexpr):
    return bits.to(tl.uint16).to(DTYPE, bitcast=True)


@triton.jit
def _repeat(numbers, RUN: tl.constexpr):
    """Each column of [rows, HALF // RUN], RUN times."""
    spread = tl.broadcast_to(numbers[:, :, None], [numbers.shape[0], HALF // RUN, RUN])
    return tl.reshape(spread, [numbers.shape[0], HALF])
