"""Decodes GGUF's quantised blocks to an `IntegerMatrix`, without loss. ggml-common.h has their layouts."""

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL, MXFP4, NVFP4

from specdec_core.weights.gguf.bit_fields import (
    Array,
    BlockType,
    Unpacked,
    as_float16,
    join_bits,
    split_fields,
    unpack_bits,
)
from specdec_core.weights.gguf.codebooks import CODEBOOK_TYPES
from specdec_core.weights.matrices import IntegerMatrix, Scales

IQ4_LEVELS = tuple(level + 128 for level in IQ4_NL.kvalues)
FP4_ZERO = max(MXFP4.kvalues)
FP4_LEVELS = tuple(level + FP4_ZERO for level in MXFP4.kvalues)
MXFP4_SCALES = MXFP4.e8m0_to_fp32_half(np.arange(256, dtype=np.uint8))  # by their byte
NVFP4_SCALES = NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype(np.float16)


def decode(rows: np.ndarray, kind: GGMLQuantizationType) -> IntegerMatrix:
    """`rows` is uint8 [rows, bytes of a row]."""
    block_size, block_bytes = GGML_QUANT_SIZES[kind]
    block_type = BLOCK_TYPES[kind.name]
    blocks = block_type.unpack(rows.reshape(-1, block_bytes))
    block_size //= blocks.scales.shape[1]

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


def _five_bits(high: Array, low: Array) -> Array:
    return join_bits(unpack_bits(low, 4, 16), np.unpackbits(high, bitorder="little").reshape(-1, 32), 4)


def _six_bit_multipliers(first: Array, second: Array, rest: Array) -> tuple[Array, Array]:
    """Of Q4_K and Q5_K: those of the scales, and of the offsets.

    Four of each are the low bits of `first` and `second`. The other four have a nibble in `rest`, under their top bits.
    """

    def eight(six_bits: Array, nibbles: Array) -> Array:
        halves = (six_bits & 63, join_bits(nibbles, six_bits >> 6, 4))
        return np.hstack([half.view(np.uint32) for half in halves]).view(np.uint8)

    return eight(first, rest & 15), eight(second, rest >> 4)


def _q8_0(blocks: Array) -> Unpacked:
    scale, codes = split_fields(blocks, 2, 32)
    codes ^= 128
    return Unpacked(codes, as_float16(scale))


def _q4_0(blocks: Array) -> Unpacked:
    scale, codes = split_fields(blocks, 2, 16)
    return Unpacked(unpack_bits(codes, 4, 16), as_float16(scale))


def _q4_1(blocks: Array) -> Unpacked:
    scale, offset, codes = split_fields(blocks, 2, 2, 16)
    return Unpacked(unpack_bits(codes, 4, 16), as_float16(scale), offsets=as_float16(offset))


def _q5_0(blocks: Array) -> Unpacked:
    scale, high, low = split_fields(blocks, 2, 4, 16)
    return Unpacked(_five_bits(high, low), as_float16(scale))


def _q5_1(blocks: Array) -> Unpacked:
    scale, offset, high, low = split_fields(blocks, 2, 2, 4, 16)
    return Unpacked(_five_bits(high, low), as_float16(scale), offsets=as_float16(offset))


def _q2_k(blocks: Array) -> Unpacked:
    multipliers, codes, scale, minimum = split_fields(blocks, 16, 64, 2, 2)
    return Unpacked(
        unpack_bits(codes, 2, 32), as_float16(scale), multipliers & 15, -as_float16(minimum), multipliers >> 4
    )


def _q3_k(blocks: Array) -> Unpacked:
    high, low, low_multipliers, high_multipliers, scale = split_fields(blocks, 32, 64, 8, 4, 2)
    multipliers = join_bits(unpack_bits(low_multipliers, 4, 8), unpack_bits(high_multipliers, 2, 4), 4)
    return Unpacked(
        join_bits(unpack_bits(low, 2, 32), unpack_bits(high, 1, 32), 2),
        as_float16(scale),
        multipliers.view(np.int8) - 32,
    )


def _q4_k(blocks: Array) -> Unpacked:
    scale, minimum, *multipliers, codes = split_fields(blocks, 2, 2, 4, 4, 4, 128)
    of_scales, of_offsets = _six_bit_multipliers(*multipliers)
    return Unpacked(unpack_bits(codes, 4, 32), as_float16(scale), of_scales, -as_float16(minimum), of_offsets)


def _q5_k(blocks: Array) -> Unpacked:
    scale, minimum, *multipliers, high, low = split_fields(blocks, 2, 2, 4, 4, 4, 32, 128)
    of_scales, of_offsets = _six_bit_multipliers(*multipliers)
    codes = join_bits(unpack_bits(low, 4, 32), unpack_bits(high, 1, 32), 4)
    return Unpacked(codes, as_float16(scale), of_scales, -as_float16(minimum), of_offsets)


def _q6_k(blocks: Array) -> Unpacked:
    low, high, multipliers, scale = split_fields(blocks, 128, 64, 16, 2)
    return Unpacked(join_bits(unpack_bits(low, 4, 64), unpack_bits(high, 2, 32), 4), as_float16(scale), multipliers)


def _iq4_xs(blocks: Array) -> Unpacked:
    scale, high_multipliers, low_multipliers, codes = split_fields(blocks, 2, 2, 4, 128)
    multipliers = join_bits(unpack_bits(low_multipliers, 4, 1), unpack_bits(high_multipliers, 2, 1), 4)
    return Unpacked(unpack_bits(codes, 4, 16), as_float16(scale), multipliers.view(np.int8) - 32)


def _mxfp4(blocks: Array) -> Unpacked:
    exponent, codes = split_fields(blocks, 1, 16)
    return Unpacked(unpack_bits(codes, 4, 16), MXFP4_SCALES[exponent])


def _nvfp4(blocks: Array) -> Unpacked:
    scales, codes = split_fields(blocks, 4, 32)
    return Unpacked(unpack_bits(codes, 4, 8), NVFP4_SCALES[scales])


def _tq1_0(blocks: Array) -> Unpacked:
    """A byte is a fraction of 256 whose digits in base 3 are codes."""

    def digits(fractions: Array, count: int) -> list[Array]:
        return [((fractions * 3**place).astype(np.uint16) * 3 >> 8).astype(np.uint8) for place in range(count)]

    first, second, last, scale = split_fields(blocks, 32, 16, 4, 2)
    return Unpacked(np.hstack([*digits(first, 5), *digits(second, 5), *digits(last, 4)]), as_float16(scale))


def _tq2_0(blocks: Array) -> Unpacked:
    codes, scale = split_fields(blocks, 64, 2)
    return Unpacked(unpack_bits(codes, 2, 32), as_float16(scale))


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
    "MXFP4": BlockType(_mxfp4, 4, zero=FP4_ZERO, levels=FP4_LEVELS),
    "NVFP4": BlockType(_nvfp4, 4, zero=FP4_ZERO, levels=FP4_LEVELS),
    "TQ1_0": BlockType(_tq1_0, 2, zero=1),
    "TQ2_0": BlockType(_tq2_0, 2, zero=1),
    **CODEBOOK_TYPES,
}
