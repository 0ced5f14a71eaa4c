"""The common acceptance ladder, for comparison. It knows nothing of costs, and never leaves depth 0."""

from specdec_core.control.interface import DraftOutcome

NUM_WARM_UP_ROUNDS = 3
WARM_UP_DEPTH = 5
NEWEST_ROUND_WEIGHT = 0.3  # in the moving average of acceptance
DEPTH_BY_ACCEPTANCE = ((0.75, 8), (0.5, 5), (0.3, 2), (0.0, 0))  # (least average, depth)


class Ladder:
    """The depth of one request."""

    def __init__(self) -> None:
        self._average = 0.0
        self._num_rounds = 0

    @property
    def depth(self) -> int:
        if self._num_rounds < NUM_WARM_UP_ROUNDS:
            return WARM_UP_DEPTH
        return next(depth for least, depth in DEPTH_BY_ACCEPTANCE if self._average >= least)

    def add(self, outcome: DraftOutcome) -> None:
        if outcome.was_verified:
            weight = NEWEST_ROUND_WEIGHT if self._num_rounds else 1.0
            self._average += weight * (outcome.num_accepted / outcome.num_checked - self._average)
            self._num_rounds += 1
