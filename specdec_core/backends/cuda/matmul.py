"""The product with a `DeviceMatrix`: codes are expanded in registers, so memory is read at their own size."""

import math

import torch
import triton
import triton.language as tl

from specdec_core.backends.eager import matrices
from specdec_core.backends.eager.matrices import DeviceMatrix

COLUMNS = 32  # outputs of one program
MAX_ROWS = 64
MAX_SPLITS = 8
PROGRAMS = 512  # a few for each processor of a large card; with fewer, memory is not kept busy


def multiply(matrix: DeviceMatrix, x: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
    """As `matrices.multiply`, with no wait for the device."""
    form, num_experts = matrix.form, 1 if starts is None else len(starts) - 1
    x = (x if matrix.column_order is None else x.index_select(1, matrix.column_order)).contiguous()
    height, num_blocks = matrix.num_rows // num_experts, triton.cdiv(matrix.num_inputs, matrices.BLOCK)
    rows = min(MAX_ROWS, max(16, triton.next_power_of_2(len(x) // num_experts)))
    num_columns, num_tiles = triton.cdiv(height, COLUMNS), triton.cdiv(len(x), rows) if starts is None else num_experts
    num_splits = max(1, min(MAX_SPLITS, num_blocks, PROGRAMS // max(1, num_columns * num_tiles)))
    allocate = x.new_empty if starts is None else x.new_zeros
    y = allocate((num_splits, len(x), height), dtype=x.dtype if num_splits == 1 else torch.float32)
    if len(x):
        _multiply[num_columns, num_tiles, num_splits](
            *(x, matrix.codes, matrix.scales, matrix.offsets, matrix.levels, starts, y, len(x)),
            HEIGHT=height,
            WIDTH=matrix.num_inputs,
            BITS=form.bits,
            IS_FP8=form.is_fp8,
            GROUP=form.group_size,
            RUN=math.gcd(form.group_size * (form.group_size < matrix.num_inputs), matrices.BLOCK // 2),
            ZERO=form.zero,
            ROWS=rows,
            COLUMNS=COLUMNS,
            HALF=matrices.BLOCK // 2,
        )
    return y[0] if num_splits == 1 else y.sum(0).to(x.dtype)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x,
    codes,
    scales,
    offsets,
    levels,
    starts,
    y,  # out: [splits, num_rows, HEIGHT]
    num_rows,
    HEIGHT: tl.constexpr,  # of one expert, if they are stacked
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    IS_FP8: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # neighbouring columns that always share a group
    ZERO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HALF: tl.constexpr,  # of a block
):
    """One program for some outputs, for a tile of rows or else an expert, and for a split of the inputs."""
    NUM_BLOCKS: tl.constexpr = (WIDTH + 2 * HALF - 1) // (2 * HALF)
    tile, split = tl.program_id(1), tl.program_id(2)
    outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.minimum(outputs, HEIGHT - 1).to(tl.int64)
    if starts is None:
        start = tile * ROWS
        end = tl.minimum(start + ROWS, num_rows)
    else:
        start, end = tl.load(starts + tile).to(tl.int32), tl.load(starts + tile + 1).to(tl.int32)
        own += tile.to(tl.int64) * HEIGHT
    for first in range(start, end, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for block in range(split, NUM_BLOCKS, tl.num_programs(2)):
            if BITS == 4:
                pairs = tl.load(codes + (own[:, None] * NUM_BLOCKS + block) * HALF + tl.arange(0, HALF)[None, :])
            for half in tl.static_range(2):
                base = (2 * block + half) * HALF
                inputs = base + tl.arange(0, HALF)
                if BITS == 0:
                    weights = tl.load(codes + own[:, None] * WIDTH + inputs[None, :], (inputs < WIDTH)[None, :], 0.0)
                else:
                    if BITS == 4:
                        code = (pairs >> 4 * half) & 15
                    else:
                        code = tl.load(codes + own[:, None] * (NUM_BLOCKS * 2 * HALF) + inputs[None, :])
                    weights = _level(code, levels, IS_FP8, ZERO) * _spread(
                        scales, own, base, WIDTH, GROUP, RUN, COLUMNS, HALF
                    )
                    if offsets is not None:
                        weights += _spread(offsets, own, base, WIDTH, GROUP, RUN, COLUMNS, HALF)
                is_given = (rows < end)[:, None] & (inputs < WIDTH)[None, :]
                given = tl.load(x + rows[:, None] * WIDTH + inputs[None, :], is_given, 0.0)
                sums = tl.dot(given, tl.trans(weights.to(given.dtype)), sums, input_precision="ieee")
        at = (split * num_rows + rows)[:, None] * HEIGHT + outputs[None, :]
        tl.store(y + at, sums.to(y.dtype.element_ty), (rows < end)[:, None] & (outputs < HEIGHT)[None, :])


@triton.jit
def _level(code, levels, IS_FP8: tl.constexpr, ZERO: tl.constexpr):
    if IS_FP8:  # by its bits, as sm_80 has no such type: moved into a float16, it is 256 times too small
        wide = code.to(tl.uint16)
        level = (((wide & 128) << 8) | ((wide & 127) << 7)).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 256
    elif levels is not None:
        level = tl.load(levels + code.to(tl.int32)).to(tl.float32) - ZERO
    else:
        level = code.to(tl.float32) - ZERO
    return level


@triton.jit
def _spread(
    numbers,
    own,
    base,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    HALF: tl.constexpr,
):
    """The scale or the offset of each weight in half a block, from one load for each group where that is possible."""
    NUM_GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    groups = tl.minimum((base + tl.arange(0, HALF // RUN) * RUN) // GROUP, NUM_GROUPS - 1)
    loaded = tl.load(numbers + own[:, None] * NUM_GROUPS + groups[None, :]).to(tl.float32)
    return tl.reshape(tl.broadcast_to(loaded[:, :, None], [COLUMNS, HALF // RUN, RUN]), [COLUMNS, HALF])
