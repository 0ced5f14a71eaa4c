"""Lays a matrix out for the kernels: panels of 32 outputs, each one stream of bytes in the order it is read.

A panel is a run of blocks, and a block holds the inputs that share a scale. Every item below is 32 wide, one for each
output of the panel.

    float32, float16   one block: a weight for each input
    bfloat16           one block: a word for each two inputs
    FP8                a float32 scale, then a byte for each input
    integers           a scale and any offset, then for each chunk of 32 inputs any multipliers, and the codes

A chunk's codes are eight steps of four inputs, a byte each. Codes of under 8 bits share their bytes with the next
steps', and those of 3, 5 and 6 bits have their high bits in a second such plane.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.backends.hardware import lazy_zeros
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix, Scales, Stored

PANEL = 32
CHUNK = 32
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 7: (8,), 8: (8,)}  # their widths, by a code's bits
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
    """Owns the memory that `struct` points to. `read` gives consecutive rows."""

    def __init__(
        self,
        read: Callable[[slice], Stored],
        shape: tuple[int, ...],
        bias: torch.Tensor | None,
        allocate: Allocate,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        num_outputs, num_inputs = shape
        step = _round_up(SLICE_WEIGHTS // num_inputs + 1, PANEL)
        for start in range(0, num_outputs, step):
            stored = read(slice(start, min(start + step, num_outputs)))
            if start == 0:
                self.struct = self._describe(stored, num_outputs, bias, dtype)
            parts = list(_parts(stored, self.struct))
            if start == 0:
                self._allocate(parts, allocate)
            self._fill(parts, start // PANEL)

    def _describe(
        self, stored: Stored, num_outputs: int, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> structs.Matrix:
        num_inputs = stored.shape[1]
        self._bias = None if bias is None else torch.cat([bias.float(), torch.zeros(-num_outputs % PANEL)])
        w = structs.Matrix(bias=library.address(self._bias), num_inputs=num_inputs, num_outputs=num_outputs)
        if isinstance(stored, IntegerMatrix):
            self._order = None if stored.column_order is None else stored.column_order.long().contiguous()
            self._levels = None if stored.levels is None else torch.tensor(stored.levels, dtype=torch.uint8)
            w.column_order, w.levels = library.address(self._order), library.address(self._levels)
            w.format, w.bits, w.zero = structs.INTEGER, sum(PLANES[stored.bits]), stored.zero
            w.block_size = stored.block_size if stored.block_size < num_inputs else _round_up(num_inputs, CHUNK)
            w.num_groups = 2 if stored.group_size == CHUNK // 2 else 1
            w.scale_bytes = stored.scales.blocks.itemsize
            w.offset_bytes = stored.offsets.blocks.itemsize if stored.offsets else 0
            w.num_multipliers = sum(each.multipliers is not None for each in _levels_of(stored))
        elif isinstance(stored, Fp8Matrix):
            w.format, w.block_size = structs.FP8, min(stored.block_size, num_inputs)
        elif stored.dtype == torch.bfloat16:
            w.format, w.block_size = structs.ROUNDED_PAIRS if dtype == torch.bfloat16 else structs.PAIRS, num_inputs
        else:
            w.format, w.block_size = structs.FORMATS[stored.dtype], num_inputs
        return w

    def _allocate(self, parts: list["_Part"], allocate: Allocate) -> None:
        w, num_blocks = self.struct, parts[0].shape[1]
        w.block_bytes = sum(part[0, 0].nbytes for part in parts)
        w.panel_bytes = num_blocks * w.block_bytes
        num_panels = -(-w.num_outputs // PANEL)
        self.num_bytes = num_panels * w.panel_bytes
        self._panels = allocate(self.num_bytes).view(num_panels, num_blocks, w.block_bytes)
        w.panels = library.address(self._panels)

    def _fill(self, parts: list["_Part"], first_panel: int) -> None:
        blocks, start = self._panels.numpy()[first_panel : first_panel + len(parts[0])], 0
        for part in parts:
            end = start + part[0, 0].nbytes
            blocks[:, :, start:end].view(part.dtype).reshape(part.shape, copy=False)[...] = part
            start = end


_Part = np.ndarray  # [panel, block, ...]: one piece of every block


def _parts(stored: Stored, w: structs.Matrix) -> Iterator[_Part]:
    if isinstance(stored, IntegerMatrix):
        yield from _integer_parts(stored, w)
    elif isinstance(stored, Fp8Matrix):
        num_blocks = stored.scales.shape[1]
        yield _by_panel((stored.scales.float() * FP8_FACTOR).numpy(), num_blocks, 1)
        yield _by_panel(stored.values.view(torch.uint8).numpy(), num_blocks, w.block_size)
    elif stored.dtype == torch.bfloat16:
        pairs = _padded(stored.view(torch.int16).numpy(), _round_up(w.num_inputs, 2)).view(np.uint32)
        yield _by_panel(pairs, 1, pairs.shape[1])
    else:
        yield _by_panel(stored.numpy(), 1, w.num_inputs)


def _integer_parts(matrix: IntegerMatrix, w: structs.Matrix) -> Iterator[_Part]:
    block_size = max(w.block_size, CHUNK)  # two blocks of 16 share a chunk, and so a header
    num_blocks = -(-w.num_inputs // block_size)
    num_chunks = num_blocks * block_size // CHUNK
    for each in _levels_of(matrix):
        yield _by_panel(each.blocks.numpy(), num_blocks, block_size // w.block_size)

    pieces = [
        np.ascontiguousarray(_by_panel(each.multipliers.numpy(), num_chunks, w.num_groups)).view(np.uint32)
        for each in _levels_of(matrix)
        if each.multipliers is not None
    ]
    steps = _padded(matrix.codes.numpy(), num_chunks * CHUNK).view(np.uint32)
    pieces += [_by_panel(plane, num_chunks, width) for width, plane in _planes(steps, matrix.bits)]
    if len(pieces) > 1:
        pieces = [np.concatenate([piece.reshape(*piece.shape[:2], -1) for piece in pieces], axis=2)]
    yield pieces[0].reshape(len(pieces[0]), num_blocks, -1, *pieces[0].shape[2:])


def _planes(steps: np.ndarray, bits: int) -> Iterator[tuple[int, np.ndarray]]:
    """From a word for each step, each plane's width and its words."""
    low_bit, widths = 0, PLANES[bits]
    for width in widths:
        plane = steps if len(widths) == 1 else steps >> low_bit & 0x01010101 * (2**width - 1)
        for shift in (1, 2, 4):
            if shift >= width:
                plane = plane[:, 0::2] | plane[:, 1::2] << shift
        yield width, plane
        low_bit += width


def _levels_of(matrix: IntegerMatrix) -> list[Scales]:
    return [matrix.scales, matrix.offsets] if matrix.offsets else [matrix.scales]


def _by_panel(items: np.ndarray, num_runs: int, run_length: int) -> np.ndarray:
    """[outputs, items] as [panel, run, item, PANEL]."""
    return _padded(items, num_runs * run_length).reshape(-1, PANEL, num_runs, run_length).transpose(0, 2, 3, 1)


def _padded(items: np.ndarray, num_columns: int) -> np.ndarray:
    """With zeros, up to whole panels and `num_columns`."""
    padding = ((0, -len(items) % PANEL), (0, num_columns - items.shape[1]))
    return np.ascontiguousarray(np.pad(items, padding) if padding[0][1] or padding[1][1] else items)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
