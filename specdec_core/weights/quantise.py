"""Quantisation at load: symmetric groups of 32 columns with float16 scales, and no calibration data."""

from typing import Literal

import torch
import torch.nn.functional as F

from specdec_core.errors import ModelError
from specdec_core.weights.disk import Extent
from specdec_core.weights.interface import ALL_ROWS, Weights
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix, Scales, Stored, as_tensor

LoadQuantization = Literal["none", "int8", "int4"]
BITS = {"int8": 8, "int4": 4}
GROUP_SIZE = 32
CHUNK_WEIGHTS = 2**17  # Rounded at a time, so that every pass over them finds them in the cache.
MIN_SCALE = 2.0**-24  # the least float16

# By the last part of a name. Routers and a delta net's gates are in neither set: they are small, and a slight error
# there picks another expert or compounds along the sequence.
PROJECTIONS = frozenset({"query", "key", "value", "output", "output_gate", "gate", "up", "down", "delta_qkv", "join"})
VOCABULARY_TABLES = frozenset({"embedding", "head", "layer_embedding"})
MIN_VOCABULARY_BITS = 6  # An error in the head reaches the logits with nothing after it to average it out.

# Levels past the lowest that the search tries to give a group's largest weight. Clipping it a little, or leaving it
# room, often puts the other 31 closer to their levels.
SEARCH_STEPS = (0.0, -0.5, 0.5)
MAX_SEARCHED_BITS = 4


class QuantisedWeights:
    """Any weights, with their large matrices rounded to `bits` as they are read."""

    def __init__(self, weights: Weights, bits: int) -> None:
        self._weights = weights
        self._bits = bits

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def shape(self, name: str) -> tuple[int, ...]:
        return self._weights.shape(name)

    def extent(self, name: str) -> Extent | None:
        extent, bits = self._weights.extent(name), self._bits_for(name)
        if extent is None or bits is None:
            return extent
        return None if extent.block_type else extent._replace(quantise_bits=bits)

    def read(self, name: str, rows: slice = ALL_ROWS) -> Stored:
        stored, bits = self._weights.read(name, rows), self._bits_for(name)
        if bits is None or _bits_of(stored) <= bits:
            return stored
        matrix = quantise(as_tensor(stored), bits)
        if not matrix.scales.blocks.isfinite().all():
            raise ModelError(f"{name} cannot be quantised: it holds numbers that are not finite, or are far too large.")
        return matrix

    def _bits_for(self, name: str) -> int | None:
        kind = name.rpartition(".")[2]
        if kind in VOCABULARY_TABLES:
            return max(self._bits, MIN_VOCABULARY_BITS)
        return self._bits if kind in PROJECTIONS else None


def quantise(matrix: torch.Tensor, bits: int) -> IntegerMatrix:
    """Each row is rounded by itself, so a slice of the result is the result of the slice."""
    num_rows, num_columns = matrix.shape
    groups = F.pad(matrix, (0, -num_columns % GROUP_SIZE)) if num_columns % GROUP_SIZE else matrix
    width, zero = groups.shape[1], 2 ** (bits - 1)
    groups = groups.reshape(-1, GROUP_SIZE)
    codes, scales = torch.empty(groups.shape, dtype=torch.uint8), torch.empty(len(groups), 1, dtype=torch.float16)
    choose_scales = _searched_scales if bits <= MAX_SEARCHED_BITS else _spanning_scales
    for start in range(0, len(groups), step := CHUNK_WEIGHTS // GROUP_SIZE):
        part = slice(start, start + step)
        weights = groups[part].to(torch.float32, copy=True)
        scales[part] = choose_scales(weights, zero)
        # A float becomes an integer by truncation, so the half rounds it. By way of int16, that is four times as fast.
        codes[part] = weights.mul_(_inverse(scales[part].float())).add_(zero + 0.5).clamp_(0, 2 * zero - 1).short()
    return IntegerMatrix(
        codes=codes.view(num_rows, width)[:, :num_columns].contiguous(),
        bits=bits,
        block_size=GROUP_SIZE,
        group_size=GROUP_SIZE,
        scales=Scales(scales.view(num_rows, width // GROUP_SIZE)),
        zero=zero,
    )


def _spanning_scales(groups: torch.Tensor, zero: int) -> torch.Tensor:
    return groups.abs().amax(1, keepdim=True) / (zero - 1)


def _searched_scales(groups: torch.Tensor, zero: int) -> torch.Tensor:
    """For each group, of a few ways to round it, the least-squares scale of the one that leaves the least error.

    There is one more level below zero than above. A scale takes the sign that gives that side to the largest weight.
    """
    columns = groups.T.contiguous()  # a sum down the columns is faster than one along a short row
    highest, lowest = columns.amax(0), columns.amin(0)
    per_level = _inverse(-torch.where(highest > -lowest, highest, lowest))
    levels, terms = torch.empty_like(columns), torch.empty_like(columns)
    best_scales, best_fits = torch.zeros_like(highest), torch.zeros_like(highest)
    for step in SEARCH_STEPS:
        torch.mul(columns, per_level * (zero + step), out=levels).round_().clamp_(-zero, zero - 1)
        products = _sum_by_halves(torch.mul(levels, columns, out=terms))
        scales = products / levels.mul_(levels).sum(0).clamp_(min=1)
        fits = scales * products  # the squared error is the group's own sum of squares, less this
        best_scales = torch.where(fits <= best_fits, best_scales, scales)  # in this order, a NaN is kept and noticed
        best_fits = torch.maximum(fits, best_fits)
    return best_scales[:, None]


def _sum_by_halves(terms: torch.Tensor) -> torch.Tensor:
    """Down the columns, in a fixed order, so that the native kernels can round to the same scales."""
    while len(terms) > 1:
        terms = torch.add(*terms.tensor_split(2))
    return terms[0]


def _inverse(scales: torch.Tensor) -> torch.Tensor:
    return scales.abs().clamp_(min=MIN_SCALE).copysign_(scales).reciprocal_()


def _bits_of(stored: Stored) -> int:
    if isinstance(stored, IntegerMatrix):
        return stored.bits
    return 8 * (stored.values if isinstance(stored, Fp8Matrix) else stored).element_size()
