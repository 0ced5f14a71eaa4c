"""Adding a row's Gumbel noise and finding its winner, in one pass over the scores. `sampling/noise.py` defines it."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


def draw(
    scores: torch.Tensor, tops: torch.Tensor, temperatures: torch.Tensor, floors: torch.Tensor, keys: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The noisy scores less each row's top, with -inf under its floor, and the winners. `keys` is int32 [rows, 2]."""
    num_rows, vocab_size = scores.shape
    num_blocks = triton.cdiv(vocab_size, BLOCK)
    noisy, bests = torch.empty_like(scores), scores.new_empty(num_rows, num_blocks)
    winners = torch.empty_like(bests, dtype=torch.int64)
    _draw[num_rows, num_blocks](scores, tops, temperatures, floors, keys, noisy, bests, winners, vocab_size, BLOCK)
    return noisy, winners.gather(1, bests.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _draw(scores, tops, temperatures, floors, keys, noisy, bests, winners, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(scores + row * VOCAB + tokens, tokens < VOCAB, -float("inf")) - tl.load(tops + row)
    offset = tl.load(keys + 2 * row).to(tl.uint32, bitcast=True)
    multiplier = tl.load(keys + 2 * row + 1).to(tl.uint32, bitcast=True)
    bits = _mix((_mix(tokens.to(tl.uint32)) ^ offset) * multiplier)
    gumbel = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
    temperature = tl.load(temperatures + row)
    is_dropped = tl.div_rn(score, tl.where(temperature == 0, 1.0, temperature)) < tl.load(floors + row)
    score = tl.where(is_dropped, -float("inf"), gumbel * temperature + score)
    tl.store(noisy + row * VOCAB + tokens, score, tokens < VOCAB)
    best, winner = tl.max(score, 0, return_indices=True)
    tl.store(bests + row * tl.num_programs(1) + block, best)
    tl.store(winners + row * tl.num_programs(1) + block, block * BLOCK + winner)
