"""All that a target has learnt about itself and its drafters."""

import math
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import numpy as np

from specdec_core.control.acceptance import TRIAL_DECAY_S, Acceptance
from specdec_core.control.costs import AheadCosts, CostCurve, LinkTime
from specdec_core.control.interface import DraftOutcome, DraftTiming, Measurement, Offer
from specdec_core.settings import DrafterName

# Where guesses come from. A request's prediction, and the draft model while it runs ahead, have rules of their own.
Source = Literal[DrafterName, "prediction", "ahead"]
Depths = TypeVar("Depths", int, np.ndarray)
MAX_FIRST_STEP_RATIO = 2.0  # caps the first timing at this multiple of the prior; later timings can raise it further
LOOKUPS = ("ngram", "prediction")  # they take no time, so their only cost is width


def source_of(drafter: DrafterName, guess: Offer | DraftOutcome) -> Source:
    return "prediction" if guess.is_prediction else drafter


def drafter_of(source: Source) -> DrafterName:
    if source == "ahead":
        return "model"
    return "ngram" if source == "prediction" else source


@dataclass
class Estimates:
    verify: CostCurve = field(default_factory=lambda: CostCurve.guess(0.05, per_token=2e-5))
    link: LinkTime = field(default_factory=LinkTime)
    ahead: AheadCosts = field(default_factory=AheadCosts)
    steps: dict[Source, CostCurve] = field(default_factory=dict)
    acceptances: dict[Source, Acceptance] = field(default_factory=dict)
    guesses_per_step: dict[Source, int] = field(default_factory=dict)  # of block heads; other drafters make one
    since_remote_s: float = 0.0  # decoding time since the draft model last answered

    def step(self, source: Source) -> CostCurve:
        """The cost of one draft step. A drafter not yet timed is taken to be cheap, so that it gets its chance."""
        return self.steps.get(drafter_of(source)) or CostCurve.guess(0.1 * self.verify.at(1), per_token=0.1)

    def num_steps(self, source: Source, depth: Depths) -> Depths:
        """The forwards that a draft of this depth takes."""
        return -(-depth // self.guesses_per_step.get(source, 1))

    def call_s(self, source: Source, num_sequences: int, num_steps: int, num_behind: float) -> float:
        """The wait for a draft, when the two take turns."""
        if source in LOOKUPS:
            return 0.0
        step, link_s = self.step(source), self.link.seconds if drafter_of(source) == "model" else 0.0
        return link_s + num_behind * step.per_token_s + num_steps * step.at(num_sequences)

    def acceptance(self, source: Source) -> Acceptance:
        source = "model" if source == "ahead" else source
        if source not in self.acceptances:
            self.acceptances[source] = Acceptance.guess(source)
        return self.acceptances[source]

    def add_costs(self, measurement: Measurement, *, is_ahead: bool) -> None:
        verify_s = measurement.verify_s / (self.ahead.slowdown if is_ahead else 1)
        expected_s = self.verify.at(measurement.width, measurement.num_attended)
        for curve in (self.verify, *self.steps.values()):
            curve.age(expected_s)
        if measurement.num_prefill_tokens or not self.ahead.is_timing(is_ahead):
            self.verify.add(measurement.width, measurement.num_attended, verify_s)
        else:
            self.ahead.add(is_ahead, math.log(max(verify_s, 1e-6) / expected_s))
        for timing in measurement.timings:
            self._add_timing(timing)

    def add_outcomes(self, outcomes: Sequence[DraftOutcome], timings: Sequence[DraftTiming]) -> None:
        """Count all that depends on the text: which guesses were right, and which were ready."""
        by_source: defaultdict[Source, list[DraftOutcome]] = defaultdict(list)
        for each in outcomes:
            by_source[source_of(each.drafter, each)].append(each)
        for source, own in by_source.items():
            self.acceptance(source).add(own)
        for timing in timings:
            self.ahead.hits += timing.num_hits
            self.ahead.trials += timing.num_ahead

    def add_step(self, timing: DraftTiming) -> None:
        if timing.guesses_per_step > 1:
            self.guesses_per_step[timing.drafter] = timing.guesses_per_step
        if timing.drafter not in self.steps:  # a first call pays for warming up, and would set the level far too high
            self.steps[timing.drafter] = self.step(timing.drafter)
            return
        curve, num_steps = self.steps[timing.drafter], timing.num_steps
        num_tokens, step_s = timing.num_caught_up / num_steps, timing.draft_s / num_steps
        if not curve.num_samples:  # it sets the level alone, so one stall would turn the drafter off
            step_s = min(step_s, MAX_FIRST_STEP_RATIO * curve.at(timing.num_sequences, num_tokens))
        curve.add(timing.num_sequences, num_tokens, step_s)

    def share_costs(self, other: "Estimates") -> None:
        """Use the other's costs from now on, and keep what depends on the text."""
        self.verify, self.link, self.steps = other.verify, other.link, other.steps
        self.guesses_per_step, self.since_remote_s = other.guesses_per_step, other.since_remote_s
        self.ahead.slowdown, self.ahead.num_switches = other.ahead.slowdown, other.ahead.num_switches

    def refit(self, elapsed_s: float) -> None:
        """Let old samples fade. `elapsed_s` is decoding time, so that an idle night forgets nothing."""
        self.since_remote_s += elapsed_s
        self.ahead.hits *= math.exp(-elapsed_s / TRIAL_DECAY_S)
        self.ahead.trials *= math.exp(-elapsed_s / TRIAL_DECAY_S)
        for acceptance in self.acceptances.values():
            for table in acceptance.tables:
                table.refit(elapsed_s)

    def inherit(self, earlier: "Estimates") -> None:
        """Take over what has not been measured here. The link and the sharing of cores are each pair's own."""
        if not self.verify.num_samples:
            self.verify = deepcopy(earlier.verify)
        for name in earlier.steps.keys() - {name for name, curve in self.steps.items() if curve.num_samples}:
            self.steps[name] = deepcopy(earlier.steps[name])
        self.guesses_per_step = earlier.guesses_per_step | self.guesses_per_step
        for name in earlier.acceptances:
            if not self.acceptance(name).by_position.trials.any():
                self.acceptances[name] = deepcopy(earlier.acceptances[name])

    def _add_timing(self, timing: DraftTiming) -> None:
        if timing.drafter == "model":
            self.since_remote_s = 0.0
        if timing.drafter == "ngram" or timing.num_ahead or not timing.num_steps:
            return
        if timing.is_late:  # it took at least as long as the wait. Unless that counts, a slow draft is late for ever
            expected_s = self.call_s(timing.drafter, timing.num_sequences, timing.num_steps, timing.num_caught_up)
            timing = replace(timing, draft_s=max(timing.link_s, expected_s))
        elif timing.drafter == "model":
            self.link.add(timing.link_s)
        self.add_step(timing)
