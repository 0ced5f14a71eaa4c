"""Codes of a few bits, out of 32-bit words. All but AWQ fill words as one stream of bits, the lowest first."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

ReadWords = Callable[[slice], torch.Tensor]  # rows of int32 [words, columns]

AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of a word's eight codes: the even ones fill its low half


def num_words(num_codes: int, bits: int) -> int:
    return -(-num_codes * bits // 32)


def unpack(words: torch.Tensor, bits: int, num_codes: int) -> torch.Tensor:
    """From int32 [rows, words] to uint8 [rows, num_codes]."""
    data = words.flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
    if bits == 4:  # the usual case, at many times the speed: each byte is spread over two
        wide = data.to(torch.int16)
        data = wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    elif bits != 8:
        data = _unpack_any(data, bits)
    return data[:, :num_codes].contiguous()


def unpack_down(read_words: ReadWords, bits: int, rows: slice) -> torch.Tensor:
    """uint8 [rows, columns], where each column is packed downwards. Every 32 rows start a new word."""
    first, skipped = divmod(rows.start, 32)
    words = read_words(slice(first * bits, num_words(rows.stop, bits)))
    return unpack(words.T, bits, rows.stop - 32 * first).T[skipped:]


def unpack_awq(read_words: ReadWords, rows: slice) -> torch.Tensor:
    """uint8 [rows, columns], where a word holds eight rows of one column."""
    first, skipped = divmod(rows.start, 8)
    words = read_words(slice(first, num_words(rows.stop, 4)))
    codes = (words[:, None] >> torch.tensor(AWQ_SHIFTS, dtype=torch.int32)[:, None]).to(torch.uint8) & 0xF
    return codes.flatten(0, 1)[skipped : rows.stop - 8 * first]


def _unpack_any(data: torch.Tensor, bits: int) -> torch.Tensor:
    period = math.lcm(bits, 8) // 8  # bytes, after which a code starts on a byte's edge again
    data = F.pad(data, (0, -data.shape[1] % period))
    data = data.unflatten(1, (data.shape[1] // period, period))
    codes = []
    for byte, shift in (divmod(start, 8) for start in range(0, 8 * period, bits)):
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code |= data[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, dim=2).flatten(1)
