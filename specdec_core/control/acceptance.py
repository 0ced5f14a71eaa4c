"""How likely a drafted token is to be accepted, given that those before it were."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from specdec_core.control.arrays import Vector
from specdec_core.control.interface import DraftOutcome, DraftTokens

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
        self._rates: np.ndarray | None = None  # until the counts change

    def rates(self) -> np.ndarray:
        if self._rates is None:
            expected_hits = NUM_PRIOR_TRIALS * sigmoid(self.prior + self.shift)
            self._rates = (self.hits + expected_hits) / (self.trials + NUM_PRIOR_TRIALS)
        return self._rates

    def add(self, cells: Sequence[int] | np.ndarray, are_hits: Sequence[bool]) -> None:
        """Count one trial in each of these cells."""
        if are_hits:
            size, cells = len(self.trials), np.minimum(cells, len(self.trials) - 1)
            self.trials += np.bincount(cells, minlength=size)
            self.hits += np.bincount(cells, are_hits, minlength=size)
            self._rates = None

    def refit(self, elapsed_s: float) -> None:
        """Fade the trials, and shift the prior by the odds of the hits that came over those of the hits it expects."""
        kept = max(math.exp(-elapsed_s / TRIAL_DECAY_S), NUM_KEPT_TRIALS / max(self.trials.sum(), NUM_KEPT_TRIALS))
        self.hits *= kept
        self.trials *= kept
        chances = sigmoid(self.prior)
        prior_hits = NUM_PRIOR_TRIALS * chances.mean()
        came = self.hits.sum() + prior_hits
        expected = self.trials @ chances + prior_hits
        total = self.trials.sum() + NUM_PRIOR_TRIALS
        self.shift = math.log(came / (total - came) * (total - expected) / expected)
        self._rates = None


@dataclass(eq=False)
class Acceptance:
    """One drafter's acceptance rates."""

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

    def add(self, outcomes: Sequence[DraftOutcome]) -> None:
        """Count some outcomes, all of this drafter."""
        positions: list[int] = []
        are_hits: list[bool] = []
        confidences: list[float] = []
        parts, are_seconds_right = [], []
        for each in outcomes:
            num_tried, first = each.num_tried, max(each.match_length - 1, 0)
            positions += range(first, first + num_tried)
            are_hits += [True] * each.num_accepted + [False] * (num_tried - each.num_accepted)
            confidences += each.confidences[:num_tried]
            if each.second_confidence and each.confidences:
                parts.append(each.second_confidence / max(1 - confidences[-1], 1e-9))
                are_seconds_right.append(each.is_second_right)
        self.by_position.add(positions, are_hits)
        if confidences and len(confidences) == len(are_hits):
            self.by_confidence.add(CONFIDENCE_EDGES.searchsorted(confidences), are_hits)
            surplus = (np.log(np.maximum(confidences, 1e-9)) - self.mean_log_confidence).sum()
            self.mean_log_confidence += float(surplus / self.by_confidence.trials.sum())
            self.second_choices.add(CONFIDENCE_EDGES.searchsorted(parts), are_seconds_right)

    def chances(self, depth: int, match_length: int = 0) -> np.ndarray:
        """The acceptance rate at each position of a draft that is yet to be made."""
        return self.by_position.rates().take(max(match_length - 1, 0) + np.arange(depth), mode="clip")

    def gains_of(self, drafts: Sequence[DraftTokens], depth: int) -> np.ndarray:
        """[drafts, 2, depth]: the chance that each token is accepted, and that its second choice is instead."""
        padding = [0.0] * depth
        rows = [[*row, *padding][:depth] for draft in drafts for row in (draft.confidences, draft.second_confidences)]
        confidences, seconds = np.array(rows).reshape(-1, 2, depth).swapaxes(0, 1)
        chances = self.by_confidence.rates()[CONFIDENCE_EDGES.searchsorted(confidences)]
        runs = np.where(confidences > 0, chances, 0).cumprod(axis=1)
        parts = seconds / np.maximum(1 - confidences, 1e-9)
        odds = (1 - chances) / chances * self.second_choices.rates()[CONFIDENCE_EDGES.searchsorted(parts)]
        return np.stack([runs, np.where(seconds > 0, runs * np.minimum(odds, 1), 0)], axis=1)

    def confidence_for(self, chance: float) -> float:
        """The product of the drafter's own confidences at which a run has about this real chance."""
        trials = self.by_confidence.trials
        log_chance = float(trials @ np.log(self.by_confidence.rates()))
        exponent = (self.mean_log_confidence * float(trials.sum()) - 1) / (log_chance - 1)  # 1 before any trial
        return min(chance, 1.0) ** max(exponent, 0.5)  # a drafter that is always sure must not stop at 0.99
