"""Shares out a round's width: line up every token that could be drafted, likeliest first, and find where to cut."""

from dataclasses import dataclass

import numpy as np

from specdec_core.control.estimates import FREE, REMOTE, Estimates
from specdec_core.settings import DrafterName

# Each call to a drafter is charged this share of a plain round on top, so that noise in the estimates cannot pass for
# a gain.
CALL_TOLL = 0.02


@dataclass(frozen=True, kw_only=True)
class Prospects:
    """What could be drafted for a batch: a row for each sequence, a column for each position."""

    drafters: np.ndarray  # [rows], names
    gains: np.ndarray  # [rows, positions], the chance that this token and all before it are accepted; 0 if not on offer
    min_depths: np.ndarray  # [rows], drafted whether they pay or not
    catch_up_s: np.ndarray  # [rows], this round's share of the drafter's catching up


class Prices:
    """What drafting adds to the time of one round."""

    def __init__(
        self, estimates: Estimates, num_sequences: int, context_length: float, num_prefill_tokens: int = 0
    ) -> None:
        self.estimates = estimates
        self.num_sequences = num_sequences
        self.plain_s = float(estimates.verify.seconds(num_sequences, num_sequences * context_length))
        self._context_length = context_length
        self._base_width = num_sequences + num_prefill_tokens
        self._base_s = float(estimates.verify.seconds(self._base_width))

    def width_s(self, num_tokens: np.ndarray, optimism: float = 0.0) -> np.ndarray:
        """The cost of verifying this many more tokens, less `optimism` standard deviations."""
        curve, widths = self.estimates.verify, self._base_width + num_tokens
        seconds = curve.seconds(widths)
        if optimism:
            seconds = seconds * np.exp(-optimism * curve.doubt(widths, self._base_width))
        # A wider forward can be faster than a narrower one, but counting on that would reward useless tokens.
        return np.maximum(seconds - self._base_s, 0) + curve.per_token_s * self._context_length * num_tokens

    def call_s(self, drafter: DrafterName, num_sequences: np.ndarray | int, num_steps: np.ndarray) -> np.ndarray:
        """The cost of one call to a drafter, catching up aside."""
        if drafter == FREE:
            return np.zeros(np.shape(num_steps))
        fixed_s = CALL_TOLL * self.plain_s + (self.estimates.link.seconds if drafter == REMOTE else 0.0)
        step_s = self.estimates.step(drafter).seconds(np.maximum(num_sequences, 1))
        return (num_steps > 0) * fixed_s + num_steps * step_s


@dataclass(frozen=True, kw_only=True)
class Allocation:
    prospects: Prospects
    depths: np.ndarray  # [rows]
    tokens_per_s: float
    extra_s: float  # over a plain round


class Lineup:
    """Index k of each array describes the round that drafts the first k tokens in line.

    The cost of width has no shape to rely on, so every cut is tried. That finds the far side of a step, and a deep
    draft that pays where a shallow one does not.
    """

    def __init__(
        self, prospects: Prospects, prices: Prices, *, optimism: float = 0.0, is_drafted: bool = False
    ) -> None:
        rows, positions = np.nonzero(prospects.gains)
        gains = prospects.gains[rows, positions]
        is_forced = positions < prospects.min_depths[rows]
        # Gains never rise along a row and the sort is stable, so each cut takes a prefix of each row.
        order = np.argsort(-(gains + is_forced), kind="stable")
        self._prospects = prospects
        self._rows = rows[order]
        self._num_forced = int(is_forced.sum())
        self._plain_s = prices.plain_s
        self._tokens = prices.num_sequences + np.concatenate([[0], gains[order].cumsum()])
        self._extra_s = prices.width_s(np.arange(len(rows) + 1), optimism)
        if not is_drafted:
            self._extra_s[1:] += self._drafting_s(positions[order], prices)

    def fastest(self, min_tokens: int = 0) -> Allocation:
        """The cut with the most tokens a second."""
        return self._cut(self._tokens / (self._plain_s + self._extra_s), min_tokens)

    def at_rate(self, tokens_per_s: float) -> Allocation:
        """The cut that gains most, when a second spent here would have earned `tokens_per_s` in later rounds."""
        return self._cut(self._tokens - tokens_per_s * self._extra_s, 0)

    def _cut(self, scores: np.ndarray, min_tokens: int) -> Allocation:
        first = max(self._num_forced, min_tokens)
        cut = first + int(scores[first:].argmax())
        return Allocation(
            prospects=self._prospects,
            depths=np.bincount(self._rows[:cut], minlength=len(self._prospects.gains)),
            tokens_per_s=float(self._tokens[cut] / (self._plain_s + self._extra_s[cut])),
            extra_s=float(self._extra_s[cut]),
        )

    def _drafting_s(self, positions: np.ndarray, prices: Prices) -> np.ndarray:
        is_first = positions == 0
        seconds = (self._prospects.catch_up_s[self._rows] * is_first).cumsum()
        drafters = self._prospects.drafters[self._rows]
        for drafter in sorted(set(self._prospects.drafters.tolist()) - {FREE}):
            is_own = drafters == drafter
            num_steps = np.maximum.accumulate((positions + 1) * is_own)
            seconds += prices.call_s(drafter, (is_first & is_own).cumsum(), num_steps)
        return seconds
