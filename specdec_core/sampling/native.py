"""Picks on a CPU, in one call into C. Through torch, a row takes some thirty passes over the vocabulary."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch

from specdec_core.backends.cpu import library
from specdec_core.request import SamplingOptions
from specdec_core.sampling import noise

UNSURE = -1  # in place of a winner that rounding could change

Draw = tuple[SamplingOptions, int] | None  # a row's options and position; None if it is greedy


def can_choose(scores: torch.Tensor) -> bool:
    return scores.is_cpu and scores.dtype == torch.float32 and library.is_available()


def choose(scores: torch.Tensor, draws: Sequence[Draw], num_ranks: int) -> dict[str, list[Any]]:
    """The columns of `sampler._choose`. `draws` is empty if all rows are greedy."""
    num_rows, vocab_size = scores.shape
    fields = [field for draw in draws for field in _fields(draw, vocab_size)]
    packed = (ctypes.c_double * len(fields))(*fields) if fields else None
    stride = max(num_ranks, 1)
    token_ids = (ctypes.c_int32 * (num_rows * stride))()
    confidences = (ctypes.c_float * (num_rows * stride))() if num_ranks else None
    library.call("sample", 0, scores.contiguous(), packed, token_ids, confidences, num_rows, vocab_size, stride)
    columns: dict[str, list[Any]] = {"token_id": token_ids[::stride]}
    if confidences:
        starts = range(0, len(token_ids), stride)
        columns["confidence"] = confidences[::stride]
        columns["other_ids"] = [token_ids[start + 1 : start + stride] for start in starts]
        columns["others"] = [confidences[start + 1 : start + stride] for start in starts]
    return columns


def _fields(draw: Draw, vocab_size: int) -> tuple[float, ...]:
    if draw is None:
        return (0,) * 6
    options, position = draw
    top_k = options.top_k if options.top_k < vocab_size else 0
    log_min_p = math.log(options.min_p) if options.min_p else -math.inf
    key = noise.position_key(options.seed, options.choice_index, position)
    return options.temperature, top_k, options.top_p, log_min_p, *key
