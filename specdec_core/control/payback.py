"""Decides whether a drafter's catching up on a long text will be repaid before the reply ends."""

from collections import deque

import numpy as np

from specdec_core.control.estimates import Estimates, Source, drafter_of
from specdec_core.control.interface import Candidate
from specdec_core.control.policy import MIN_SPEEDUP

# A gain on long replies does not excuse slowing short ones. These bound the share of its time that a request may lose.
MAX_MEAN_LOSS = 0.012
MAX_RMS_LOSS = 0.035  # which rules out a large loss even where it is unlikely
NUM_UNAIDED_TOKENS = 2  # the first comes from the prefill, and the last round's guesses mostly pass the end
PREFILL_WIDTH = 256  # at which a prompt token's time is read off the cost curve

NUM_REPLIES = 64
REPLY_DECAY = 0.7  # of a reply's weight, for each later one. With less, many short replies pay for one long run
LONG_REPLY = 128  # tokens that are expected to follow where a reply was cut off by its limit
# What is expected with nothing to go by: the tokens still to come, and their weights, which add up to one reply's.
_PRIOR_TOKENS, _PRIOR_WEIGHTS = np.array([3, 12, 40, LONG_REPLY]), np.array([0.05, 0.1, 0.2, 0.65])


class ReplyLengths:
    """Predicts how long a reply will go on, from the latest replies to prompts of a similar length."""

    def __init__(self) -> None:
        self._replies: deque[tuple[int, int]] = deque(maxlen=NUM_REPLIES)  # newest first

    def add(self, num_prompt_tokens: int, length: int, *, reached_limit: bool) -> None:
        if length > 1:  # a prompt that was only scored says nothing
            self._replies.appendleft((num_prompt_tokens, length + LONG_REPLY if reached_limit else length))

    def tokens_left(self, sequence: Candidate) -> tuple[np.ndarray, np.ndarray]:
        """How many tokens may still come, and the chance of each of those counts."""
        if not sequence.can_stop:
            return np.array([sequence.num_remaining]), np.ones(1)
        prompts, lengths = np.array(self._replies).reshape(-1, 2).T
        similarity = np.exp(-(np.log2(prompts / max(sequence.num_prompt_tokens, 1)) ** 2) / 2)
        weights = similarity * REPLY_DECAY ** (similarity.cumsum() - similarity)
        weights[lengths <= sequence.num_generated] = 0
        prior = _PRIOR_TOKENS * max(1, sequence.num_generated / LONG_REPLY)  # what has lasted long will last longer
        tokens, weights = np.append(prior, lengths - sequence.num_generated), np.append(_PRIOR_WEIGHTS, weights)
        return tokens.clip(0, sequence.num_remaining), weights / weights.sum()


def token_s(estimates: Estimates, sequence: Candidate, size: int) -> float:
    """One sequence's share of a plain round."""
    return estimates.verify.at(size, size * sequence.context_length) / size


def spent_s(estimates: Estimates, sequence: Candidate, size: int) -> float:
    """The target's time for a sequence so far, had it decoded plain."""
    prefill_s = estimates.verify.at(PREFILL_WIDTH) / PREFILL_WIDTH
    return sequence.num_prefill_tokens * prefill_s + sequence.num_generated * token_s(estimates, sequence, size)


def repays(
    estimates: Estimates, lengths: ReplyLengths, sequence: Candidate, size: int, source: Source, speedup: float
) -> bool:
    """Whether catching up, then drafting at `speedup`, is expected to save time and is unlikely to lose much."""
    cost_s = sequence.offers[drafter_of(source)].num_behind * estimates.step(source).per_token_s
    tokens, chances = lengths.tokens_left(sequence)
    each_s = token_s(estimates, sequence, size)
    saved_s = np.maximum(tokens - NUM_UNAIDED_TOKENS, 0) * each_s * (1 - MIN_SPEEDUP / speedup) - cost_s
    losses = np.maximum(-saved_s, 0) / (spent_s(estimates, sequence, size) + tokens * each_s - saved_s)
    return bool(chances @ saved_s > 0 and chances @ losses <= MAX_MEAN_LOSS and chances @ losses**2 <= MAX_RMS_LOSS**2)
