"""Lays a matrix out for the kernels: panels of 32 outputs, each one stream of bytes in the order it is read.

The kernels pack integer weights themselves, as csrc/integer_layout.h describes. For the other formats a panel is a run
of blocks, and a block holds the inputs that share a scale. Every item below is 32 wide, one for each output.

    float32, float16   one block: a weight for each input
    bfloat16           one block: a word for each two inputs
    FP8                a float32 scale, then a byte for each input
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.backends.cpu.file_rows import load_from_file
from specdec_core.backends.hardware import lazy_zeros
from specdec_core.weights.disk import Extent
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix, Scales, Stored

PANEL = 32
SUPER_BLOCK = 256
MAX_PAIR = 64  # integer rows are padded to a multiple of this
SLICE_WEIGHTS = 1 << 20  # read and packed at once: few enough to stay in the cache
SLAB_BYTES = 128 << 20
FP8_FACTOR = 256  # the kernels read a value as this much smaller

Allocate = Callable[[int], torch.Tensor]  # bytes


def own_memory(num_bytes: int) -> torch.Tensor:
    return torch.empty(num_bytes, dtype=torch.uint8)


class Arena:
    """Matrices side by side in huge pages. Mapped one by one, each small expert would take a whole page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> torch.Tensor:
        if num_bytes > len(self._free):
            self._free = lazy_zeros((max(num_bytes, SLAB_BYTES),), torch.uint8)
        taken, self._free = self._free[:num_bytes], self._free[_round_up(num_bytes, 64) :]
        return taken


class PackedMatrix:
    """A matrix in the kernels' layout. It owns the memory that `struct` points to.

    `read` gives consecutive rows. With an `extent`, the kernels read the file themselves, which is much faster.
    """

    def __init__(
        self,
        read: Callable[[slice], Stored],
        shape: tuple[int, ...],
        bias: torch.Tensor | None,
        allocate: Allocate,
        dtype: torch.dtype = torch.float32,
        *,
        extent: Extent | None = None,
        num_threads: int = 1,
    ) -> None:
        num_outputs, num_inputs = shape
        self._bias = None if bias is None else torch.cat([bias.float(), torch.zeros(-num_outputs % PANEL)])
        self.struct = structs.Matrix(bias=library.address(self._bias), num_inputs=num_inputs, num_outputs=num_outputs)
        self._describe(read(slice(0, 1)), dtype)
        num_panels = -(-num_outputs // PANEL)
        self.num_bytes = num_panels * self.struct.panel_bytes
        self._panels = allocate(self.num_bytes).view(num_panels, -1)
        self.struct.panels = library.address(self._panels)
        if extent and load_from_file(self.struct, extent, num_threads):
            return
        step = _round_up(SLICE_WEIGHTS // num_inputs + 1, PANEL)
        for start in range(0, num_outputs, step):
            stored = read(slice(start, min(start + step, num_outputs)))
            if isinstance(stored, IntegerMatrix):
                self._pack_integers(_in_kernel_form(stored), start // PANEL)
            else:
                panels = torch.from_numpy(_float_blocks(stored, self.struct)).flatten(1)
                self._panels[start // PANEL :][: len(panels)] = panels

    def _describe(self, stored: Stored, dtype: torch.dtype) -> None:
        w = self.struct
        if isinstance(stored, IntegerMatrix):
            self._describe_integers(_in_kernel_form(stored))
            return
        if isinstance(stored, Fp8Matrix):
            w.format, w.block_size = structs.FP8, min(stored.block_size, w.num_inputs)
        elif stored.dtype == torch.bfloat16:
            w.format, w.block_size = structs.ROUNDED_PAIRS if dtype == torch.bfloat16 else structs.PAIRS, w.num_inputs
        else:
            w.format, w.block_size = structs.FORMATS[stored.dtype], w.num_inputs
        _, num_blocks, w.block_bytes = _float_blocks(stored, w).shape
        w.panel_bytes = num_blocks * w.block_bytes

    def _describe_integers(self, matrix: IntegerMatrix) -> None:
        w = self.struct
        self._order = None if matrix.column_order is None else matrix.column_order.long().contiguous()
        self._levels = None if matrix.levels is None else torch.tensor(matrix.levels, dtype=torch.uint8)
        w.column_order, w.levels = library.address(self._order), library.address(self._levels)
        w.format, w.bits, w.zero = structs.INTEGER, 8 if matrix.bits == 7 else matrix.bits, matrix.zero
        w.max_level = max(matrix.levels or [2**matrix.bits - 1])
        w.block_size, w.group_size = matrix.block_size, min(matrix.group_size, MAX_PAIR // 2)
        w.scale_bytes = matrix.scales.blocks.itemsize
        w.offset_bytes = matrix.offsets.blocks.itemsize if matrix.offsets else 0
        w.has_multipliers = matrix.scales.multipliers is not None
        library.call("plan_integers", 1, w)

    def _pack_integers(self, matrix: IntegerMatrix, first_panel: int) -> None:
        num_rows, size = _round_up(matrix.shape[0], PANEL), _round_up(matrix.shape[1], MAX_PAIR)

        def padded(items: torch.Tensor | None, span: int) -> torch.Tensor | None:
            return None if items is None else torch.from_numpy(_padded(items.numpy(), -(-size // span)))

        scales, offsets = matrix.scales, matrix.offsets
        arrays = (
            padded(matrix.codes, 1),
            padded(scales.blocks, matrix.block_size),
            padded(offsets.blocks, matrix.block_size) if offsets else None,
            padded(scales.multipliers, matrix.group_size),
            padded(offsets.multipliers, matrix.group_size) if offsets else None,
        )
        rows = structs.IntegerRows(*map(library.address, arrays))
        library.call("pack_integers", 1, self.struct, rows, first_panel, num_rows // PANEL)


def _in_kernel_form(matrix: IntegerMatrix) -> IntegerMatrix:
    """The same weights, in blocks that divide a super-block. Multipliers stay only in whole super-blocks."""
    num_columns = matrix.shape[1]
    all_scales = [matrix.scales, matrix.offsets] if matrix.offsets else [matrix.scales]
    if matrix.block_size == SUPER_BLOCK and all(each.multipliers is not None for each in all_scales):
        return matrix
    size = math.gcd(matrix.group_size, SUPER_BLOCK)
    if size != matrix.group_size and matrix.group_size >= num_columns:  # one scale for the whole row
        size = SUPER_BLOCK
    if size == matrix.block_size and matrix.scales.multipliers is None:
        return matrix
    first_columns = torch.arange(0, num_columns, size)

    def resampled(scales: Scales) -> Scales:
        numbers = scales.blocks[:, first_columns // matrix.block_size]
        if scales.multipliers is None:
            return Scales(numbers)
        return Scales(numbers.float() * scales.multipliers[:, first_columns // matrix.group_size])

    offsets = resampled(matrix.offsets) if matrix.offsets else None
    return replace(matrix, block_size=size, group_size=size, scales=resampled(matrix.scales), offsets=offsets)


def _float_blocks(stored: torch.Tensor | Fp8Matrix, w: structs.Matrix) -> np.ndarray:
    """Bytes, as [panel, block, byte]."""
    if isinstance(stored, Fp8Matrix):
        num_blocks = stored.scales.shape[1]
        scales = _by_panel((stored.scales.float() * FP8_FACTOR).numpy(), num_blocks, 1)
        return np.dstack([scales, _by_panel(stored.values.view(torch.uint8).numpy(), num_blocks, w.block_size)])
    if stored.dtype == torch.bfloat16:
        pairs = _padded(stored.view(torch.int16).numpy(), _round_up(w.num_inputs, 2)).view(np.uint32)
        return _by_panel(pairs, 1, pairs.shape[1])
    return _by_panel(stored.numpy(), 1, w.num_inputs)


def _by_panel(items: np.ndarray, num_blocks: int, block_length: int) -> np.ndarray:
    """[outputs, items] as the bytes of [panel, block, item, PANEL]."""
    blocks = _padded(items, num_blocks * block_length).reshape(-1, PANEL, num_blocks, block_length)
    return blocks.transpose(0, 2, 3, 1).copy().reshape(len(blocks), num_blocks, -1).view(np.uint8)


def _padded(items: np.ndarray, num_columns: int) -> np.ndarray:
    """With zeros, up to whole panels and `num_columns`."""
    padding = ((0, -len(items) % PANEL), (0, num_columns - items.shape[1]))
    return np.ascontiguousarray(np.pad(items, padding) if padding[0][1] or padding[1][1] else items)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
