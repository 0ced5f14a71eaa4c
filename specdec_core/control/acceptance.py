"""How likely a drafted token is to be accepted, given that those before it were."""

import math
from dataclasses import dataclass, field

import numpy as np

from specdec_core.control.arrays import Vector
from specdec_core.control.interface import DraftTokens, Outcome

CONFIDENCE_EDGES = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97])
_CONFIDENCES = (np.append(0, CONFIDENCE_EDGES) + np.append(CONFIDENCE_EDGES, 1)) / 2
_POSITIONS = np.arange(1, 17)  # later positions, and longer matches, share the last rate
_GUESSES = {"ngram": _POSITIONS / (_POSITIONS + 3), "prediction": np.minimum(0.8 + 0.03 * _POSITIONS, 0.98)}

NUM_PRIOR_TRIALS = 12.0  # the weight of a first guess; with less, a few misses switch a good drafter off
TRIAL_DECAY_S = 15.0  # of decoding; without it, depth does not follow a change of text
NUM_KEPT_TRIALS = 18.0  # never fade below these, or a useless drafter drifts back to its first guess and is used again


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


@dataclass
class RateTable:
    """Acceptance rates by position, match length or confidence. A cell with few trials stays near the shifted prior."""

    prior: Vector  # log-odds
    hits: Vector
    trials: Vector
    shift: float = 0.0  # of the whole prior, fitted to all trials

    @classmethod
    def guess(cls, rates: np.ndarray) -> "RateTable":
        return cls(np.log(rates / (1 - rates)), np.zeros(len(rates)), np.zeros(len(rates)))

    def __post_init__(self) -> None:
        if not self.prior.shape == self.hits.shape == self.trials.shape or min(self.hits, default=-1) < 0:
            raise ValueError("an acceptance table does not add up")

    def rates(self) -> np.ndarray:
        return (self.hits + NUM_PRIOR_TRIALS * sigmoid(self.prior + self.shift)) / (self.trials + NUM_PRIOR_TRIALS)

    def add(self, cells: list[int], num_accepted: int) -> None:
        """Count a run of trials, of which the first `num_accepted` succeeded."""
        for index, cell in enumerate(cells):
            self.trials[min(cell, len(self.trials) - 1)] += 1
            self.hits[min(cell, len(self.trials) - 1)] += index < num_accepted

    def refit(self, elapsed_s: float) -> None:
        """Fade the trials, and shift the prior by the odds of the hits that came over those of the hits it expects."""
        kept = max(math.exp(-elapsed_s / TRIAL_DECAY_S), NUM_KEPT_TRIALS / max(self.trials.sum(), NUM_KEPT_TRIALS))
        self.hits *= kept
        self.trials *= kept
        chances = sigmoid(self.prior)
        came = self.hits.sum() + NUM_PRIOR_TRIALS * chances.mean()
        expected, total = (
            self.trials @ chances + NUM_PRIOR_TRIALS * chances.mean(),
            self.trials.sum() + NUM_PRIOR_TRIALS,
        )
        self.shift = math.log(came / (total - came) * (total - expected) / expected)


@dataclass
class Acceptance:
    """One drafter's acceptance, over all requests."""

    by_position: RateTable  # for a lookup, by match length: each accepted token makes the match one longer
    by_confidence: RateTable
    mean_log_confidence: float = 0.0  # over the trials of `by_confidence`
    # Where the first choice was wrong, by the second's part of the remaining confidence.
    second_choices: RateTable = field(default_factory=lambda: RateTable.guess(_CONFIDENCES))

    @classmethod
    def guess(cls, source: str) -> "Acceptance":
        by_position = _GUESSES.get(source, np.full(len(_POSITIONS), 0.7))
        return cls(RateTable.guess(by_position), RateTable.guess(0.1 + 0.88 * _CONFIDENCES))

    @property
    def tables(self) -> tuple[RateTable, ...]:
        return self.by_position, self.by_confidence, self.second_choices

    def add(self, outcome: Outcome) -> None:
        first = max(outcome.match_length - 1, 0)
        self.by_position.add([*range(first, first + outcome.num_tried)], outcome.num_accepted)
        if confidences := outcome.confidences[: outcome.num_tried]:
            self.by_confidence.add(CONFIDENCE_EDGES.searchsorted(confidences).tolist(), outcome.num_accepted)
            surplus = sum(math.log(max(each, 1e-9)) - self.mean_log_confidence for each in confidences)
            self.mean_log_confidence += surplus / float(self.by_confidence.trials.sum())
            if outcome.second_confidence:
                part = outcome.second_confidence / max(1 - confidences[-1], 1e-9)
                self.second_choices.add([int(CONFIDENCE_EDGES.searchsorted(part))], outcome.is_second_right)

    def chances(self, depth: int, match_length: int = 0) -> np.ndarray:
        """The acceptance rate at each position of a draft that is yet to be made."""
        return self.by_position.rates().take(max(match_length - 1, 0) + np.arange(depth), mode="clip")

    def gains_of(self, draft: DraftTokens) -> tuple[np.ndarray, np.ndarray]:
        """The chance that each token is accepted, and that its second choice is instead, by the stated confidences."""
        confidences = np.array(draft.confidences)
        chances = self.by_confidence.rates()[CONFIDENCE_EDGES.searchsorted(confidences)]
        parts = np.array(draft.second_confidences or 0.0) / np.maximum(1 - confidences, 1e-9)
        seconds = (1 - chances) * self.second_choices.rates()[CONFIDENCE_EDGES.searchsorted(parts)] * (parts > 0)
        return chances.cumprod(), chances.cumprod() * np.minimum(seconds / chances, 1)

    def confidence_for(self, chance: float) -> float:
        """The product of the drafter's own confidences at which a run has about this real chance."""
        trials = self.by_confidence.trials
        log_chance = float(trials @ np.log(self.by_confidence.rates()))
        exponent = (self.mean_log_confidence * float(trials.sum()) - 1) / (log_chance - 1)  # 1 before any trial
        return min(chance, 1.0) ** max(exponent, 0.5)  # a drafter that is always sure must not stop at 0.99
