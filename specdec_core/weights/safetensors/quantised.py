"""Converts any integer format's codes, scales and zero points to an `IntegerMatrix`, without loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from specdec_core.errors import ModelError
from specdec_core.models.layers.base import Shape
from specdec_core.weights.matrices import IntegerMatrix, Scales
from specdec_core.weights.safetensors.files import FileTensor

ReadTensor = Callable[[slice], torch.Tensor]  # what belongs to these rows of the matrix; the slice has both ends

MAX_SCALE = 1e9  # Far above any real model's. The random bytes of a damaged file pass it, and would overflow a sum.


@dataclass(frozen=True)
class ScaleGrid:
    """A stored number for each block of a matrix."""

    tensor: FileTensor
    shape: Shape  # of the matrix
    height: int  # of a block
    width: int
    is_transposed: bool = False

    @property
    def num_groups(self) -> int:
        return -(-self.shape[1] // self.width)

    def like(self, tensor: FileTensor) -> "ScaleGrid":
        return replace(self, tensor=tensor)

    def read(self, rows: slice) -> torch.Tensor:
        """float32 [rows, num_groups]."""
        first, read = rows.start // self.height, self.tensor.read_transposed if self.is_transposed else self.tensor.read
        numbers = read(slice(first, -(-rows.stop // self.height))).float()
        if not (numbers.abs() <= MAX_SCALE).all():
            raise ModelError(f"{self.tensor.name} is damaged: it holds numbers that are not finite, or absurdly large.")
        return numbers if self.height == 1 else numbers[torch.arange(rows.start, rows.stop) // self.height - first]


@dataclass(frozen=True, kw_only=True, slots=True)
class SharedParameters:
    """What all slices of a matrix share."""

    zero: int | None  # the zero point of every group, if they have the same
    scale_dtype: torch.dtype
    offset_dtype: torch.dtype | None
    column_order: torch.Tensor | None


@dataclass(frozen=True, kw_only=True)
class IntegerModule:
    """weight = scale * (code - zero) + offset. No format has both offsets and zero points that vary."""

    bits: int
    codes: ReadTensor
    scales: ScaleGrid
    zeros: ReadTensor | int
    offsets: ReadTensor | None = None
    group_index: FileTensor | None = None  # of each column, where they were quantised in another order

    def __post_init__(self) -> None:
        if self._block_size < 16:
            size = self.scales.width
            raise ModelError(f"{self.scales.tensor.name} has groups of {size}. Only multiples of 16 are supported.")

    def read(self, rows: slice) -> IntegerMatrix:
        shared, codes, scales = self._shared, self.codes(rows), self.scales.read(rows)
        offsets = self._offsets(rows, scales, shared.zero)
        return IntegerMatrix(
            codes=codes if shared.column_order is None else codes.index_select(1, shared.column_order),
            bits=self.bits,
            block_size=self._block_size,
            group_size=self._block_size,
            scales=self._by_block(scales.to(shared.scale_dtype)),
            offsets=None if offsets is None else self._by_block(offsets.to(shared.offset_dtype)),
            zero=shared.zero or 0,
            column_order=shared.column_order,
        )

    @property
    def _block_size(self) -> int:
        width = self.scales.width
        if self.scales.num_groups == 1:
            return width + -width % 32
        return width if width % 32 == 0 else math.gcd(width, 16)

    @cached_property
    def _shared(self) -> SharedParameters:
        all_rows = slice(0, self.scales.shape[0])
        zeros = torch.tensor(self.zeros) if isinstance(self.zeros, int) else self.zeros(all_rows)
        zero = int(zeros.min()) if 0 <= int(zeros.min()) == int(zeros.max()) < 2**self.bits else None
        scales = self.scales.read(all_rows)
        offsets = self._offsets(all_rows, scales, zero)
        return SharedParameters(
            zero=zero,
            scale_dtype=_narrowest_dtype(scales),
            offset_dtype=None if offsets is None else _narrowest_dtype(offsets),
            column_order=self._column_order(),
        )

    def _offsets(self, rows: slice, scales: torch.Tensor, zero: int | None) -> torch.Tensor | None:
        if zero is None and not isinstance(self.zeros, int):
            return -scales * self.zeros(rows)  # exact, for a scale of 16 bits
        return self.offsets(rows) if self.offsets else None

    def _by_block(self, numbers: torch.Tensor) -> Scales:
        if (repeats := self.scales.width // self._block_size) > 1:
            numbers = numbers.repeat_interleave(repeats, dim=1)[:, : -(-self.scales.shape[1] // self._block_size)]
        return Scales(numbers.contiguous())

    def _column_order(self) -> torch.Tensor | None:
        """Sorted by their groups, the columns have scales like those of any other matrix."""
        if self.group_index is None:
            return None
        groups, order = self.group_index.read().long().sort(stable=True)
        in_order = torch.arange(len(order))
        if (groups == -1).all():  # compressed-tensors' mark for an index that it never filled
            return None
        if not groups.equal(in_order // self.scales.width):
            size = self.scales.width
            raise ModelError(f"{self.group_index.name} is damaged: it does not put {size} columns in each group.")
        return None if order.equal(in_order) else order


def _narrowest_dtype(numbers: torch.Tensor) -> torch.dtype:
    return torch.float16 if numbers.half().float().equal(numbers) else torch.float32
