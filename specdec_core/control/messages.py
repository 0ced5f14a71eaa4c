"""The report that a target sends the coordinator, and the policy that it gets back."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from specdec_core.control.estimates import Estimates, Source
from specdec_core.control.interface import Lookahead
from specdec_core.settings import SpeculationSettings

PROBE_SHARE = 0.007  # of decoding time, for each choice that is passed over; without probes, none is ever revised
NUM_RECENT_ROUNDS = 64  # that the status sums up
NUM_BRANCHES = 6  # rows in a step of a draft that runs ahead, over all sequences of all its targets


@dataclass(frozen=True, kw_only=True)
class PairKey:
    """Names a pair of models on their hardware. A new replica starts from what others with its key have learnt."""

    target_model: str
    target_revision: str
    draft_model: str | None = None
    draft_revision: str | None = None
    draft_hardware: str | None = None  # all that decides the draft's speed
    device: str
    dtype: str
    quantization: str = "none"  # of the target
    kernel: str
    num_threads: int


@dataclass
class ProbeTimer:
    """When to try a choice that the policy passes over. Time here is decoding time, so idling earns no probes."""

    MIN_INTERVAL_S: ClassVar[float] = 1.0

    waited_s: float = 0.0
    interval_s: float = MIN_INTERVAL_S

    def is_due(self, cost_s: float, max_interval_s: float = math.inf) -> bool:
        """Whether enough time has passed to pay for a probe of this cost. If so, the wait starts again."""
        self.interval_s = min(max(cost_s / PROBE_SHARE, self.MIN_INTERVAL_S), max_interval_s)
        if self.waited_s < self.interval_s:
            return False
        self.waited_s = 0.0
        return True


class RoundTally(NamedTuple):
    """One round's totals over its decoding sequences."""

    num_sequences: int
    num_plain: int
    num_drafted: int
    num_accepted: int


@dataclass(kw_only=True)
class TargetState:
    """A target's settings, link and batch at present."""

    settings: SpeculationSettings
    link: str | None = None  # the draft replica that it is bound to
    is_draft_silent: bool = False
    contention: float = 1.0  # how much slower the target and the draft are expected to run while both do
    sources: set[Source] = field(default_factory=set)  # that have made offers
    num_sequences: int = 1  # in the last round at automatic depth, as are the next two
    context_length: int = 0
    ladder_depth: int = 0
    recent: deque[RoundTally] = field(default_factory=lambda: deque(maxlen=NUM_RECENT_ROUNDS))  # under these settings
    probes: defaultdict[str, ProbeTimer] = field(default_factory=lambda: defaultdict(ProbeTimer))


@dataclass(frozen=True, kw_only=True)
class Report:
    """All that a target knows. Each report is whole, so a lost one or a new coordinator loses nothing."""

    estimates: Estimates
    state: TargetState
    policy_version: int  # the last that it applied, so that versions keep rising when the coordinator restarts


class DepthRule(NamedTuple):
    """How deep to draft from one source at one batch size."""

    depth: int  # the most that may be drafted; 0 where drafting does not pay
    best_depth: int  # for a typical sequence, whether it pays or not
    speedup: float  # over plain decoding, at `best_depth`


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The limits within which a target drafts."""

    rules: Mapping[Source, list[DepthRule]]  # by batch size from 1
    ahead_tokens: int  # how far past a commit the draft may run
    is_ahead_timed: bool  # until then, running ahead is only tried
    share: float  # of a draft that several targets use
    is_draft_worth_waking: bool
    version: int = 0  # 0: a target's own
    learnt: Estimates | None = None  # under this pair's key

    def rule(self, source: Source, num_sequences: int) -> DepthRule:
        return self.rules[source][min(num_sequences, len(self.rules[source])) - 1]

    def prefers_ahead(self, num_sequences: int) -> bool:
        ahead, turns = self.rule("ahead", num_sequences), self.rule("model", num_sequences)
        return self.is_ahead_timed and ahead.depth > 0 and ahead.speedup > turns.speedup

    def lookahead(self, num_sequences: int) -> Lookahead:
        num_branches = max(round(NUM_BRANCHES * self.share) // num_sequences, 1)
        return Lookahead(num_tokens=self.ahead_tokens, num_branches=num_branches)
