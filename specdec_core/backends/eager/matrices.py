"""Matrices that stay quantised on their device, or that hold all of a layer's experts, and their plain product."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F

from specdec_core.weights.interface import Weights
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix, Stored

SLICE_SIZE = 1 << 21  # weights read or expanded at once, which takes several float32 copies of them
BLOCK = 128  # columns are padded to this. In 4 bits, byte i of a block holds columns i and i + 64


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """How a matrix is stored on its device. Matrices of one format can be stacked."""

    bits: int  # of a stored code: 4 or 8; or 0 for plain numbers
    is_fp8: bool = False
    group_size: int = 0  # columns for each scale
    zero: int = 0
    has_offsets: bool = False
    scale_dtype: torch.dtype = torch.float16  # which is finer than the 16-bit arithmetic that the weights go into
    levels: tuple[int, ...] | None = None
    column_order: tuple[int, ...] | None = None

    def bytes_per_weight(self, plain_dtype: torch.dtype) -> float:
        if not self.bits:
            return plain_dtype.itemsize
        numbers_per_group = 2 if self.has_offsets else 1
        return self.bits / 8 + numbers_per_group * self.scale_dtype.itemsize / self.group_size

    @staticmethod
    def of(stored: Stored) -> "WeightFormat":
        if isinstance(stored, Fp8Matrix):
            return WeightFormat(8, is_fp8=True, group_size=stored.block_size, scale_dtype=torch.float32)
        if not isinstance(stored, IntegerMatrix):
            return WeightFormat(0)
        return WeightFormat(
            bits=4 if stored.bits <= 4 else 8,
            group_size=stored.group_size,
            zero=stored.zero,
            has_offsets=stored.offsets is not None,
            scale_dtype=stored.scales.blocks.dtype,
            levels=stored.levels,
            column_order=None if stored.column_order is None else tuple(stored.column_order.tolist()),
        )


class DeviceMatrix:
    """The named matrices, stacked and still quantised: weight = scale * (level - zero) + offset."""

    def __init__(self, weights: Weights, names: Sequence[str], dtype: torch.dtype, device: torch.device) -> None:
        self.format = fmt = format_of(weights, names[0])
        self.dtype, self.num_inputs = dtype, weights.shape(names[0])[1]
        self.levels = None if fmt.levels is None else torch.tensor(fmt.levels, dtype=torch.uint8, device=device)
        self.column_order = None if fmt.column_order is None else torch.tensor(fmt.column_order, device=device)
        self.num_rows, start = sum(weights.shape(name)[0] for name in names), 0
        tensors: list[torch.Tensor] = []
        for stored in read_slices(weights, names):
            parts = list(self._encode(stored))
            tensors = tensors or [part.new_empty(self.num_rows, part.shape[1], device=device) for part in parts]
            for tensor, part in zip(tensors, parts, strict=True):
                tensor[start : start + len(part)] = part
            start += stored.shape[0]
        self.codes = tensors[0]
        self.scales = tensors[1] if fmt.bits else None
        self.offsets = tensors[2] if fmt.has_offsets else None

    def rows(self, which: torch.Tensor | slice) -> torch.Tensor:
        """Expanded, with their columns in the inputs' order."""
        fmt, codes = self.format, self.codes[which]
        if self.scales is None:
            return codes
        if fmt.bits == 4:
            blocks = codes.unflatten(1, (-1, BLOCK // 2))
            codes = torch.cat([blocks & 15, blocks >> 4], dim=2).flatten(1)
        codes = codes[:, : self.num_inputs]
        if fmt.is_fp8:
            codes = codes.view(torch.float8_e4m3fn)
        elif self.levels is not None:
            codes = self.levels[codes.long()]
        rows = (codes.float() - fmt.zero) * self._spread(self.scales[which])
        if self.offsets is not None:
            rows += self._spread(self.offsets[which])
        return (rows if self.column_order is None else rows[:, self.column_order.argsort()]).to(self.dtype)

    def _spread(self, numbers: torch.Tensor) -> torch.Tensor:
        return numbers.float()[..., None].expand(-1, -1, self.format.group_size).flatten(1)[:, : self.num_inputs]

    def _encode(self, stored: Stored) -> Iterator[torch.Tensor]:
        if isinstance(stored, torch.Tensor):
            yield stored.to(self.dtype)
            return
        codes = stored.values.view(torch.uint8) if isinstance(stored, Fp8Matrix) else stored.codes
        blocks = F.pad(codes, (0, -self.num_inputs % BLOCK)).unflatten(1, (-1, 2, BLOCK // 2))
        yield (blocks[:, :, 0] | blocks[:, :, 1] << 4 if self.format.bits == 4 else blocks).flatten(1)
        if isinstance(stored, Fp8Matrix):
            yield stored.scales.float()
            return
        num_groups = -(-self.num_inputs // stored.group_size)
        for each in filter(None, (stored.scales, stored.offsets)):
            numbers = each.expand(num_groups, stored.block_size // stored.group_size, 1)
            yield numbers.to(self.format.scale_dtype)


def format_of(weights: Weights, name: str) -> WeightFormat:
    return WeightFormat.of(weights.read(name, slice(1)))


def read_slices(weights: Weights, names: Iterable[str]) -> Iterator[Stored]:
    for name in names:
        height, width = weights.shape(name)
        step = max(1, SLICE_SIZE // width)
        yield from (weights.read(name, slice(start, min(start + step, height))) for start in range(0, height, step))


def multiply(matrix: DeviceMatrix, x: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
    """x @ matrix.T. With `starts`, rows starts[e] to starts[e + 1] take expert e, and any after the last give zeros."""
    bounds = [0, len(x)] if starts is None else starts.tolist()
    height, step = matrix.num_rows // (len(bounds) - 1), max(1, 8 * SLICE_SIZE // matrix.num_inputs)
    y = x.new_zeros(len(x), height)
    for expert, (start, end) in enumerate(pairwise(bounds)):
        for first in range(0, height if end > start else 0, step):
            rows = slice(expert * height + first, expert * height + min(first + step, height))
            y[start:end, first : first + step] = F.linear(x[start:end], matrix.rows(rows))
    return y
