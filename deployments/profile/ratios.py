"""The ratio of two rates that were measured on the same prompts, with its 95% interval."""

import math
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

Sample = tuple[float, float]  # an amount, and the seconds it took


class Ratio(BaseModel, frozen=True):
    value: float
    low: float | None = None  # one pair gives no interval
    high: float | None = None

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.2f} to {self.high:.2f})"
        return f"{self.value:.2f}{interval}"


def rate(samples: Sequence[Sample]) -> float | None:
    """All the amounts over all the time, so that a short answer weighs less than a long one."""
    amount, seconds = sum(sample[0] for sample in samples), sum(sample[1] for sample in samples)
    return amount / seconds if amount > 0 and seconds > 0 else None


def paired_ratio(pairs: Sequence[tuple[Sample, Sample]]) -> Ratio | None:
    """The first rate over the second. The interval is a jackknife over the pairs, on a logarithmic scale."""
    pairs = [pair for pair in pairs if min(*pair[0], *pair[1]) > 0]
    if not pairs:
        return None
    centre, count = _log_ratio(pairs), len(pairs)
    if count == 1:
        return Ratio(value=math.exp(centre))
    left_out = [_log_ratio(pairs[:i] + pairs[i + 1 :]) for i in range(count)]
    mean = fmean(left_out)
    margin = student_t(count - 1) * math.sqrt((count - 1) * fmean((value - mean) ** 2 for value in left_out))
    return Ratio(value=math.exp(centre), low=math.exp(centre - margin), high=math.exp(centre + margin))


def student_t(degrees: int) -> float:
    """The half-width of a 95% interval, in standard errors. The normal 1.96 would be too sure of a few prompts."""
    from scipy.special import stdtrit  # here, so that no command waits for it at its start

    return float(stdtrit(degrees, 0.975))


def _log_ratio(pairs: Sequence[tuple[Sample, Sample]]) -> float:
    amount, seconds, other_amount, other_seconds = map(sum, zip(*(a + b for a, b in pairs), strict=True))
    return math.log(amount / seconds) - math.log(other_amount / other_seconds)
