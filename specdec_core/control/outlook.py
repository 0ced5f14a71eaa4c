"""What the estimates predict for a batch of typical sequences."""

import numpy as np

from specdec_core.control.acceptance import first_cell, sigmoid
from specdec_core.control.allocation import Prices
from specdec_core.control.estimates import FREE, Estimates
from specdec_core.control.interface import Candidate, Offer
from specdec_core.control.planner import LOOKAHEAD, PAYBACK_TOKENS, RoundPlanner, Row
from specdec_core.settings import DrafterName, SpeculationSettings

TYPICAL_MATCH_LENGTH = 4


class Outlook:
    def __init__(
        self, estimates: Estimates, settings: SpeculationSettings, num_sequences: int, context_length: int
    ) -> None:
        self._estimates = estimates
        self._settings = settings
        self._num_sequences = max(num_sequences, 1)
        self._context_length = context_length
        self.prices = Prices(estimates, self._num_sequences, context_length, LOOKAHEAD)

    def plan(self, drafter: DrafterName, num_behind: int = 0) -> tuple[int, float]:
        """The largest depth that the planner would give with this drafter alone, and the tokens a second it expects."""
        settings = self._settings
        max_depth = max(LOOKAHEAD, settings.min_depth) if settings.max_depth is None else settings.max_depth
        offers = {drafter: Offer(max_depth=max_depth, num_behind=num_behind, match_length=_match_length(drafter))}
        candidate = Candidate(
            sequence_id="", context_length=self._context_length, num_remaining=PAYBACK_TOKENS, offers=offers
        )
        row = Row(candidate=candidate, offers=offers, min_depth=settings.min_depth)
        best = RoundPlanner(self._estimates, [row] * self._num_sequences).best
        return int(best.depths.max()), best.tokens_per_s

    def would_use(self, drafter: DrafterName) -> bool:
        """Whether the service's policy would draft with it, the cost of reading the prompts included."""
        settings = self._settings
        if not allows(settings, drafter) or settings.max_depth == 0:
            return False
        if settings.policy == "fixed":
            return max(settings.fixed_depth, settings.min_depth) > 0
        return settings.policy == "ladder" or self.plan(drafter, num_behind=self._context_length)[0] > 0

    def tokens_per_s_by_depth(self, drafter: DrafterName) -> np.ndarray:
        """From depth 0, with every sequence at the same depth."""
        depths = np.arange(LOOKAHEAD + 1)
        cells = first_cell(_match_length(drafter)) + depths[:-1]
        gains = sigmoid(self._estimates.acceptance(drafter).by_position.log_odds(cells)).cumprod()
        prices, size = self.prices, self._num_sequences
        seconds = prices.plain_s + prices.width_s()[size * depths] + prices.call_s(drafter, size, depths)
        return size * np.append(1, gains).cumsum() / seconds


def allows(settings: SpeculationSettings, drafter: DrafterName) -> bool:
    return settings.drafters is None or drafter in settings.drafters


def _match_length(drafter: DrafterName) -> int:
    return TYPICAL_MATCH_LENGTH if drafter == FREE else 0
