"""The controller that lives in a target replica.

It plans from the estimates in the coordinator's last policy, brought up to date with what it has seen since. So it
reacts within a round, and needs no coordinator to work.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from specdec_core.control.acceptance import RequestAcceptance
from specdec_core.control.backoff import DraftDeadline, ProbeSchedule
from specdec_core.control.estimates import NGRAM, REMOTE, Estimates, Forward, NewLink, RoundTrip, Sample
from specdec_core.control.forecast import Forecast, allows, clamp
from specdec_core.control.interface import Candidate, Cut, DraftTokens, Measurement, Offer, Order, Outcome, Plan
from specdec_core.control.ladder import Ladder
from specdec_core.control.messages import Policy, Report, Situation
from specdec_core.control.planner import Probe, RoundPlanner, Row
from specdec_core.settings import DrafterName, SpeculationSettings

MAX_UNREPORTED_SAMPLES = 512  # or memory grows while the coordinator is down, and so does the pause to replay them
# While the gain is uncertain, one round in this many is plain. Otherwise a width that seemed cheap at load could stay
# a loss for ever.
PLAIN_ROUND_PERIOD = 4
# Drafters that did not pay are not weighed again for this long. On a fast target, planning would be the main cost.
REPLAN_INTERVAL_S = 0.25
# What a drafter must promise to prefill beside other sequences. A prefill in vain delays every first token in the
# batch, whereas a skipped one can be caught up on later.
MIN_BATCH_PREFILL_SPEEDUP = 1.1
DRAFTER_PREFERENCE: tuple[DrafterName, ...] = ("model", "mtp", "ngram")  # where a depth is set and no cost is weighed


@dataclass
class _Request:
    records: defaultdict[DrafterName, RequestAcceptance] = field(default_factory=lambda: defaultdict(RequestAcceptance))
    ladder: Ladder = field(default_factory=Ladder)


@dataclass
class _Round:
    """What `plan` leaves for `trim` and `observe`."""

    is_automatic: bool = False
    planner: RoundPlanner | None = None
    orders: dict[str, Order] = field(default_factory=dict)
    probe: Probe | None = None


class DepthController:
    """Implements `Controller`. Not thread-safe."""

    def __init__(self, settings: SpeculationSettings, *, release_after_s: float = 60.0) -> None:
        self.estimates = Estimates()
        self.policy_version = 0
        self._settings = settings
        self._requests: defaultdict[str, _Request] = defaultdict(_Request)
        self._probes: dict[DrafterName, ProbeSchedule] = {}
        self._deadline = DraftDeadline()
        self._round = _Round()
        self._planned_s = 0.0
        self._num_uncertain_rounds = 0
        self._unprofitable_ids: list[str] = []
        self._replan_at_s = 0.0
        self._link: str | None = None
        self._num_sequences, self._context_length, self._depth = 1, 0, 0  # of the last round that the policy governed
        self._unreported: deque[Sample] = deque(maxlen=MAX_UNREPORTED_SAMPLES)
        self._num_samples = 0
        self._release_after_s = release_after_s
        self._is_draft_worth_waking = True
        self._draft_wanted_s: float | None = None

    # The round loop's side.

    def wants_offers(self, now_s: float, num_sequences: int) -> bool:
        return True

    def plan(self, now_s: float, candidates: Sequence[Candidate], num_prefill_tokens: int) -> Plan:
        sequence_ids = [candidate.sequence_id for candidate in candidates]
        skips_drafters = sequence_ids == self._unprofitable_ids and now_s < self._replan_at_s
        rows = [self._row(now_s, candidate, skips_drafters) for candidate in candidates]
        self._round = current = _Round(is_automatic=any(row.is_automatic for row in rows))
        if any(row.offers for row in rows):
            current.planner = RoundPlanner(self.estimates, rows, num_prefill_tokens)
            if not (skips_drafters or current.planner.best.depths.any()):
                self._unprofitable_ids, self._replan_at_s = sequence_ids, now_s + REPLAN_INTERVAL_S
            if not self._is_plain_due(current.planner):
                current.orders = current.planner.orders()
                current.probe = self._choose_probe(current.planner, rows, current.orders)
        self._note_load(now_s, candidates, current.orders)
        if current.probe:
            current.orders[current.probe.sequence_id] = current.probe.order
        return Plan(
            orders=current.orders,
            deadline_s=self._deadline_s(candidates, current.orders),
            is_probe=current.probe is not None,
        )

    def trim(self, drafts: Mapping[str, DraftTokens]) -> Mapping[str, Cut]:
        current = self._round
        if not (drafts and current.planner and current.is_automatic):
            return {sequence_id: Cut(len(draft.token_ids)) for sequence_id, draft in drafts.items()}
        depths = current.planner.trim(drafts, keep_whole=current.probe.sequence_id if current.probe else None)
        return {sequence_id: Cut(depth) for sequence_id, depth in depths.items()}

    def observe(self, now_s: float, measurement: Measurement) -> None:
        for outcome in measurement.outcomes:
            self._observe_outcome(outcome)
        for timing in measurement.timings:
            if timing.drafter == REMOTE and timing.is_late:
                self._deadline.missed(now_s, timing.link_s)
            elif timing.drafter == REMOTE:
                self._deadline.answered(now_s)
        if self._round.is_automatic:
            for schedule in self._probes.values():
                schedule.wait(measurement.verify_s)
        is_speculative = self._round.is_automatic or measurement.timings
        self._add(measurement if is_speculative else Forward(measurement))
        self._round = _Round()

    def observe_link(self, now_s: float, link_s: float) -> None:
        self._deadline.heard(now_s)
        self._add(RoundTrip(link_s))

    def should_prefill(
        self, drafter: DrafterName, num_sequences: int, num_pending_tokens: int, num_remaining: int
    ) -> bool:
        forecast = Forecast(self.estimates, self._settings, num_sequences, self._context_length, num_remaining)
        delays_others = num_pending_tokens > 0 and num_sequences > 1
        return forecast.would_use(drafter, num_pending_tokens, MIN_BATCH_PREFILL_SPEEDUP if delays_others else 1.0)

    def forget(self, sequence_id: str) -> None:
        self._requests.pop(sequence_id, None)

    # The deployment's side.

    def configure(self, settings: SpeculationSettings) -> None:
        self._settings = settings
        self._unprofitable_ids = []

    def set_link(self, name: str | None) -> None:
        if name != self._link:
            self._link = name
            self._deadline = DraftDeadline()
            self._add(NewLink())

    def wants_draft(self, now_s: float) -> bool:
        """Whether to hold a binding to a draft replica: at the start, and while one has lately been worth having."""
        if self._draft_wanted_s is None:
            self._draft_wanted_s = now_s
        return allows(self._settings, REMOTE) and now_s - self._draft_wanted_s < self._release_after_s

    def take_report(self) -> Report:
        situation = Situation(
            settings=self._settings,
            link=self._link,
            is_draft_silent=self._deadline.is_silent(self._planned_s),
            num_sequences=self._num_sequences,
            context_length=self._context_length,
            depth=self._depth,
            probe_intervals_s={drafter: schedule.interval_s for drafter, schedule in self._probes.items()},
        )
        return Report(
            samples=tuple(self._unreported),
            num_samples=self._num_samples,
            estimates=deepcopy(self.estimates),
            policy_version=self.policy_version,
            situation=situation,
        )

    def apply(self, policy: Policy) -> None:
        num_newer = self._num_samples - policy.num_samples
        while len(self._unreported) > num_newer:
            self._unreported.popleft()
        self.estimates = deepcopy(policy.estimates)
        for sample in self._unreported:
            self.estimates.add(sample)
        self.policy_version = policy.version
        self._unprofitable_ids = []
        self._is_draft_worth_waking = policy.is_draft_worth_waking

    def _add(self, sample: Sample) -> None:
        self.estimates.add(sample)
        self._unreported.append(sample)
        self._num_samples += 1

    def _row(self, now_s: float, candidate: Candidate, skips_drafters: bool) -> Row:
        request = self._requests[candidate.sequence_id]
        for record in request.records.values():
            record.age()
        set_depth = self._set_depth(candidate, request)
        offers = self._offers(now_s, candidate, self._settings.max_depth if set_depth is None else set_depth)
        min_depth = min(self._settings.min_depth, max((offer.max_depth for offer in offers.values()), default=0))
        offers = {drafter: offer for drafter, offer in offers.items() if offer.max_depth >= min_depth}
        if set_depth is not None and offers:
            drafter, offer = next(iter(offers.items()))
            offers, min_depth = {drafter: offer}, offer.max_depth
        elif skips_drafters and not min_depth:
            offers = {NGRAM: offers[NGRAM]} if NGRAM in offers else {}
        return Row(
            candidate=candidate,
            offers=offers,
            min_depth=min_depth,
            is_automatic=set_depth is None,
            records=request.records,
        )

    def _offers(self, now_s: float, candidate: Candidate, max_depth: int | None) -> dict[DrafterName, Offer]:
        """Those that can be taken up, in order of preference and cut to `max_depth`."""
        return {
            drafter: offer if max_depth is None else replace(offer, max_depth=min(offer.max_depth, max_depth))
            for drafter in DRAFTER_PREFERENCE
            if (offer := candidate.offers.get(drafter)) and max_depth != 0
            if drafter != REMOTE or self._deadline.allows(now_s)
        }

    def _set_depth(self, candidate: Candidate, request: _Request) -> int | None:
        """The depth that the request or a simple policy dictates. A request may go under the minimum."""
        settings = self._settings
        if candidate.fixed_depth is not None:
            return min(candidate.fixed_depth, clamp(settings, candidate.fixed_depth))
        if settings.policy == "auto":
            return None
        return clamp(settings, settings.fixed_depth if settings.policy == "fixed" else request.ladder.depth)

    def _is_plain_due(self, planner: RoundPlanner) -> bool:
        """Only a plain round shows what plain decoding costs. Little is lost by one while the gain is uncertain."""
        self._num_uncertain_rounds += (is_uncertain := planner.is_gain_uncertain)
        return is_uncertain and self._num_uncertain_rounds % PLAIN_ROUND_PERIOD == 0

    def _choose_probe(self, planner: RoundPlanner, rows: Sequence[Row], orders: Mapping[str, Order]) -> Probe | None:
        offered = {drafter for row in rows if row.is_automatic for drafter in row.offers}
        in_use = {order.drafter for order in orders.values()}
        probe = None
        for drafter in sorted(offered):
            schedule = self._probes.setdefault(drafter, ProbeSchedule(drafter))
            # N-gram guesses are scored for free, so their probes serve only to time widths that nothing else visits.
            if drafter in in_use or (drafter == NGRAM and in_use):
                schedule.reset()
            elif probe is None and schedule.is_due:
                proposal = planner.probe(drafter)
                probe = proposal if schedule.try_to_spend(proposal.cost_s) else None
        return probe

    def _deadline_s(self, candidates: Sequence[Candidate], orders: Mapping[str, Order]) -> float:
        remote = {sequence_id: order.depth for sequence_id, order in orders.items() if order.drafter == REMOTE}
        if not remote:
            return 0.0
        step = self.estimates.step(REMOTE)
        num_behind = sum(each.offers[REMOTE].num_behind for each in candidates if each.sequence_id in remote)
        draft_s = max(remote.values()) * float(step.seconds(len(remote))) + num_behind * step.per_token_s
        return self._deadline.deadline_s(self.estimates.link.seconds + draft_s, is_timed=step.num_samples > 0)

    def _note_load(self, now_s: float, candidates: Sequence[Candidate], orders: Mapping[str, Order]) -> None:
        self._planned_s = now_s
        is_governed = any(candidate.fixed_depth is None for candidate in candidates)
        if is_governed:
            self._num_sequences = len(candidates)
            self._context_length = sum(candidate.context_length for candidate in candidates) // len(candidates)
            self._depth = max((order.depth for order in orders.values()), default=0)
        if (
            (is_governed and self._is_draft_worth_waking)
            or any(candidate.fixed_depth for candidate in candidates)
            or any(order.drafter == REMOTE for order in orders.values())
        ):
            self._draft_wanted_s = now_s

    def _observe_outcome(self, outcome: Outcome) -> None:
        if not outcome.num_checked:
            return
        if request := self._requests.get(outcome.sequence_id):
            request.records[outcome.drafter].add(self.estimates.acceptance(outcome.drafter), outcome)
            if outcome.was_verified:
                request.ladder.add(outcome.num_checked, outcome.num_accepted)
        probe = self._round.probe
        is_probed = probe and (probe.sequence_id, probe.order.drafter) == (outcome.sequence_id, outcome.drafter)
        if probe and is_probed and outcome.num_accepted > 2 * probe.expected_gain:
            self._probes[outcome.drafter].reset()
