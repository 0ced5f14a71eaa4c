"""Estimates of the time that a forward and a trip over the link take, learnt from noisy timings."""

import bisect
import functools
import math
from dataclasses import dataclass, field
from statistics import fmean, median_low

import numpy as np

from specdec_core.control.arrays import Matrix, Vector

# What a target times at load. The passes change direction so that a drift of the machine does not look like a slope.
_PASS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
CALIBRATION_WIDTHS = (*_PASS, 24, *reversed(_PASS), 32, *_PASS, 1)

# A curve has its own value at each knot. Past 32 they flank the round sizes, where kernels and CUDA graphs have steps.
_ROUND_SIZES = (40, 48, 64, 96, 128, 192, 256, 512)
KNOTS = np.array([*range(1, 34), *(size + side for size in _ROUND_SIZES for side in (0, 1)), 2048, 65536])
_LOG_KNOTS = np.log(KNOTS).tolist()
_LEVEL, _PER_TOKEN, _SHAPE = 0, 1, slice(2, None)  # where the terms lie in a curve's state
# The shape is a random walk along the knots: neighbours are alike, but a step may lie between any two.
_WALK = np.concatenate([[0, 0], 0.08 * np.log(KNOTS) + 0.001 * np.arange(len(KNOTS))])
_PRIOR_COVARIANCE = np.minimum.outer(_WALK, _WALK) + np.diag(np.arange(len(_WALK)) == _PER_TOKEN)

LEVEL_VARIANCE_PER_S = 0.002  # lets the level follow the machine, or a drift is blamed on the size in use
FIRST_SAMPLE_VARIANCE = 1.0  # added to that of the log level while samples are few, since all of them may be slow
STALL_THRESHOLD_SD = 2.0  # a slower sample counts as only this slow, or one stall flips a choice
MAX_STALLS_IN_A_ROW = 3  # more mean that the machine has changed, which clipping them would hide
NUM_LINK_SAMPLES = 5  # their median ignores two stalls, and follows a real change at the third sample
NUM_SWITCH_ROUNDS = 8  # timed after the draft starts or stops running ahead, which alone tells if it slows the target


@functools.lru_cache(maxsize=1024)
def _terms_around(size: int) -> tuple[int, float]:
    """Where in a curve's state the knot below this size lies, and the weight of the knot above."""
    below = min(bisect.bisect_right(_LOG_KNOTS, math.log(size)), len(KNOTS) - 1) - 1
    weight = (math.log(size) - _LOG_KNOTS[below]) / (_LOG_KNOTS[below + 1] - _LOG_KNOTS[below])
    return _SHAPE.start + below, min(weight, 1.0)


@dataclass
class CostCurve:
    """The seconds that a forward takes: level * (shape[size] + per_token * num_tokens).

    For the target, the size is the width and the tokens are those attended. For a draft step, the size is the number of
    sequences and the tokens are those caught up. A Kalman filter tracks the logarithms of all the terms together, so a
    size that was last timed while the machine was slow does not look expensive now.
    """

    state: Vector
    covariance: Matrix
    noise: float = 0.1**2
    num_samples: int = 0
    num_stalls: int = 0  # in a row

    @classmethod
    def guess(cls, seconds: float, per_token: float) -> "CostCurve":
        """A first guess, which the first sample outweighs. `per_token` is a share of `seconds`, the cost of size 1."""
        curve = cls(np.append(np.log([seconds, per_token]), np.log1p((KNOTS - 1) / 16)), _PRIOR_COVARIANCE.copy())
        curve.covariance[_LEVEL, _LEVEL] = 9.0
        return curve

    def __post_init__(self) -> None:
        if self.covariance.shape != _PRIOR_COVARIANCE.shape or self.state.shape != _WALK.shape or self.noise <= 0:
            raise ValueError("a cost curve has the wrong number of knots, or no noise")

    @property
    def per_token_s(self) -> float:
        return math.exp(self.state.item(_LEVEL) + self.state.item(_PER_TOKEN))

    @property
    def lower_bound_share(self) -> float:
        """The least share of its estimate that the true cost may be. Old or few timings may date from a busy spell."""
        variance = self.covariance.item(_LEVEL, _LEVEL) + FIRST_SAMPLE_VARIANCE / max(self.num_samples, 1) ** 2
        return math.exp(-2 * math.sqrt(variance))

    def seconds(self, sizes: np.ndarray | float, num_tokens: np.ndarray | float = 0.0) -> np.ndarray:
        shape = np.interp(np.log(sizes), _LOG_KNOTS, self.state[_SHAPE])
        return np.exp(self.state[_LEVEL] + shape) + self.per_token_s * num_tokens

    def at(self, size: int, num_tokens: float = 0.0) -> float:
        """As `seconds`, for one size, and many times faster."""
        term, weight = _terms_around(size)
        shape = (1 - weight) * self.state.item(term) + weight * self.state.item(term + 1)
        return math.exp(self.state.item(_LEVEL) + shape) + self.per_token_s * num_tokens

    def age(self, elapsed_s: float) -> None:
        self.covariance[_LEVEL, _LEVEL] += LEVEL_VARIANCE_PER_S * elapsed_s

    def add(self, size: int, num_tokens: float, seconds: float) -> None:
        """Update the filter with one timing."""
        expected_s = self.at(size, num_tokens)
        error = math.log(max(seconds, 1e-6) / expected_s)
        # How the logarithm of this prediction moves with each term of the state.
        token_share, (term, weight) = self.per_token_s * num_tokens / expected_s, _terms_around(size)
        slopes = np.zeros(len(self.state))
        slopes[_LEVEL], slopes[_PER_TOKEN] = 1.0, token_share
        slopes[term], slopes[term + 1] = (1 - token_share) * (1 - weight), (1 - token_share) * weight

        spread = self.covariance @ slopes
        variance = float(slopes @ spread) + self.noise
        deviations = error / math.sqrt(variance)
        self.num_stalls = self.num_stalls + 1 if deviations > STALL_THRESHOLD_SD else 0
        if self.num_stalls > MAX_STALLS_IN_A_ROW or deviations < -2 * STALL_THRESHOLD_SD:  # no stall explains these
            self.covariance += min(error**2, 1.0) * (_PRIOR_COVARIANCE - self.covariance)
            self.covariance[_LEVEL, _LEVEL] += error**2
            spread = self.covariance @ slopes
            variance = float(slopes @ spread) + self.noise
        error = min(error, STALL_THRESHOLD_SD * math.sqrt(variance))
        gain = spread / variance
        self.state += gain * error
        self.covariance -= spread[:, None] * gain
        surprise = min(error**2 / variance, STALL_THRESHOLD_SD**2)  # about 1 on average when `noise` is right
        self.noise = max(self.noise * (0.97 + 0.03 * surprise), 0.02**2)  # at 0, every sample would be a stall
        self.num_samples += 1


@dataclass
class LinkTime:
    """The round trip between one target replica and one draft replica."""

    recent_s: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median_low(self.recent_s) if self.recent_s else 0.0

    def add(self, seconds: float) -> None:
        self.recent_s = [*self.recent_s, max(seconds, 0.0)][-NUM_LINK_SAMPLES:]


@dataclass
class AheadCosts:
    """How often guesses that run ahead are ready, and how much they slow a target that shares their cores.

    Only a switch tells that from a drift of the machine. So the rounds after each switch are compared with the cost
    curve, and kept out of it.
    """

    slowdown: float = 1.0
    num_switches: int = 0
    is_on: bool = False
    errors: list[float] = field(default_factory=lambda: [0.0] * NUM_SWITCH_ROUNDS)  # logarithms, since the last switch
    hits: float = 0.0
    trials: float = 0.0

    @property
    def hit_rate(self) -> float:
        return (self.hits + 2) / (self.trials + 3)

    def is_timing(self, is_on: bool) -> bool:
        return is_on != self.is_on or len(self.errors) < NUM_SWITCH_ROUNDS

    def add(self, is_on: bool, error: float) -> None:
        self.errors = [*self.errors, error] if is_on == self.is_on else [error]
        self.is_on = is_on
        if len(self.errors) == NUM_SWITCH_ROUNDS:
            self.num_switches += 1
            change = fmean(sorted(self.errors[2:])[1:-1])  # a switch takes a while to reach the draft
            self.slowdown = max(self.slowdown * math.exp((change if is_on else -change) / min(self.num_switches, 3)), 1)
