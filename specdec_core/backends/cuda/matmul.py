"""The product with a `DeviceMatrix` at narrow widths. It dequantises in registers, so only the codes are read."""

import torch
import triton
import triton.language as tl

from specdec_core.backends.cuda.dequantise import HALF, kernel_arguments, load_block
from specdec_core.backends.eager import matrices
from specdec_core.backends.eager.matrices import DeviceMatrix

OUTPUTS = 64  # of one program
MIN_ROWS, MAX_ROWS = 16, 64  # of x, in one tile
MAX_SPLITS = 8
PROGRAMS = 512  # a few for each multiprocessor of a large card; with fewer, memory is not kept busy
SUM_BLOCK = 1024


def multiply(matrix: DeviceMatrix, x: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
    """As `matrices.multiply`, with no wait for the device."""
    x, num_experts = in_stored_order(matrix, x), 1 if starts is None else len(starts) - 1
    height = matrix.num_rows // num_experts
    y = x.new_empty((len(x), height))
    if not len(x):
        return y
    rows = min(MAX_ROWS, max(MIN_ROWS, triton.next_power_of_2(len(x) // num_experts)))
    output_tiles = triton.cdiv(height, OUTPUTS)
    if starts is None:  # a small matrix has too few tiles to fill the card, so its inputs are split too
        row_tiles, num_blocks = triton.cdiv(len(x), rows), triton.cdiv(matrix.num_inputs, matrices.BLOCK)
        num_splits = max(1, min(MAX_SPLITS, num_blocks, PROGRAMS // (output_tiles * row_tiles)))
    else:
        row_tiles, num_splits = num_experts + 1, 1
    partials = y if num_splits == 1 else y.new_empty((num_splits, *y.shape), dtype=torch.float32)
    num_stages = 1 if x.dtype == torch.float32 else 3  # so many blocks fit in shared memory
    _multiply[output_tiles, row_tiles, num_splits](
        x, *kernel_arguments(matrix), starts, partials, len(x), height, rows, OUTPUTS, num_stages=num_stages
    )
    if num_splits > 1:
        _sum_splits[(triton.cdiv(y.numel(), SUM_BLOCK),)](partials, y, y.numel(), num_splits, MAX_SPLITS, SUM_BLOCK)
    return y


def in_stored_order(matrix: DeviceMatrix, x: torch.Tensor) -> torch.Tensor:
    """`x`, contiguous, with its columns in the order of the matrix's."""
    return (x if matrix.column_order is None else x.index_select(1, matrix.column_order)).contiguous()


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x,
    matrix,
    LAYOUT: tl.constexpr,
    starts,
    y,  # out: [splits, num_rows, height]
    num_rows,
    height,  # of one expert, if they are stacked
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """One program for some outputs, for a tile of rows or else an expert, and for a split of the inputs."""
    tile, split = tl.program_id(1), tl.program_id(2)
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    stored_rows = tl.minimum(outputs, height - 1).to(tl.int64)
    num_blocks = tl.cdiv(LAYOUT.width, 2 * HALF)
    if starts is None:
        start = tile * ROWS
        end = tl.minimum(start + ROWS, num_rows)
    else:  # the tile after the last expert writes zeros in the rows that are left
        is_expert = tile < tl.num_programs(1) - 1
        start, end = tl.load(starts + tile).to(tl.int32), tl.load(starts + tile + 1, is_expert, num_rows).to(tl.int32)
        num_blocks = tl.where(is_expert, num_blocks, 0)
        stored_rows += tile.to(tl.int64) * height
    for first in range(start, end, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
        for block in range(split, num_blocks, tl.num_programs(2)):
            halves = load_block(matrix, LAYOUT, stored_rows, block, x.dtype.element_ty)
            for half in tl.static_range(2):
                columns = (2 * block + half) * HALF + tl.arange(0, HALF)
                is_input = (rows < end)[None, :] & (columns < LAYOUT.width)[:, None]
                inputs = tl.load(x + rows[None, :] * LAYOUT.width + columns[:, None], is_input, 0.0)
                # The weights go on the left, the only side that every card's tensor cores take from registers.
                sums = tl.dot(halves[half], inputs, sums, input_precision="ieee")
        cells = (split * num_rows + rows)[None, :] * height + outputs[:, None]
        tl.store(y + cells, sums.to(y.dtype.element_ty), (rows < end)[None, :] & (outputs < height)[:, None])


@triton.jit(do_not_specialize=["num_splits"])
def _sum_splits(partials, y, size, num_splits, MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    cells, splits = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, MAX_SPLITS)[:, None]
    parts = tl.load(partials + splits * size + cells[None, :], (splits < num_splits) & (cells < size)[None, :], 0.0)
    tl.store(y + cells, tl.sum(parts, 0).to(y.dtype.element_ty), cells < size)
