"""How likely a drafted token is to be accepted, given that those before it were."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specdec_core.control.interface import Outcome
from specdec_core.settings import DrafterName

NUM_POSITIONS = 16  # later positions, and longer matches, share the last rate
CONFIDENCE_EDGES = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97])

PAIR_LOG_ODDS_VARIANCE = 0.5  # between pairs of models; with more, two early misses switch a good drafter off
NUM_PRIOR_TRIALS = 12.0  # the weight of its table in each rate; with less, one miss bans a position
TRIAL_DECAY_S = 30.0  # of the target's working time; with more, depth lags behind a change of text
MAX_KEPT_TRIALS = 2000.0  # or a busy target follows a change of text more slowly than a quiet one
MIN_KEPT_TRIALS = 30.0  # decay stops here, or a useless drafter looks untried again and is paid for again
# Between requests: around a pooled 72%, most lie between 55% and 85%. With less, a hard request drafts too deep.
REQUEST_LOG_ODDS_VARIANCE = 0.35
REQUEST_DECAY_PER_ROUND = 0.98  # or one hard passage switches drafting off for the rest of its request


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


def logit(chances: np.ndarray) -> np.ndarray:
    return np.log(chances / (1 - chances))


@dataclass
class RateTable:
    """Acceptance rates by position, match length or confidence.

    Each rate is pulled towards a prior, and one `shift` fitted to all trials moves that prior. So a rate with few
    trials follows the others.
    """

    prior: np.ndarray  # log-odds
    hits: np.ndarray
    trials: np.ndarray
    shift: float = 0.0

    @classmethod
    def guess(cls, rates: np.ndarray) -> "RateTable":
        return cls(logit(rates), np.zeros(len(rates)), np.zeros(len(rates)))

    def __post_init__(self) -> None:
        if not self.prior.shape == self.hits.shape == self.trials.shape or np.any(
            self.hits.clip(0, self.trials) != self.hits
        ):
            raise ValueError("an acceptance table does not add up")

    def rates(self) -> np.ndarray:
        return (self.hits + NUM_PRIOR_TRIALS * sigmoid(self.prior + self.shift)) / (self.trials + NUM_PRIOR_TRIALS)

    def log_odds(self, cells: np.ndarray) -> np.ndarray:
        return logit(self.rates()).take(cells, mode="clip")

    def add(self, cells: np.ndarray, num_accepted: int) -> None:
        """Count a run of trials, of which the first `num_accepted` succeeded."""
        cells = np.minimum(cells, len(self.prior) - 1)
        np.add.at(self.trials, cells, 1)
        np.add.at(self.hits, cells[:num_accepted], 1)
        # One Newton step towards the likeliest shift. Clipped, it cannot overshoot.
        slope = self.hits.sum() - self.trials @ sigmoid(self.prior + self.shift) - self.shift / PAIR_LOG_ODDS_VARIANCE
        self.shift += min(max(float(slope) * self.shift_variance(), -1.0), 1.0)

    def shift_variance(self) -> float:
        chances = sigmoid(self.prior + self.shift)
        return 1 / (float(self.trials @ (chances * (1 - chances))) + 1 / PAIR_LOG_ODDS_VARIANCE)

    def age(self, elapsed_s: float) -> None:
        total = self.trials.sum()
        if total > MIN_KEPT_TRIALS:
            kept = min(max(math.exp(-elapsed_s / TRIAL_DECAY_S), MIN_KEPT_TRIALS / total), MAX_KEPT_TRIALS / total)
            self.hits *= kept
            self.trials *= kept


@dataclass
class Acceptance:
    """One drafter's acceptance, pooled over requests."""

    by_position: RateTable  # for n-gram lookup, by match length: each accepted token makes the match one longer
    by_confidence: RateTable
    mean_log_confidence: float = 0.0  # over the trials of `by_confidence`

    @classmethod
    def guess(cls, drafter: DrafterName) -> "Acceptance":
        lengths = np.arange(1, NUM_POSITIONS + 1)
        by_position = lengths / (lengths + 3.0) if drafter == "ngram" else np.full(NUM_POSITIONS, 0.7)
        confidences = (np.append(0, CONFIDENCE_EDGES) + np.append(CONFIDENCE_EDGES, 1)) / 2
        return cls(RateTable.guess(by_position), RateTable.guess(0.1 + 0.88 * confidences))

    def add(self, outcome: Outcome) -> None:
        self.by_position.add(position_cells(outcome), outcome.num_accepted)
        if confidences := tried_confidences(outcome):
            self.by_confidence.add(confidence_cells(confidences), outcome.num_accepted)
            deviations = np.log(np.fmax(confidences, 1e-9)) - self.mean_log_confidence
            self.mean_log_confidence += float(deviations.sum() / self.by_confidence.trials.sum())

    def age(self, elapsed_s: float) -> None:
        self.by_position.age(elapsed_s)
        self.by_confidence.age(elapsed_s)

    def confidence_for(self, chance: float) -> float:
        """The product of the drafter's own confidences at which a run has about this real chance."""
        trials = self.by_confidence.trials
        log_chance = float(trials @ np.log(self.by_confidence.rates()))
        exponent = (self.mean_log_confidence * float(trials.sum()) - 1) / (log_chance - 1)  # 1 before any trial
        return min(chance, 1.0) ** max(exponent, 0.5)  # a drafter that is always sure must not stop at 0.99


@dataclass(slots=True)
class RequestOffset:
    """How far one request lies from a pooled table, in log-odds. It starts at the pool and moves with evidence."""

    shift: float = 0.0
    variance: float = REQUEST_LOG_ODDS_VARIANCE

    def add(self, pooled_log_odds: np.ndarray, num_accepted: int) -> None:
        chances = sigmoid(pooled_log_odds + self.shift)
        self.variance = 1 / (1 / self.variance + float(chances @ (1 - chances)))
        self.shift += self.variance * (num_accepted - float(chances.sum()))

    def age(self) -> None:
        self.shift *= REQUEST_DECAY_PER_ROUND
        self.variance += (1 - REQUEST_DECAY_PER_ROUND**2) * (REQUEST_LOG_ODDS_VARIANCE - self.variance)


class RequestAcceptance:
    """One drafter's acceptance on one request."""

    def __init__(self) -> None:
        self.by_position = RequestOffset()
        self.by_confidence = RequestOffset()
        self.last_run = 0  # tokens accepted from its last draft

    def add(self, pooled: Acceptance, outcome: Outcome) -> None:
        self.last_run = outcome.num_accepted
        self.by_position.add(pooled.by_position.log_odds(position_cells(outcome)), outcome.num_accepted)
        if confidences := tried_confidences(outcome):
            self.by_confidence.add(pooled.by_confidence.log_odds(confidence_cells(confidences)), outcome.num_accepted)

    def age(self) -> None:
        self.by_position.age()
        self.by_confidence.age()


def first_cell(match_length: int) -> int:
    return max(match_length - 1, 0)


def position_cells(outcome: Outcome) -> np.ndarray:
    return first_cell(outcome.match_length) + np.arange(_num_tried(outcome))


def confidence_cells(confidences: Sequence[float]) -> np.ndarray:
    return np.searchsorted(CONFIDENCE_EDGES, confidences)


def tried_confidences(outcome: Outcome) -> Sequence[float]:
    return outcome.confidences[: _num_tried(outcome)]


def _num_tried(outcome: Outcome) -> int:
    """Tokens after the first rejection were built on a wrong prefix, and say nothing of their positions."""
    return min(outcome.num_accepted + 1, outcome.num_checked)
