"""All that is learnt about a pair. A target and the coordinator feed the same samples to this same class."""

from dataclasses import dataclass, field

from specdec_core.control.acceptance import Acceptance
from specdec_core.control.costs import CostCurve, LinkTime
from specdec_core.control.interface import DraftTiming, Measurement
from specdec_core.settings import DrafterName

REMOTE: DrafterName = "model"  # the drafter behind the link
NGRAM: DrafterName = "ngram"  # it takes no time, so its only cost is width


@dataclass(frozen=True, slots=True)
class RoundTrip:
    link_s: float


@dataclass(frozen=True, slots=True)
class Forward:
    """A forward in which nobody asked for speculation. It must not fade what is known of the drafters."""

    measurement: Measurement


@dataclass(frozen=True, slots=True)
class NewLink:
    """The target has bound to another draft replica."""


Sample = Measurement | Forward | RoundTrip | NewLink


@dataclass
class Estimates:
    verify: CostCurve = field(default_factory=lambda: CostCurve.guess(0.05, per_token=2e-5))
    link: LinkTime = field(default_factory=LinkTime)
    steps: dict[DrafterName, CostCurve] = field(default_factory=dict)
    acceptances: dict[DrafterName, Acceptance] = field(default_factory=dict)
    since_remote_s: float = 0.0  # the target's working time since the remote draft last answered

    @property
    def curves(self) -> tuple[CostCurve, ...]:
        return self.verify, *self.steps.values()

    def step(self, drafter: DrafterName) -> CostCurve:
        """The cost of one draft step. A drafter not yet timed is taken to be cheap, so that it gets its chance."""
        return self.steps.get(drafter) or CostCurve.guess(0.1 * float(self.verify.seconds(1)), per_token=0.1)

    def acceptance(self, drafter: DrafterName) -> Acceptance:
        if drafter not in self.acceptances:
            self.acceptances[drafter] = Acceptance.guess(drafter)
        return self.acceptances[drafter]

    def add(self, sample: Sample) -> None:
        match sample:
            case Measurement():
                self._age_drafters(self._add_measurement(sample))
            case Forward(measurement):
                self._add_measurement(measurement)
            case RoundTrip(link_s):
                self.link.add(link_s)
            case NewLink():
                self.link = self.link.as_guess()

    def _add_measurement(self, measurement: Measurement) -> float:
        """Returns the working time that has passed. Samples fade by that, so an idle night forgets nothing."""
        elapsed_s = float(self.verify.seconds(measurement.width, measurement.num_attended))  # a stall must not count
        for curve in self.curves:
            curve.age(elapsed_s)
        self.verify.add(measurement.width, measurement.num_attended, measurement.verify_s)
        for timing in measurement.timings:
            self._add_timing(timing)
        for outcome in measurement.outcomes:
            if outcome.num_checked:
                self.acceptance(outcome.drafter).add(outcome)
        return elapsed_s

    def _add_timing(self, timing: DraftTiming) -> None:
        if timing.num_ahead:
            return
        if timing.drafter == REMOTE:
            self.link.add(timing.link_s)
            self.since_remote_s = 0.0
        if timing.drafter == NGRAM or timing.is_late or not timing.num_steps or not timing.num_sequences:
            return
        if timing.drafter not in self.steps:  # a first call pays for warming up, and would set the level far too high
            self.steps[timing.drafter] = self.step(timing.drafter)
            return
        num_steps = timing.num_steps
        self.steps[timing.drafter].add(
            timing.num_sequences, timing.num_caught_up / num_steps, timing.draft_s / num_steps
        )

    def _age_drafters(self, elapsed_s: float) -> None:
        self.since_remote_s += elapsed_s
        for acceptance in self.acceptances.values():
            acceptance.age(elapsed_s)
