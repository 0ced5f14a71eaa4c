"""What the estimates predict for a batch of typical sequences."""

import numpy as np

from specdec_core.control.acceptance import first_cell, sigmoid
from specdec_core.control.allocation import Allocation, RoundCosts
from specdec_core.control.estimates import NGRAM, Estimates
from specdec_core.control.interface import Candidate, Offer
from specdec_core.control.planner import CATCH_UP_PAYBACK_TOKENS, NUM_PLANNED_POSITIONS, RoundPlanner, Row
from specdec_core.settings import DrafterName, SpeculationSettings

TYPICAL_MATCH_LENGTH = 4


class Forecast:
    def __init__(
        self,
        estimates: Estimates,
        settings: SpeculationSettings,
        num_sequences: int,
        context_length: int,
        num_remaining: int = CATCH_UP_PAYBACK_TOKENS,
    ) -> None:
        self._estimates = estimates
        self._settings = settings
        self._num_sequences = max(num_sequences, 1)
        self._context_length = context_length
        self._num_remaining = num_remaining
        self._max_depth = max(NUM_PLANNED_POSITIONS, settings.min_depth)
        self.costs = RoundCosts(estimates, self._num_sequences, context_length, self._max_depth)

    def plan(self, drafter: DrafterName) -> tuple[int, float]:
        """The largest depth that the planner would give with this drafter alone, and the tokens a second to expect."""
        is_off = self._settings.max_depth == 0
        depths = np.zeros(self._num_sequences, dtype=int) if is_off else self._best(drafter, num_behind=0).depths
        return int(depths.max()), self._tokens_per_s(drafter, depths)

    def would_use(self, drafter: DrafterName, num_pending_tokens: int, min_speedup: float = 1.0) -> bool:
        """Whether the service's policy would draft with it, counting the cost of prefilling each sequence."""
        settings = self._settings
        if not allows(settings, drafter) or settings.max_depth == 0:
            return False
        if settings.policy == "fixed":
            return clamp(settings, settings.fixed_depth) > 0
        if settings.policy == "ladder" or settings.min_depth:
            return True
        best = self._best(drafter, num_behind=num_pending_tokens)
        return bool(best.depths.any()) and best.tokens_per_s * self.costs.plain_s >= min_speedup * self._num_sequences

    def tokens_per_s_by_depth(self, drafter: DrafterName) -> np.ndarray:
        """From depth 0, with every sequence at the same depth."""
        depths = range(NUM_PLANNED_POSITIONS + 1)
        return np.array([self._tokens_per_s(drafter, np.full(self._num_sequences, depth)) for depth in depths])

    def chances(self, drafter: DrafterName) -> np.ndarray:
        """By position, given that the earlier positions were accepted."""
        cells = first_cell(_match_length(drafter)) + np.arange(self._max_depth)
        return sigmoid(self._estimates.acceptance(drafter).by_position.log_odds(cells))

    def _best(self, drafter: DrafterName, num_behind: int) -> Allocation:
        max_depth = clamp(self._settings, self._max_depth)
        offers = {drafter: Offer(max_depth=max_depth, num_behind=num_behind, match_length=_match_length(drafter))}
        candidate = Candidate(
            sequence_id="", context_length=self._context_length, num_remaining=self._num_remaining, offers=offers
        )
        row = Row(candidate=candidate, offers=offers, min_depth=self._settings.min_depth)
        return RoundPlanner(self._estimates, [row] * self._num_sequences).best

    def _tokens_per_s(self, drafter: DrafterName, depths: np.ndarray) -> float:
        tokens_by_depth = np.append(1, self.chances(drafter).cumprod()).cumsum()
        costs = self.costs
        call_s = costs.call_s(drafter, int(np.count_nonzero(depths)), depths.max())
        return float(tokens_by_depth[depths].sum() / (costs.plain_s + costs.width_s()[depths.sum()] + call_s))


def allows(settings: SpeculationSettings, drafter: DrafterName) -> bool:
    return settings.drafters is None or drafter in settings.drafters


def clamp(settings: SpeculationSettings, depth: int) -> int:
    depth = max(depth, settings.min_depth)
    return depth if settings.max_depth is None else min(depth, settings.max_depth)


def _match_length(drafter: DrafterName) -> int:
    return TYPICAL_MATCH_LENGTH if drafter == NGRAM else 0
