"""What a forward and a trip over the link cost, learnt from noisy timings."""

import math
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np

# What a target times at load. The passes change direction so that a drift of the machine does not look like a slope.
_PASS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
CALIBRATION_WIDTHS = (*_PASS, 24, *reversed(_PASS), 32, *_PASS, 1)

# A curve has its own value at each knot. Past 32 they flank the round sizes, where kernels and CUDA graphs have steps.
_ROUND_SIZES = (40, 48, 64, 96, 128, 192, 256, 512)
KNOTS = np.array([*range(1, 34), *(size + side for size in _ROUND_SIZES for side in (0, 1)), 2048, 65536])
_LOG_KNOTS = np.log(KNOTS)
_LEVEL, _PER_TOKEN, _SHAPE = 0, 1, slice(2, None)  # where the terms lie in a curve's state

# Variances are of logarithms: 0.01 is about 10%.
LEVEL_VARIANCE_PER_S = 0.002  # lets the level follow the machine, or a drift is blamed on the size in use
SHAPE_DECAY_S = 1800.0  # or a size that once looked expensive is never tried again
STALL_THRESHOLD_SD = 2.0  # a slower sample counts as only this slow, or one stall flips a choice
MAX_STALLS_IN_A_ROW = 3  # more mean that the machine has changed, which clipping them would hide
MIN_NOISE_VARIANCE = 0.02**2  # or a run of equal timings makes every later one look like a stall
NUM_LINK_SAMPLES = 5  # their median ignores two stalls, and follows a real change at the third sample


def _prior_covariance() -> np.ndarray:
    """A random walk along the knots: neighbours are alike, but a step may lie between any two."""
    walked = 0.08 * _LOG_KNOTS + 0.001 * np.arange(len(KNOTS))
    covariance = np.zeros((len(KNOTS) + 2, len(KNOTS) + 2))
    covariance[_PER_TOKEN, _PER_TOKEN] = 1.0
    covariance[_SHAPE, _SHAPE] = np.minimum.outer(walked, walked)
    return covariance


_PRIOR_COVARIANCE = _prior_covariance()


@dataclass
class CostCurve:
    """The seconds that a forward takes: level * (shape[size] + per_token * num_tokens).

    For the target, the size is the width and the tokens are those attended. For a draft step, the size is the number of
    sequences and the tokens are those caught up.

    A Kalman filter tracks the logarithms of all the terms together. The level moves fast and the shape slowly, so a
    size that was last timed while the machine was slow does not look expensive now.
    """

    state: np.ndarray
    covariance: np.ndarray
    noise: float = 0.1**2
    num_samples: int = 0
    num_stalls: int = 0  # in a row

    @classmethod
    def guess(cls, seconds: float, per_token: float) -> "CostCurve":
        """A curve that gives way to its first sample. `per_token` is a share of `seconds`, the cost of size 1."""
        state = np.concatenate([np.log([seconds, per_token]), np.log1p((KNOTS - 1) / 16)])
        curve = cls(state, _PRIOR_COVARIANCE.copy())
        curve.add_level_variance(9.0)
        return curve

    def __post_init__(self) -> None:
        if self.covariance.shape != _PRIOR_COVARIANCE.shape or self.state.shape != self.covariance.shape[:1]:
            raise ValueError("a cost curve has the wrong number of knots")
        if self.noise <= 0 or np.any(self.covariance.diagonal() < 0):
            raise ValueError("a cost curve has a negative variance")

    @property
    def per_token_s(self) -> float:
        return math.exp(self.state[_LEVEL] + self.state[_PER_TOKEN])

    def seconds(self, sizes: np.ndarray | float, num_tokens: np.ndarray | float = 0.0) -> np.ndarray:
        shape = np.interp(np.log(sizes), _LOG_KNOTS, self.state[_SHAPE])
        return np.exp(self.state[_LEVEL] + shape) + self.per_token_s * num_tokens

    def relative_sd(self, sizes: np.ndarray, base_size: int) -> np.ndarray:
        """The standard deviation of the logarithm of each size's cost over that of `base_size`."""
        shape = self.covariance[_SHAPE, _SHAPE]
        base = min(int(np.searchsorted(KNOTS, base_size)), len(KNOTS) - 1)
        variances = shape.diagonal() + shape[base, base] - 2 * shape[base]
        return np.sqrt(np.abs(np.interp(sizes, KNOTS, variances)))

    def add_level_variance(self, variance: float) -> None:
        self.covariance[_LEVEL, _LEVEL] += variance

    def age(self, elapsed_s: float) -> None:
        self._forget_shape(-math.expm1(-elapsed_s / SHAPE_DECAY_S))
        self.add_level_variance(LEVEL_VARIANCE_PER_S * elapsed_s)

    def add(self, size: int, num_tokens: float, seconds: float) -> None:
        if seconds <= 0:  # a clock too coarse for the forward
            return
        expected_s = float(self.seconds(size, num_tokens))
        error = math.log(seconds / expected_s)
        slopes = self._slopes(size, token_share=self.per_token_s * num_tokens / expected_s)
        if self._has_changed(error / math.sqrt(slopes @ self.covariance @ slopes + self.noise)):
            self._forget_shape(min(error**2, 1.0))
            self.add_level_variance(error**2)
        spread = self.covariance @ slopes
        variance = float(slopes @ spread) + self.noise
        error = min(error, STALL_THRESHOLD_SD * math.sqrt(variance))
        self.state += spread * (error / variance)
        self.covariance -= np.outer(spread, spread) / variance
        surprise = min(error**2 / variance, STALL_THRESHOLD_SD**2)  # about 1 on average when `noise` is right
        self.noise = max(self.noise * (0.97 + 0.03 * surprise), MIN_NOISE_VARIANCE)
        self.num_samples += 1

    def _has_changed(self, deviations: float) -> bool:
        """Stalls explain neither a run of slow samples nor a single one that is far too fast."""
        self.num_stalls = self.num_stalls + 1 if deviations > STALL_THRESHOLD_SD else 0
        return self.num_stalls > MAX_STALLS_IN_A_ROW or deviations < -2 * STALL_THRESHOLD_SD

    def _forget_shape(self, share: float) -> None:
        self.covariance += share * (_PRIOR_COVARIANCE - self.covariance)

    def _slopes(self, size: int, token_share: float) -> np.ndarray:
        """How the logarithm of one prediction moves with each term of the state."""
        place = np.interp(math.log(size), _LOG_KNOTS, np.arange(len(KNOTS)))
        nearness = np.maximum(1 - np.abs(np.arange(len(KNOTS)) - place), 0)
        return np.concatenate([[1.0, token_share], (1 - token_share) * nearness])


@dataclass
class LinkTime:
    """The round trip between one target replica and one draft replica."""

    recent_s: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median_low(self.recent_s) if self.recent_s else 0.0

    def add(self, seconds: float) -> None:
        self.recent_s = [*self.recent_s, max(seconds, 0.0)][-NUM_LINK_SAMPLES:]

    def as_guess(self) -> "LinkTime":
        """A start for another pair of replicas, which two samples of their own overrule."""
        return LinkTime([self.seconds] if self.recent_s else [])
