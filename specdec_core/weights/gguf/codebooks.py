"""Decodes the IQ1, IQ2 and IQ3 types, which store an index into a codebook for each four or eight weights.

A codebook has few distinct magnitudes. So a weight's code is the number of its magnitude, with its sign in the bit
above, and a table gives the levels. A group's scale is an odd multiple of its block's.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gguf.quants import IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS

from specdec_core.weights.gguf.bit_fields import Array, BlockType, Unpacked, as_float16, split_fields, unpack_bits

SIGN_BYTES = np.frombuffer(IQ2_XXS.ksigns, np.uint8)  # seven stored signs, with the eighth that makes them even


@functools.cache
def _codebook(kind: Any) -> np.ndarray:
    """For each entry, one word with a byte for each weight: the number of its magnitude."""
    kind.init_grid()
    numbers = np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(np.uint8)
    return numbers.view(f"u{numbers.shape[1]}").ravel()


def _look_up(kind: Any, indices: Array) -> Array:
    return _codebook(kind).take(indices).view(np.uint8)


def _signed_codes(kind: Any, indices: Array, sign_bytes: Array) -> Array:
    signs = np.unpackbits(sign_bytes, axis=1, bitorder="little")
    return _look_up(kind, indices) | signs * np.uint8(_sign_bit(kind))


def _sign_bit(kind: Any) -> int:
    return 4 if len(kind.grid_map) <= 4 else 8


def _word_fields(words: Array, bits: int) -> Array:
    """The lowest four fields of `bits` bits in each word."""
    fields = words[:, :, None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype) & 2**bits - 1
    return fields.reshape(len(words), 4 * words.shape[1])


def _indices(low_bytes: Array, high_bits: Array) -> Array:
    return high_bits.astype(np.uint16) << 8 | low_bytes


def _odd(numbers: Array) -> Array:
    return (2 * numbers + 1).astype(np.uint8)


def _divided(scale: Array, divisor: int) -> Array:
    """In float32, since a small float16 would lose bits."""
    return as_float16(scale).astype(np.float32) / divisor


def _iq2_xxs(blocks: Array) -> Unpacked:
    scale, groups = split_fields(blocks, 2, 64)
    indices, words = groups.view(np.uint32)[:, 0::2].copy().view(np.uint8), groups.view(np.uint32)[:, 1::2]
    codes = _signed_codes(IQ2_XXS, indices, SIGN_BYTES[_word_fields(words, 7)])
    return Unpacked(codes, _divided(scale, 8), _odd(words >> 28))


def _iq2_xs(blocks: Array) -> Unpacked:
    scale, entries, multipliers = split_fields(blocks, 2, 64, 8)
    words = entries.view(np.uint16)
    codes = _signed_codes(IQ2_XS, words & 511, SIGN_BYTES[words >> 9])
    return Unpacked(codes, _divided(scale, 8), _odd(unpack_bits(multipliers, 4, 1)))


def _iq2_s(blocks: Array) -> Unpacked:
    scale, low, signs, high, multipliers = split_fields(blocks, 2, 32, 32, 8, 8)
    codes = _signed_codes(IQ2_S, _indices(low, unpack_bits(high, 2, 1)), signs)
    return Unpacked(codes, _divided(scale, 8), _odd(unpack_bits(multipliers, 4, 1)))


def _iq3_xxs(blocks: Array) -> Unpacked:
    scale, indices, groups = split_fields(blocks, 2, 64, 32)
    words = groups.view(np.uint32)
    codes = _signed_codes(IQ3_XXS, indices, SIGN_BYTES[_word_fields(words, 7)])
    return Unpacked(codes, _divided(scale, 4), _odd(words >> 28))


def _iq3_s(blocks: Array) -> Unpacked:
    scale, low, high, signs, multipliers = split_fields(blocks, 2, 64, 8, 32, 4)
    codes = _signed_codes(IQ3_S, _indices(low, np.unpackbits(high, axis=1, bitorder="little")), signs)
    return Unpacked(codes, as_float16(scale), _odd(unpack_bits(multipliers, 4, 1)))


def _iq1_s(blocks: Array) -> Unpacked:
    """Weights are -1, 0 or 1, and a whole group is shifted up or down by an eighth."""
    scale, low, groups = split_fields(blocks, 2, 32, 16)
    words = groups.view(np.uint16)
    multipliers = _odd(words >> 12 & 7).view(np.int8)
    shifts = np.where(words >> 15, -multipliers, multipliers)
    codes = _look_up(IQ1_S, _indices(low, _word_fields(words, 3)))
    return Unpacked(codes, as_float16(scale), multipliers, _divided(scale, 8), shifts)


def _iq1_m(blocks: Array) -> Unpacked:
    """As IQ1_S, but each eight weights have their own shift, so its sign joins their codes."""
    low, high, groups = split_fields(blocks, 32, 16, 8)
    nibbles, words = unpack_bits(high, 4, 1), groups.view(np.uint16)
    codes = _look_up(IQ1_S, _indices(low, nibbles & 7)) | (nibbles >> 3 << 2).repeat(8, axis=1)
    scale = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1, keepdims=True)
    return Unpacked(codes, _divided(scale, 8), _odd(_word_fields(words, 3)))


def _with_table(unpack: Callable[[Array], Unpacked], sign_bit: int, levels: dict[int, int]) -> BlockType:
    """`levels` are by code, and signed."""
    zero = -min(levels.values())
    table = tuple(levels.get(code, 0) + zero for code in range(16))
    return BlockType(unpack, bits=sign_bit.bit_length(), zero=zero, levels=table)


def _with_signs(unpack: Callable[[Array], Unpacked], kind: Any) -> BlockType:
    sign_bit, positive = _sign_bit(kind), dict(enumerate(kind.grid_map))
    return _with_table(unpack, sign_bit, positive | {code | sign_bit: -level for code, level in positive.items()})


CODEBOOK_TYPES = {
    "IQ1_S": BlockType(_iq1_s, 2, zero=1),
    "IQ1_M": _with_table(_iq1_m, 4, {0: -7, 1: 1, 2: 9, 4: -9, 5: -1, 6: 7}),  # in eighths
    "IQ2_XXS": _with_signs(_iq2_xxs, IQ2_XXS),
    "IQ2_XS": _with_signs(_iq2_xs, IQ2_XS),
    "IQ2_S": _with_signs(_iq2_s, IQ2_S),
    "IQ3_XXS": _with_signs(_iq3_xxs, IQ3_XXS),
    "IQ3_S": _with_signs(_iq3_s, IQ3_S),
}
