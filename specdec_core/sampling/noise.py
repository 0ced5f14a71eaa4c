"""Gumbel noise as a pure function of (seed, choice index, position, token id).

Only wrapping integer arithmetic goes into the uniform numbers, so they are the same on every device. Changing anything
here changes the text of every seed, and needs a new version of the link's protocol.
"""

import functools
import hashlib
import struct

import torch

# With 24 bits, adding the half can round up to 1, and that infinite noise would pick a banned token.
UNIFORM_BITS = 23


def position_key(seed: int, choice_index: int, position: int) -> tuple[int, int]:
    """The two signed 32-bit words from which all the noise at one position follows."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed, choice_index, position), digest_size=8).digest()
    offset, multiplier = struct.unpack("<ii", digest)
    return offset, multiplier | 1  # odd, so that no two tokens share a hash


def uniform(keys: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """[rows, vocab_size], strictly between 0 and 1. `keys` is int32 [rows, 2], with a `position_key` in each row."""
    bits = _mix((_token_hashes(vocab_size, keys.device) ^ keys[:, :1]).mul_(keys[:, 1:]))
    return _shift_right(bits, 32 - UNIFORM_BITS).float().add_(0.5).mul_(2.0**-UNIFORM_BITS)


def gumbel(keys: torch.Tensor, vocab_size: int) -> torch.Tensor:
    return uniform(keys, vocab_size).log_().neg_().log_().neg_()


@functools.lru_cache(maxsize=8)
def _token_hashes(vocab_size: int, device: torch.device) -> torch.Tensor:
    return _mix(torch.arange(vocab_size, dtype=torch.int32, device=device))


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's 32-bit finaliser, in place."""
    bits.bitwise_xor_(_shift_right(bits, 16)).mul_(0x85EBCA6B - 2**32)
    bits.bitwise_xor_(_shift_right(bits, 13)).mul_(0xC2B2AE35 - 2**32)
    return bits.bitwise_xor_(_shift_right(bits, 16))


def _shift_right(bits: torch.Tensor, count: int) -> torch.Tensor:
    """A logical shift: torch's own copies the sign bit."""
    return (bits >> count).bitwise_and_((1 << (32 - count)) - 1)
