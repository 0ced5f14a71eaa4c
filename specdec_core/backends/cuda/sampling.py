"""Triton kernels for sampling: penalties in one launch, and filters, noise and the choice of tokens in another.

`sampling/fused.py` says what they compute, and `sampling/noise.py` defines the noise.
"""

import torch
import triton
import triton.language as tl

MAX_BLOCK = 4096  # scores that a program holds at once
MAX_REGISTERS = 128  # for a thread. Left to itself, the compiler takes half of them and spills
PENALTY_BLOCK = 1024
IN_PROMPT = tl.constexpr(1 << 30)
INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-1e30)  # under any score that is not ruled out


def choose(scores: torch.Tensor, draws: torch.Tensor | None, num_ranks: int) -> tuple[torch.Tensor, torch.Tensor]:
    scores = scores.contiguous()
    (num_rows, vocab_size), num_ranks = scores.shape, max(1, num_ranks)
    token_ids = scores.new_empty((num_rows, num_ranks), dtype=torch.int64)
    confidences = scores.new_empty((num_rows, num_ranks))
    noisy = None if draws is None else torch.empty_like(scores)
    block = min(MAX_BLOCK, triton.next_power_of_2(vocab_size))
    _choose[(num_rows,)](
        scores,
        draws,
        noisy,
        token_ids,
        confidences,
        num_ranks,
        vocab_size,
        block,
        num_warps=max(1, block // 256),
        maxnreg=MAX_REGISTERS,
    )
    return token_ids, confidences


def penalise(
    scores: torch.Tensor, counts: torch.Tensor, slots: torch.Tensor, guesses: torch.Tensor, penalties: torch.Tensor
) -> None:
    num_rows, vocab_size = scores.shape
    _penalise[num_rows, triton.cdiv(vocab_size, PENALTY_BLOCK)](
        scores, counts, slots, guesses.contiguous(), guesses.shape[1], penalties.contiguous(), vocab_size, PENALTY_BLOCK
    )


@triton.jit(do_not_specialize=["slots", "guesses", "num_guesses", "penalties"])
def _penalise(scores, counts, slots, guesses, num_guesses, penalties, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each row and block of tokens."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seen = tl.load(counts + slot * VOCAB + tokens, tokens < VOCAB, 0)
    for index in range(num_guesses):
        seen += (tokens == tl.load(guesses + row * num_guesses + index).to(tl.int32)).to(tl.int32)
    count = seen & (IN_PROMPT - 1)
    repetition, frequency = tl.load(penalties + 3 * row), tl.load(penalties + 3 * row + 1)
    presence = tl.load(penalties + 3 * row + 2)
    score = tl.load(scores + row * VOCAB + tokens, tokens < VOCAB, 0.0)
    score = tl.where(seen > 0, tl.where(score > 0, tl.div_rn(score, repetition), score * repetition), score)
    score -= frequency * count.to(tl.float32) + tl.where(count > 0, presence, 0.0)
    tl.store(scores + row * VOCAB + tokens, score, tokens < VOCAB)


@triton.jit(do_not_specialize=["draws", "num_ranks"])
def _choose(scores, draws, noisy, token_ids, confidences, num_ranks, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each row. It reads the row several times, and all but the first from the cache."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * VOCAB
    best, token = _next_best(scores, INFINITY, -1, VOCAB, BLOCK)
    if draws is not None:  # noqa: SIM102 (Triton decides this one when it compiles)
        if tl.load(draws + 6 * row) > 0:
            _filter_and_add_noise(scores, noisy + row * VOCAB, draws + 6 * row, best, VOCAB, BLOCK)
            tl.debug_barrier()
            scores = noisy + row * VOCAB
            best, token = _next_best(scores, INFINITY, -1, VOCAB, BLOCK)
    top, score = best, best
    total, _, _ = _split(scores, LOWEST, top, 1.0, VOCAB, BLOCK)
    for rank in range(num_ranks):
        if rank > 0:
            score, token = _next_best(scores, score, token, VOCAB, BLOCK)
        tl.store(token_ids + row * num_ranks + rank, token)
        tl.store(confidences + row * num_ranks + rank, tl.exp(score - top) / total)


@triton.jit
def _next_best(scores, last_score, last_token, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The score and the token that rank next after the given ones. Of equal scores, the lowest id ranks first."""
    bests, winners = tl.full([BLOCK], -INFINITY, tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        score = tl.load(scores + tokens, tokens < VOCAB, -INFINITY)
        is_later = (score < last_score) | ((score == last_score) & (tokens > last_token))
        is_better = is_later & (score > bests)
        bests, winners = tl.where(is_better, score, bests), tl.where(is_better, tokens, winners)
    best = tl.max(bests, 0)
    return best, tl.min(tl.where(bests == best, winners, VOCAB), 0)


@triton.jit
def _filter_and_add_noise(scores, noisy, draw, top, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Write each score less `top`, plus its noise, or -inf if a filter drops the token."""
    temperature, top_k = tl.load(draw).to(tl.float32), tl.load(draw + 1).to(tl.float32)
    top_p, log_min_p = tl.load(draw + 2).to(tl.float32), tl.load(draw + 3).to(tl.float32)
    offset = tl.load(draw + 4).to(tl.int32).to(tl.uint32, bitcast=True)
    multiplier = tl.load(draw + 5).to(tl.int32).to(tl.uint32, bitcast=True)
    floor = tl.full([], LOWEST, tl.float32)
    if top_k > 0:
        floor = _bisect(scores, floor, top, top_k, 0.0, VOCAB, BLOCK)
    if top_p < 1:  # a share of what top-k leaves
        total, _, _ = _split(scores, floor, top, 1 / temperature, VOCAB, BLOCK)
        floor = _bisect(scores, floor, top, top_p * total, 1 / temperature, VOCAB, BLOCK)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        score = tl.load(scores + tokens, tokens < VOCAB, -INFINITY)
        bits = _mix((_mix(tokens.to(tl.uint32)) ^ offset) * multiplier)
        gumbel = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
        is_kept = (score >= floor) & (score - top >= log_min_p * temperature)
        tl.store(noisy + tokens, tl.where(is_kept, gumbel * temperature + (score - top), -INFINITY), tokens < VOCAB)


@triton.jit
def _bisect(scores, low, top, wanted, sharpness, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest score such that the tokens at or over it weigh `wanted`, or `low` if none does. Nothing is sorted.

    Each step moves a bound onto a score of the row, so the search ends when the bounds meet, at the exact answer.
    """
    high = top
    while low < high:
        middle = low / 2 + high / 2
        weight, lowest_over, highest_under = _split(
            scores, tl.where(middle > low, middle, high), top, sharpness, VOCAB, BLOCK
        )
        low, high = tl.where(weight >= wanted, lowest_over, low), tl.where(weight >= wanted, high, highest_under)
    return low


@triton.jit
def _split(scores, pivot, top, sharpness, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the scores at or over `pivot`, the lowest of those, and the highest of the others.

    A score weighs exp(sharpness * (score - top)), so a sharpness of 0 counts them.
    """
    weights = tl.zeros([BLOCK], tl.float32)
    lowest, highest = tl.full([BLOCK], INFINITY, tl.float32), tl.full([BLOCK], -INFINITY, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        score = tl.load(scores + tokens, tokens < VOCAB, -INFINITY)
        is_over = score >= pivot
        weights += tl.where(is_over, tl.exp((tl.maximum(score, LOWEST) - top) * sharpness), 0.0)
        lowest = tl.minimum(lowest, tl.where(is_over, score, INFINITY))
        highest = tl.maximum(highest, tl.where(score < pivot, score, -INFINITY))
    return tl.sum(weights, 0), tl.min(lowest, 0), tl.max(highest, 0)


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
