"""Triton code that turns a `DeviceMatrix`'s codes into weights, in the dtype of the arithmetic.

A GPU converts integers to floats far more slowly than it multiplies, so at a narrow width that conversion would set
the pace. A 16-bit weight is made without one: the code is written into the mantissa of a power of two.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from specdec_core.backends.eager import matrices
from specdec_core.backends.eager.matrices import DeviceMatrix

HALF = tl.constexpr(matrices.BLOCK // 2)  # columns. In 4 bits, a byte holds one of each half of a block
ROWS = 32  # that one program of `dequantise` writes


def form_constants(matrix: DeviceMatrix) -> dict[str, Any]:
    """The compile-time arguments that describe a matrix to `load_block`."""
    form, half = matrix.form, matrices.BLOCK // 2
    has_one_group = form.group_size >= matrix.num_inputs
    return {
        "WIDTH": matrix.num_inputs,
        "BITS": form.bits,
        "IS_FP8": form.is_fp8,
        "GROUP": form.group_size,
        "RUN": half if has_one_group else math.gcd(form.group_size, half),
        "ZERO": form.zero,
    }


def dequantise(matrix: DeviceMatrix, num_experts: int, rows: range) -> torch.Tensor:
    """These rows of each expert, as [experts, rows, inputs]. The columns stay in their stored order."""
    height = matrix.num_rows // num_experts
    if not matrix.form.bits:
        return matrix.codes.view(num_experts, height, -1)[:, rows.start : rows.stop]
    output = matrix.codes.new_empty((num_experts, len(rows), matrix.num_inputs), dtype=matrix.dtype)
    _dequantise[triton.cdiv(matrix.num_inputs, matrices.BLOCK), triton.cdiv(len(rows), ROWS), num_experts](
        (matrix.codes, matrix.scales, matrix.offsets, matrix.levels),
        *(output, height, rows.start, len(rows)),
        ROWS=ROWS,
        **form_constants(matrix),
    )
    return output


@triton.jit(do_not_specialize=["height", "first_row", "num_rows"])
def _dequantise(
    matrix,
    output,
    height,
    first_row,
    num_rows,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    IS_FP8: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ZERO: tl.constexpr,
):
    """One program for each block of columns, tile of rows and expert."""
    block, expert = tl.program_id(0), tl.program_id(2).to(tl.int64)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    stored_rows = expert * height + first_row + tl.minimum(rows, num_rows - 1)
    halves = load_block(matrix, stored_rows, block, output.dtype.element_ty, WIDTH, BITS, IS_FP8, GROUP, RUN, ZERO)
    for half in tl.static_range(2):
        columns = (2 * block + half) * HALF + tl.arange(0, HALF)
        cells = (expert * num_rows + rows)[:, None] * WIDTH + columns[None, :]
        tl.store(output + cells, halves[half], (rows < num_rows)[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def load_block(
    matrix,  # its codes, scales, offsets and levels
    rows,
    block,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    IS_FP8: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # neighbouring columns that always share a group
    ZERO: tl.constexpr,
):
    """The weights of these rows in one block of columns, as its two halves, each [rows, HALF]."""
    NUM_BLOCKS: tl.constexpr = (WIDTH + 2 * HALF - 1) // (2 * HALF)
    codes, columns = matrix[0], tl.arange(0, HALF)[None, :]
    if BITS == 0:
        columns += block * 2 * HALF
        first = tl.load(codes + rows[:, None] * WIDTH + columns, columns < WIDTH, 0.0)
        second = tl.load(codes + rows[:, None] * WIDTH + columns + HALF, columns + HALF < WIDTH, 0.0)
    else:
        if BITS == 4:
            pairs = tl.load(codes + (rows[:, None] * NUM_BLOCKS + block) * HALF + columns)
            low, high = pairs & 15, pairs >> 4
        else:
            codes += (rows[:, None] * NUM_BLOCKS + block) * 2 * HALF + columns
            low, high = tl.load(codes), tl.load(codes + HALF)
        first = _weights(low, matrix, rows, 2 * block * HALF, DTYPE, WIDTH, BITS, IS_FP8, GROUP, RUN, ZERO)
        second = _weights(high, matrix, rows, (2 * block + 1) * HALF, DTYPE, WIDTH, BITS, IS_FP8, GROUP, RUN, ZERO)
    return first, second


@triton.jit
def _weights(
    codes,
    matrix,
    rows,
    first_column,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    IS_FP8: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ZERO: tl.constexpr,
):
    """scale * (level - zero) + offset, for half a block."""
    NUM_GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    groups = tl.minimum((first_column + tl.arange(0, HALF // RUN) * RUN) // GROUP, NUM_GROUPS - 1)
    cells = rows[:, None] * NUM_GROUPS + groups[None, :]
    scales = tl.load(matrix[1] + cells)
    if IS_FP8:
        # By its bits, as sm_80 has no such type. A wider exponent has a larger bias, which the scale makes up for.
        wide = codes.to(tl.uint16)
        if DTYPE.is_bf16():
            levels = _from_bits(((wide & 128) << 8) | ((wide & 127) << 4), tl.bfloat16)
            scales *= 2.0**120
        else:
            levels = _from_bits(((wide & 128) << 8) | ((wide & 127) << 7), tl.float16).to(DTYPE)
            scales *= 2.0**8
    elif matrix[3] is not None:
        levels = _to_float(tl.load(matrix[3] + codes.to(tl.int32)), DTYPE, 8, ZERO)
    else:
        levels = _to_float(codes, DTYPE, BITS, ZERO)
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
