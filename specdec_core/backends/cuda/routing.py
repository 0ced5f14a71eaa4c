"""Triton kernels for a mixture of experts: choosing each token's experts, sorting by expert, and the weighted sum.

`ops.py` launches them, and `eager/ops.py` has the same in plain torch.
"""

import triton
import triton.language as tl


@triton.jit
def route(
    scores,
    shares,
    chosen,
    NUM_EXPERTS: tl.constexpr,
    NUM_ROUTED: tl.constexpr,
    RENORMALISES: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
):
    """One program for each token."""
    token, experts, ranks = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, RANKS)
    score = tl.load(scores + token * NUM_EXPERTS + experts, experts < NUM_EXPERTS, -float("inf")).to(tl.float32)
    weights = tl.exp(score - tl.max(score, 0))
    total = tl.sum(weights, 0)
    best_weights, best_experts = tl.zeros([RANKS], tl.float32), tl.zeros([RANKS], tl.int32)
    for rank in range(NUM_ROUTED):
        weight, expert = tl.max(weights, 0, return_indices=True)
        best_weights = tl.where(ranks == rank, weight, best_weights)
        best_experts = tl.where(ranks == rank, tl.minimum(expert, NUM_EXPERTS - 1), best_experts)  # even for NaN
        weights = tl.where(experts == expert, -1.0, weights)
    if RENORMALISES:
        total = tl.sum(best_weights, 0)
    tl.store(shares + token * NUM_ROUTED + ranks, best_weights / total, ranks < NUM_ROUTED)
    tl.store(chosen + token * NUM_ROUTED + ranks, best_experts, ranks < NUM_ROUTED)


@triton.jit(do_not_specialize=["num_choices"])
def sort_by_expert(chosen, places, tokens, starts, rows, num_choices, NUM_ROUTED: tl.constexpr, BLOCK: tl.constexpr):
    """A counting sort, with one program for each place. The last place is that of other ranks' experts."""
    place, next_row = tl.program_id(0), 0
    for first in range(0, num_choices, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        is_choice = choices < num_choices
        is_earlier = is_choice & (tl.load(places + tl.load(chosen + choices, is_choice, 0)) < place)
        next_row += tl.sum(is_earlier.to(tl.int32), 0)
    tl.store(starts + place, next_row)
    for first in range(0, num_choices, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        is_choice = choices < num_choices
        is_own = is_choice & (tl.load(places + tl.load(chosen + choices, is_choice, 0)) == place)
        own_rows = next_row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(rows + choices, own_rows, is_own)
        tl.store(tokens + own_rows, choices // NUM_ROUTED, is_own)
        next_row += tl.sum(is_own.to(tl.int32), 0)


@triton.jit
def combine(outputs, rows, shares, combined, SIZE: tl.constexpr, NUM_ROUTED: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each token and block of channels."""
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(NUM_ROUTED):
        row, share = tl.load(rows + token * NUM_ROUTED + rank), tl.load(shares + token * NUM_ROUTED + rank)
        total += share * tl.load(outputs + row * SIZE + channels, channels < SIZE, 0.0).to(tl.float32)
    tl.store(combined + token * SIZE + channels, total.to(combined.dtype.element_ty), channels < SIZE)
