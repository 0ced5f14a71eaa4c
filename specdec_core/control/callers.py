"""Keeps what is learnt from text apart by caller, so that no caller's text can steer or show in another's depth."""

from collections import defaultdict
from dataclasses import dataclass, field

from specdec_core.control.estimates import Estimates, Source
from specdec_core.control.interface import DraftOutcome, DraftTiming
from specdec_core.control.messages import Policy, ProbeTimer
from specdec_core.control.payback import ReplyLengths


@dataclass(eq=False)
class CallerEstimates:
    """One caller's acceptance rates and reply lengths, and the policy that follows from them.

    The costs in its `estimates` are the target's, which all callers share.
    """

    estimates: Estimates
    policy: Policy
    lengths: ReplyLengths = field(default_factory=ReplyLengths)
    sources: set[Source] = field(default_factory=set)  # that have made offers
    probes: defaultdict[str, ProbeTimer] = field(default_factory=lambda: defaultdict(ProbeTimer))
    outcomes: list[DraftOutcome] = field(default_factory=list)  # not yet in its estimates, as are the timings
    timings: list[DraftTiming] = field(default_factory=list)
    decoded_s: float = 0.0  # since its last refit

    def count_outcomes(self) -> None:
        self.estimates.add_outcomes(self.outcomes, self.timings)
        self.outcomes, self.timings = [], []

    def refit(self) -> None:
        """Let its samples fade, and its probes come nearer, by the time that it has decoded."""
        self.estimates.refit(self.decoded_s)
        for timer in self.probes.values():
            timer.waited_s += self.decoded_s
        self.decoded_s = 0.0
