"""Shares out a round's width: rank every token that could be drafted, likeliest first, and find where to cut."""

from dataclasses import dataclass, replace

import numpy as np

from specdec_core.control.estimates import NGRAM, REMOTE, Estimates
from specdec_core.settings import DrafterName

# Of a plain round, added to the cost of each call to a drafter. Without it, noise in the estimates passes for a gain.
CALL_OVERHEAD_SHARE = 0.02


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    """What could be drafted for a batch: a row for each sequence, a column for each position."""

    drafters: np.ndarray  # [rows], names
    gains: np.ndarray  # [rows, positions], the chance that this token and all before it are accepted; 0 if not on offer
    min_depths: np.ndarray  # [rows], drafted whether they pay or not
    catch_up_s: np.ndarray  # [rows], this round's share of the drafter's catching up

    def within(self, num_steps: int) -> "DraftOptions":
        """Without the tokens for which a drafter would have to take more steps."""
        limits = np.where(self.drafters == NGRAM, self.gains.shape[1], np.maximum(self.min_depths, num_steps))
        return replace(self, gains=self.gains * np.greater.outer(limits, np.arange(self.gains.shape[1])))


class RoundCosts:
    """What drafting adds to the time of one round."""

    def __init__(
        self,
        estimates: Estimates,
        num_sequences: int,
        context_length: float,
        max_depth: int,
        num_prefill_tokens: int = 0,
    ) -> None:
        curve = estimates.verify
        self._estimates = estimates
        self.num_sequences = num_sequences
        self.plain_s = float(curve.seconds(num_sequences, num_sequences * context_length))
        # The arrays below are indexed by the number of drafted tokens in the forward.
        num_tokens = np.arange(num_sequences * max_depth + 1)
        widths = num_sequences + num_prefill_tokens + num_tokens
        self._forward_s = curve.seconds(widths)
        self._attention_s = curve.per_token_s * context_length * num_tokens
        self.width_cost_sd = curve.relative_sd(widths, base_size=widths[0])

    def width_s(self, discount_sd: float = 0.0) -> np.ndarray:
        """The cost of verifying 0, 1, 2... drafted tokens, less `discount_sd` standard deviations."""
        seconds = self._forward_s * np.exp(-discount_sd * self.width_cost_sd)
        # A wider forward can be faster than a narrower one, but counting on that would reward useless tokens.
        return np.maximum(seconds - seconds[0], 0) + self._attention_s

    def call_s(self, drafter: DrafterName, num_sequences: np.ndarray | int, num_steps: np.ndarray) -> np.ndarray:
        """The cost of one call to a drafter, catching up aside."""
        if drafter == NGRAM:
            return np.zeros(np.shape(num_steps))
        fixed_s = CALL_OVERHEAD_SHARE * self.plain_s + (self._estimates.link.seconds if drafter == REMOTE else 0.0)
        step_s = self._estimates.step(drafter).seconds(np.maximum(num_sequences, 1))
        return (num_steps > 0) * fixed_s + num_steps * step_s


@dataclass(frozen=True, kw_only=True)
class Allocation:
    options: DraftOptions
    depths: np.ndarray  # [rows]
    tokens_per_s: float

    @property
    def num_steps(self) -> int:
        return int(self.depths[self.options.drafters != NGRAM].max(initial=0))


class TokenRanking:
    """Index k of each array describes the round that drafts the k best-ranked tokens.

    The cost of width may jump anywhere, so every cut is tried. That finds a gain beyond a jump, and a deep
    draft that pays where a shallow one does not.
    """

    def __init__(
        self, options: DraftOptions, costs: RoundCosts, *, discount_sd: float = 0.0, is_drafted: bool = False
    ) -> None:
        rows, positions = np.nonzero(options.gains)
        gains = options.gains[rows, positions]
        is_forced = positions < options.min_depths[rows]
        # Gains never rise along a row and the sort is stable, so each cut takes a prefix of each row.
        order = np.argsort(-(gains + is_forced), kind="stable")
        self._options = options
        self._rows = rows[order]
        self._num_forced = int(is_forced.sum())
        self._plain_s = costs.plain_s
        self._tokens = costs.num_sequences + np.concatenate([[0], gains[order].cumsum()])
        self._extra_s = costs.width_s(discount_sd)[: len(rows) + 1]
        if not is_drafted:
            self._extra_s[1:] += self._drafting_s(positions[order], costs)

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
            options=self._options,
            depths=np.bincount(self._rows[:cut], minlength=len(self._options.gains)),
            tokens_per_s=float(self._tokens[cut] / (self._plain_s + self._extra_s[cut])),
        )

    def _drafting_s(self, positions: np.ndarray, costs: RoundCosts) -> np.ndarray:
        is_first = positions == 0
        seconds = (self._options.catch_up_s[self._rows] * is_first).cumsum()
        drafters = self._options.drafters[self._rows]
        for drafter in sorted(set(self._options.drafters.tolist()) - {NGRAM}):
            is_own = drafters == drafter
            num_steps = np.maximum.accumulate((positions + 1) * is_own)
            seconds += costs.call_s(drafter, (is_first & is_own).cumsum(), num_steps)
        return seconds
