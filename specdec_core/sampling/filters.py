"""Top-k, top-p and min-p. Each keeps the tokens above some score, so together they are one floor for each row."""

import math
from collections.abc import Callable, Sequence

import torch

from specdec_core.request import SamplingOptions
from specdec_core.sampling.transfer import upload


def floors(
    scores: torch.Tensor, temper: Callable[[torch.Tensor], torch.Tensor], rows: Sequence[SamplingOptions], window: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Find each row's floor by sorting only its `window` best scores. Once tempered, the best of each row must be 0.

    Returns two [rows, 1] bounds: scores under the first are dropped, and those at or over the second are kept. They
    differ only where the nucleus reaches past the window.
    """
    vocab_size, device = scores.shape[1], scores.device
    floor = upload([[math.log(row.min_p) if row.min_p else -math.inf] for row in rows], scores.dtype, device)
    top_ks = [row.top_k if 0 < row.top_k < vocab_size else 0 for row in rows]
    has_top_p = any(row.top_p < 1 for row in rows)
    if not has_top_p and not any(top_ks):
        return floor, floor

    best = temper(scores.topk(min(vocab_size, max(window if has_top_p else 1, *top_ks))).values)
    kth = None
    if any(top_ks):
        ranks = upload(top_ks, torch.long, device)[:, None]
        kth = best.gather(1, (ranks - 1).clamp_(min=0)).masked_fill_(ranks == 0, -math.inf)
        floor = floor.maximum(kth)
    if not has_top_p:
        return floor, floor

    top_ps = upload([[row.top_p] for row in rows], scores.dtype, device)
    tempered = temper(scores)
    if kth is not None:
        tempered.masked_fill_(tempered < kth, -math.inf)  # top-p is a share of what top-k leaves
    is_short = best.exp().cumsum(1) < top_ps * tempered.exp_().sum(1, keepdim=True)
    last = best.gather(1, is_short.sum(1, keepdim=True).clamp_(max=best.shape[1] - 1))
    sure = floor.maximum(last.masked_fill_(top_ps >= 1, -math.inf))
    return torch.where(is_short[:, -1:], floor, sure), sure
