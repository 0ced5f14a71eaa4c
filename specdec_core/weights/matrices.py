"""Quantised matrices. Every file format is converted to one of these two without loss, so they share all kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True, slots=True)
class Scales:
    """A number for each group of columns: that of the group's block, times the group's own multiplier if it has one.

    GGUF's K-quants store two such levels. Multiplied out, they would need float32, and a third more memory.
    """

    blocks: torch.Tensor  # float16 or float32 [rows, blocks]
    multipliers: torch.Tensor | None = None  # int8 [rows, groups]

    def expand(self, num_columns: int, block_size: int, group_size: int) -> torch.Tensor:
        """float32 [rows, num_columns]."""
        numbers = self.blocks.float().repeat_interleave(block_size, dim=1)[:, :num_columns]
        if self.multipliers is None:
            return numbers
        return numbers * self.multipliers.repeat_interleave(group_size, dim=1)[:, :num_columns]


@dataclass(frozen=True, kw_only=True, slots=True)
class IntegerMatrix:
    """weight = scale * (level - zero) + offset, where a code's level is the code itself unless there is a table."""

    codes: torch.Tensor  # uint8 [rows, columns], each under 2**bits
    bits: int  # 2 to 8
    block_size: int  # columns: 16, or a multiple of 32. A row's last block may be short
    group_size: int  # columns for each multiplier, 16 or 32; with no multipliers, the block size
    scales: Scales
    offsets: Scales | None = None  # with multipliers only if the scales have them
    zero: int = 0
    levels: tuple[int, ...] | None = None  # for up to 4 bits: 16 levels, each from 0 to 255
    column_order: torch.Tensor | None = None  # int64 [columns]: column j of `codes` multiplies input column_order[j]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantise(self) -> torch.Tensor:
        """float32 [rows, columns], with the columns in the inputs' order."""
        sizes = (self.shape[1], self.block_size, self.group_size)
        levels = self.codes if self.levels is None else torch.tensor(self.levels)[self.codes.long()]
        weight = self.scales.expand(*sizes) * (levels.float() - self.zero)
        if self.offsets is not None:
            weight += self.offsets.expand(*sizes)
        return weight if self.column_order is None else weight[:, self.column_order.argsort()]


@dataclass(frozen=True, kw_only=True, slots=True)
class Fp8Matrix:
    """weight = value * scale."""

    values: torch.Tensor  # float8_e4m3fn [rows, columns]
    scales: torch.Tensor  # float32 [rows, blocks]. A scale that a file shares among rows is repeated
    block_size: int  # columns. A row's last block may be short

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantise(self) -> torch.Tensor:
        return self.values.float() * self.scales.repeat_interleave(self.block_size, dim=1)[:, : self.shape[1]]


Stored = torch.Tensor | IntegerMatrix | Fp8Matrix  # a plain tensor is float32, bfloat16 or float16


def as_tensor(stored: Stored) -> torch.Tensor:
    """A plain tensor as it is, or a quantised matrix dequantised to float32."""
    return stored if isinstance(stored, torch.Tensor) else stored.dequantise()


def map_rows(function: Callable[..., torch.Tensor], *parts: Any) -> Stored:
    """Apply `function` to each per-row tensor (codes, scales and so on) of `parts`, which are slices of one matrix."""

    def of_scales(*scales: Scales) -> Scales:
        multipliers = None if scales[0].multipliers is None else function(*(each.multipliers for each in scales))
        return Scales(function(*(each.blocks for each in scales)), multipliers)

    def each(name: str) -> list[Any]:
        return [getattr(part, name) for part in parts]

    first = parts[0]
    if isinstance(first, IntegerMatrix):
        offsets = first.offsets and of_scales(*each("offsets"))
        return replace(first, codes=function(*each("codes")), scales=of_scales(*each("scales")), offsets=offsets)
    if isinstance(first, Fp8Matrix):
        return replace(first, values=function(*each("values")), scales=function(*each("scales")))
    return function(*parts)


def concatenate(parts: Sequence[Stored]) -> Stored:
    return parts[0] if len(parts) == 1 else map_rows(lambda *rows: torch.cat(rows), *parts)


def rows_of(matrix: Stored, rows: slice) -> Stored:
    return map_rows(lambda tensor: tensor.detach()[rows], matrix)
