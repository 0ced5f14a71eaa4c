"""Sampling on a GPU in two steps that never wait for the device: `penalise`, then `choose`.

Each is defined here in plain torch. Its Triton kernel takes its place once it has given the same results in a trial.
"""

import functools
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from specdec_core.sampling import noise

logger = logging.getLogger(__name__)

IN_PROMPT = 1 << 30  # added to the count of a token that is in the prompt
SORTED_SCORES = 1 << 22  # that plain torch takes at once, which bounds its memory
TRIAL_VOCAB_SIZE = 4200  # more than one block of each kernel
TRIAL_FILTERS = ((0, 0, 0, 0), (1, 0, 1, -math.inf), (0.7, 40, 1, -math.inf), (1.5, 0, 0.5, -math.inf), (2, 9, 0.8, -1))


def penalise(
    scores: torch.Tensor, counts: torch.Tensor, slots: torch.Tensor, guesses: torch.Tensor, penalties: torch.Tensor
) -> None:
    """Apply each row's repetition, frequency and presence penalty to contiguous `scores`, in place.

    `counts` is int32 [slots, vocab_size]: how often each token is in a sequence's output, plus any `IN_PROMPT`.
    `slots` gives each row's sequence, or -1 for a row with no penalty. `guesses` is [rows, any], padded with -1: more
    output tokens that precede the row. `penalties` is float32 [rows, 3].
    """
    has_penalty = (slots >= 0)[:, None]
    seen = counts[slots].scatter_add_(1, guesses.clamp(min=0), (guesses >= 0).int()) * has_penalty
    count = seen & (IN_PROMPT - 1)
    repetition, frequency, presence = penalties.split(1, dim=1)
    scores.copy_(torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores))
    scores -= frequency * count + presence * (count > 0)


def choose(scores: torch.Tensor, draws: torch.Tensor | None, num_ranks: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's best tokens after its filters and its noise, and their confidences, as [rows, max(1, num_ranks)].

    `draws` is contiguous float64 [rows, 6]: temperature, top-k (0 for none), top-p, the logarithm of min-p, and the two
    words of the noise's key. A temperature of 0 is greedy, and None makes all rows so. A confidence is the softmax of
    the noisy scores. Where it is 0 the row has run out of tokens, and the id means nothing.
    """
    step, token_ids, confidences = max(1, SORTED_SCORES // scores.shape[1]), [], []
    for start in range(0, len(scores), step):
        rows = slice(start, start + step)
        noisy = scores[rows] if draws is None else _filter_and_add_noise(scores[rows], draws[rows])
        winners = noisy.max(1, keepdim=True).indices  # unlike `topk`, this settles a tie for the lowest id
        others = noisy.scatter(1, winners, -math.inf).topk(max(0, num_ranks - 1))
        token_ids.append(torch.cat([winners, others.indices], dim=1))
        best = torch.cat([noisy.gather(1, winners), others.values], dim=1)
        confidences.append((best - noisy.logsumexp(1, keepdim=True)).exp())
    return torch.cat(token_ids), torch.cat(confidences)


def _filter_and_add_noise(scores: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    temperature, top_k, top_p, log_min_p = draws[:, :4].float().split(1, dim=1)
    scores = scores - scores.amax(1, keepdim=True)
    ranked, last = scores.sort(descending=True).values, scores.shape[1] - 1
    floor = ranked.gather(1, torch.where(top_k > 0, top_k.long() - 1, last).clamp_(max=last))
    mass = (ranked / temperature).exp_().masked_fill_(ranked < floor, 0).cumsum(1)  # top-p shares what top-k leaves
    nucleus_floor = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp_(max=last))
    floor = torch.where(top_p < 1, nucleus_floor, floor).maximum(log_min_p * temperature)
    noisy = noise.gumbel(draws[:, 4:].int(), last + 1).mul_(temperature).add_(scores)
    return noisy.masked_fill_((scores < floor) & (temperature > 0), -math.inf)


class Kernels(NamedTuple):
    penalise: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]
    choose: Callable[[torch.Tensor, torch.Tensor | None, int], tuple[torch.Tensor, torch.Tensor]]


IN_TORCH = Kernels(penalise, choose)


@functools.cache
def kernels(device: torch.device) -> Kernels:
    """The Triton kernels on a GPU where they pass their trial, and else plain torch."""
    return _in_triton() if device.type == "cuda" and not fault(device) else IN_TORCH


@functools.cache
def fault(device: torch.device) -> str | None:
    """A note for the operator, unless the Triton kernels agree with plain torch on this device."""
    try:
        torch.testing.assert_close(_trial(_in_triton(), device), _trial(IN_TORCH, device), rtol=1e-3, atol=1e-4)
    except Exception as error:  # Triton raises many kinds
        logger.debug("The sampling kernels failed their trial", exc_info=True)
        return f"The fast kernel for sampling is off: {type(error).__name__}."
    return None


def _in_triton() -> Kernels:
    from specdec_core.backends.cuda import sampling

    return Kernels(sampling.penalise, sampling.choose)


def _trial(tried: Kernels, device: torch.device) -> list[torch.Tensor]:
    generator, num_rows = torch.Generator().manual_seed(0), len(TRIAL_FILTERS)
    scores = torch.randn(num_rows, TRIAL_VOCAB_SIZE, generator=generator).to(device)
    counts = torch.randint(3, (2, TRIAL_VOCAB_SIZE), generator=generator, dtype=torch.int32)
    counts[:, ::3] += IN_PROMPT
    slots, guesses = torch.arange(num_rows) % 3 - 1, torch.tensor([[5, 5, -1]] * num_rows)
    penalties = torch.tensor([[1.1, 0.2, 0.3]] * num_rows)
    tried.penalise(scores, *(each.to(device) for each in (counts, slots, guesses, penalties)))
    draws = [(*filters, *noise.position_key(0, 0, row)) for row, filters in enumerate(TRIAL_FILTERS)]
    sampled = tried.choose(scores, torch.tensor(draws, dtype=torch.float64, device=device), 3)
    return [scores, *sampled, *tried.choose(scores, None, 1)]
