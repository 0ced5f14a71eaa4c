"""Picks on a CPU, in one call into C. Through torch, a row takes some thirty passes over the vocabulary."""

import ctypes
from array import array

import torch

from specdec_core.backends.cpu import library

UNSURE = -1  # in place of a winner that rounding could change


def can_choose(scores: torch.Tensor) -> bool:
    return scores.is_cpu and scores.dtype == torch.float32 and library.is_available()


def choose(scores: torch.Tensor, draws: "array[float] | None", num_ranks: int) -> tuple[list[int], list[float]]:
    """As `fused.choose`, with the rows one after another. With `num_ranks` 0 there are no confidences."""
    num_rows, vocab_size = scores.shape
    stride = max(num_ranks, 1)
    token_ids = (ctypes.c_int32 * (num_rows * stride))()
    confidences = (ctypes.c_float * (num_rows * stride))() if num_ranks else None
    packed = (ctypes.c_double * len(draws)).from_buffer(draws) if draws else None
    library.call("sample", 0, scores.contiguous(), packed, token_ids, confidences, num_rows, vocab_size, stride)
    return token_ids[:], confidences[:] if confidences else []
