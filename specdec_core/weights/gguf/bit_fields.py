"""What the decoders of GGUF's block types share: their result, and ways to take bytes apart."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Array = np.ndarray  # with a row for each block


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


def split_fields(blocks: Array, *sizes: int) -> list[Array]:
    """The blocks' fields, each contiguous. numpy is slow along an axis of a few bytes, so they move as one item."""
    fields = blocks.view([("", f"V{size}") for size in sizes])
    return [fields[name].copy().view(np.uint8) for name in fields.dtype.names or ()]


def unpack_bits(packed: Array, bits: int, run: int) -> Array:
    """Each `run` bytes hold several runs of values: the first in their lowest `bits`, and each next one above."""
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        values = packed >> index * bits
        values &= 2**bits - 1
        runs[:, index] = values.view(runs.dtype).ravel()
    return runs.view(np.uint8).reshape(len(packed), packed.shape[1] * 8 // bits)


def join_bits(low: Array, high: Array, low_bits: int) -> Array:
    """`high` above the `low_bits` of `low`. Overwrites both."""
    high *= 2**low_bits
    low |= high
    return low


def as_float16(field: Array) -> Array:
    return field.view(np.float16)
