"""GGUF's quantised blocks to `IntegerMatrix`, with the same codes and scales. ggml-common.h has their layouts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL

from specdec_core.weights.matrices import IntegerMatrix, Scales

Array = np.ndarray  # with a row for each block

IQ4_LEVELS = tuple(level + 128 for level in IQ4_NL.kvalues)


@dataclass(frozen=True)
class Unpacked:
    codes: Array
    scales: Array
    scale_multipliers: Array | None = None
    offsets: Array | None = None
    offset_multipliers: Array | None = None


@dataclass(frozen=True)
class BlockType:
    unpack: Callable[[Array], Unpacked]
    bits: int
    zero: int = 0
    levels: tuple[int, ...] | None = None


def decode(rows: np.ndarray, kind: GGMLQuantizationType) -> IntegerMatrix:
    """`rows` is uint8 [rows, bytes of a row]."""
    block_size, block_bytes = GGML_QUANT_SIZES[kind]
    block_type = BLOCK_TYPES[kind.name]
    blocks = block_type.unpack(rows.reshape(-1, block_bytes))

    def by_row(array: Array) -> torch.Tensor:
        return torch.from_numpy(array.reshape(len(rows), rows.shape[1] // block_bytes * array.shape[1]))

    def scales(numbers: Array, multipliers: Array | None) -> Scales:
        return Scales(by_row(numbers), None if multipliers is None else by_row(multipliers.view(np.int8)))

    return IntegerMatrix(
        codes=by_row(blocks.codes),
        bits=block_type.bits,
        block_size=block_size,
        group_size=block_size // (1 if blocks.scale_multipliers is None else blocks.scale_multipliers.shape[1]),
        scales=scales(blocks.scales, blocks.scale_multipliers),
        offsets=None if blocks.offsets is None else scales(blocks.offsets, blocks.offset_multipliers),
        zero=block_type.zero,
        levels=block_type.levels,
    )


def _cut(blocks: Array, *sizes: int) -> list[Array]:
    """The blocks' fields, each contiguous. numpy is slow along an axis of a few bytes, so they move as one item."""
    fields = blocks.view([("", f"V{size}") for size in sizes])
    return [fields[name].copy().view(np.uint8) for name in fields.dtype.names or ()]


def _unpack(packed: Array, bits: int, run: int) -> Array:
    """Each `run` bytes hold several runs of values: the first in their lowest `bits`, and each next one above."""
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        values = packed >> index * bits
        values &= 2**bits - 1
        runs[:, index] = values.view(runs.dtype).ravel()
    return runs.view(np.uint8).reshape(len(packed), packed.shape[1] * 8 // bits)


def _join(low: Array, high: Array, low_bits: int) -> Array:
    """Overwrites both."""
    high *= 2**low_bits
    low |= high
    return low


def _half(field: Array) -> Array:
    return field.view(np.float16)


def _five_bits(high: Array, low: Array) -> Array:
    return _join(_unpack(low, 4, 16), np.unpackbits(high, bitorder="little").reshape(-1, 32), 4)


def _six_bit_multipliers(first: Array, second: Array, rest: Array) -> tuple[Array, Array]:
    """Of Q4_K and Q5_K: those of the scales, and of the offsets.

    Four of each are the low bits of `first` and `second`. The other four have a nibble in `rest`, under their top bits.
    """

    def eight(six_bits: Array, nibbles: Array) -> Array:
        halves = (six_bits & 63, _join(nibbles, six_bits >> 6, 4))
        return np.hstack([half.view(np.uint32) for half in halves]).view(np.uint8)

    return eight(first, rest & 15), eight(second, rest >> 4)


def _q8_0(blocks: Array) -> Unpacked:
    scale, codes = _cut(blocks, 2, 32)
    codes ^= 128
    return Unpacked(codes, _half(scale))


def _q4_0(blocks: Array) -> Unpacked:
    scale, codes = _cut(blocks, 2, 16)
    return Unpacked(_unpack(codes, 4, 16), _half(scale))


def _q4_1(blocks: Array) -> Unpacked:
    scale, offset, codes = _cut(blocks, 2, 2, 16)
    return Unpacked(_unpack(codes, 4, 16), _half(scale), offsets=_half(offset))


def _q5_0(blocks: Array) -> Unpacked:
    scale, high, low = _cut(blocks, 2, 4, 16)
    return Unpacked(_five_bits(high, low), _half(scale))


def _q5_1(blocks: Array) -> Unpacked:
    scale, offset, high, low = _cut(blocks, 2, 2, 4, 16)
    return Unpacked(_five_bits(high, low), _half(scale), offsets=_half(offset))


def _q2_k(blocks: Array) -> Unpacked:
    multipliers, codes, scale, minimum = _cut(blocks, 16, 64, 2, 2)
    return Unpacked(_unpack(codes, 2, 32), _half(scale), multipliers & 15, -_half(minimum), multipliers >> 4)


def _q3_k(blocks: Array) -> Unpacked:
    high, low, low_multipliers, high_multipliers, scale = _cut(blocks, 32, 64, 8, 4, 2)
    multipliers = _join(_unpack(low_multipliers, 4, 8), _unpack(high_multipliers, 2, 4), 4)
    return Unpacked(_join(_unpack(low, 2, 32), _unpack(high, 1, 32), 2), _half(scale), multipliers.view(np.int8) - 32)


def _q4_k(blocks: Array) -> Unpacked:
    scale, minimum, *multipliers, codes = _cut(blocks, 2, 2, 4, 4, 4, 128)
    of_scales, of_offsets = _six_bit_multipliers(*multipliers)
    return Unpacked(_unpack(codes, 4, 32), _half(scale), of_scales, -_half(minimum), of_offsets)


def _q5_k(blocks: Array) -> Unpacked:
    scale, minimum, *multipliers, high, low = _cut(blocks, 2, 2, 4, 4, 4, 32, 128)
    of_scales, of_offsets = _six_bit_multipliers(*multipliers)
    codes = _join(_unpack(low, 4, 32), _unpack(high, 1, 32), 4)
    return Unpacked(codes, _half(scale), of_scales, -_half(minimum), of_offsets)


def _q6_k(blocks: Array) -> Unpacked:
    low, high, multipliers, scale = _cut(blocks, 128, 64, 16, 2)
    return Unpacked(_join(_unpack(low, 4, 64), _unpack(high, 2, 32), 4), _half(scale), multipliers)


def _iq4_xs(blocks: Array) -> Unpacked:
    scale, high_multipliers, low_multipliers, codes = _cut(blocks, 2, 2, 4, 128)
    multipliers = _join(_unpack(low_multipliers, 4, 1), _unpack(high_multipliers, 2, 1), 4)
    return Unpacked(_unpack(codes, 4, 16), _half(scale), multipliers.view(np.int8) - 32)


BLOCK_TYPES = {
    "Q8_0": BlockType(_q8_0, 8, zero=128),
    "Q4_0": BlockType(_q4_0, 4, zero=8),
    "Q4_1": BlockType(_q4_1, 4),
    "Q5_0": BlockType(_q5_0, 5, zero=16),
    "Q5_1": BlockType(_q5_1, 5),
    "Q2_K": BlockType(_q2_k, 2),
    "Q3_K": BlockType(_q3_k, 3, zero=4),
    "Q4_K": BlockType(_q4_k, 4),
    "Q5_K": BlockType(_q5_k, 5),
    "Q6_K": BlockType(_q6_k, 6, zero=32),
    "IQ4_NL": BlockType(_q4_0, 4, zero=128, levels=IQ4_LEVELS),
    "IQ4_XS": BlockType(_iq4_xs, 4, zero=128, levels=IQ4_LEVELS),
}
