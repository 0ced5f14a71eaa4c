"""Chooses each round's drafters and depths in one target replica, within the pair's policy, and records the results."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from specdec_core.control import fairness, payback
from specdec_core.control.callers import CallerEstimates
from specdec_core.control.costs import MAX_STALLS_IN_A_ROW, AheadCosts, LinkTime
from specdec_core.control.estimates import Estimates, Source, drafter_of, source_of
from specdec_core.control.exploration import Explorer, Offers
from specdec_core.control.interface import Candidate, Cut, DraftTiming, DraftTokens, Measurement, Order, Plan
from specdec_core.control.ladder import Ladder
from specdec_core.control.messages import Policy, Report, RoundTally, TargetState
from specdec_core.control.planner import RoundPlanner
from specdec_core.control.policy import allows, clamp, compute_policy, may_draft
from specdec_core.settings import DrafterName, SpeculationSettings

REFIT_PERIOD_S = 0.5
DEADLINE_SLACK_S = 0.5  # beyond twice the expected time, or a busy machine passes for a dead draft
# Measurements enter the estimates together, and at each refit. A forward empties the processor's caches, so numpy
# is several times slower just after one.
MAX_UNCOUNTED_ROUNDS = 16
PREFERRED: tuple[DrafterName, ...] = ("model", "mtp", "head", "ngram")  # at a fixed depth
NEARLY_CAUGHT_UP = 8  # tokens that a drafter may be behind and still be used without weighing its catching up


@dataclass
class RoundState:
    """What the controller remembers from a round's plan until its measurement."""

    callers: set[CallerEstimates] = field(default_factory=set)  # those whose depth the service chooses
    has_refit: bool = False
    planner: RoundPlanner | None = None
    min_depths: dict[str, int] = field(default_factory=dict)  # that `trim` must leave


class DepthController:
    """Plans the rounds of one target replica, and learns from them. `now_s` is any monotonic clock. Not thread-safe."""

    def __init__(self, settings: SpeculationSettings, *, release_after_s: float = 60.0) -> None:
        self._estimates = Estimates()
        self.state = state = TargetState(settings=settings)
        # All callers together, as the coordinator knows them. Requests that name no caller are planned by this.
        self._pooled = CallerEstimates(
            self._estimates, compute_policy(self._estimates, state), sources=state.sources, probes=state.probes
        )
        self._callers = {"": self._pooled}
        self._caller_of: dict[str, CallerEstimates] = {}  # by sequence, for named callers
        self._explorer = Explorer(state)
        self._ladders: defaultdict[str, Ladder] = defaultdict(Ladder)
        self._round = RoundState()
        self._uncounted: list[tuple[Measurement, bool]] = []  # and whether the draft ran ahead
        self._planners: dict[Hashable, RoundPlanner] = {}  # by the shape of the batch, for the present estimates
        self._ahead: set[str] = set()  # the sequences for which the draft runs ahead
        self._left_behind: set[tuple[str, Source, int]] = set()  # by sequence and batch size, until the next refit
        self._refit_at_s = -math.inf
        self._release_after_s = release_after_s
        self._draft_wanted_s: float | None = None

    @property
    def estimates(self) -> Estimates:
        self._count_measurements()
        return self._estimates

    @property
    def policy(self) -> Policy:
        return self._pooled.policy

    # The round loop's side.

    def wants_offers(self, now_s: float, size: int, callers: Iterable[str] = ("",)) -> bool:
        """Whether to ask the drafters for offers. If not, sequences at automatic depth decode plain, with no `plan`."""
        return (
            self._begin_round(now_s, size, callers)  # now and then, for probes and new drafters
            or self.state.settings.policy != "auto"
            or bool(self._ahead)
            or any(each.policy.rule(source, size).depth for each in self._round.callers for source in each.sources)
        )

    def plan(self, now_s: float, candidates: Sequence[Candidate], num_prefill_tokens: int) -> Plan:
        if callers := {each.caller for each in candidates if each.fixed_depth is None}:
            self.state.context_length = sum([each.context_length for each in candidates]) // len(candidates)
            self._begin_round(now_s, len(candidates), callers)
        self._caller_of |= {each.sequence_id: self._caller(each.caller) for each in candidates if each.caller}
        depths = self._fixed_depths(candidates, num_prefill_tokens)
        self._ahead = self._choose_ahead(candidates, depths, num_prefill_tokens)
        orders = self._fixed_orders(candidates, depths, num_prefill_tokens)
        self._round.min_depths = {sequence_id: order.depth for sequence_id, order in orders.items()}
        automatic = [each for each in candidates if each.offers and each.sequence_id not in depths]
        is_probe = bool(automatic) and self._add_automatic_orders(automatic, num_prefill_tokens, orders)

        remote = [each for each in candidates if (order := orders.get(each.sequence_id)) and order.drafter == "model"]
        deadline_s = 0.0
        if remote:
            depth = max([orders[each.sequence_id].depth for each in remote])
            num_behind = sum([each.offers["model"].num_behind for each in remote])
            deadline_s = 2 * self._estimates.call_s("model", len(remote), depth, num_behind) + DEADLINE_SLACK_S
        if (remote and not is_probe) or any(depths.values()):
            self._draft_wanted_s = now_s
        size = len(candidates)
        return Plan(
            orders=orders,
            deadline_s=deadline_s,
            is_probe=is_probe,
            ahead={
                each.sequence_id: self._caller(each.caller).policy.lookahead(size)
                for each in candidates
                if each.sequence_id in self._ahead
            },
            share=self.policy.share,
            tokens_per_s=self._round.planner.tokens_per_s if self._round.planner else 0.0,
        )

    def trim(self, drafts: Mapping[str, DraftTokens]) -> Mapping[str, Cut]:
        """Given what came back for the last plan, say which tokens are worth their width."""
        if self._round.planner and drafts:
            return self._round.planner.trim(drafts, self._round.min_depths)
        return {sequence_id: Cut(len(draft.token_ids)) for sequence_id, draft in drafts.items()}

    def observe(self, now_s: float, measurement: Measurement) -> None:
        self._uncounted.append((measurement, bool(self._ahead)))
        outcomes, timings = measurement.outcomes, measurement.timings
        self._pooled.outcomes += outcomes
        self._pooled.timings += timings
        for outcome in outcomes:
            if caller := self._caller_of.get(outcome.sequence_id):
                caller.outcomes.append(outcome)
            if ladder := self._ladders.get(outcome.sequence_id):
                ladder.add(outcome)
        for caller in self._round.callers - {self._pooled}:
            caller.timings += timings
        if len(self._uncounted) >= MAX_UNCOUNTED_ROUNDS or any(timing.is_late for timing in timings):
            self._count_measurements()
        if self._round.callers:
            for caller in self._round.callers | {self._pooled}:
                caller.decoded_s += measurement.verify_s
            size, drafted = self.state.num_sequences, measurement.drafted
            totals = sum([count for count, _ in drafted]), sum([count for _, count in drafted])
            self.state.recent.append(RoundTally(size, size - len(drafted), *totals))
        else:  # the next round may have no plan
            self._ahead = set()
        self._round = RoundState()

    def should_prefill(self, sequence: Candidate, drafter: DrafterName, size: int) -> bool:
        """Whether a drafter should read a prompt while the target does. On shared cores the reply must repay that."""
        settings = self.state.settings
        if settings.policy != "auto" or settings.min_depth:
            return may_draft(settings)
        policy = self._caller(sequence.caller).policy
        sources: list[Source] = [drafter, "ahead"] if drafter == "model" and settings.ahead != "off" else [drafter]
        source = max(sources, key=lambda each: policy.rule(each, size).speedup)
        if self.state.contention == 1:
            return policy.rule(source, size).depth > 0
        # Requests that came together are likely to again. If this one stays alone, reading later costs no more.
        size = max([size, *(each.num_sequences for each in self.state.recent)])
        return self._is_worth_catching_up(sequence, source, size)

    def end(self, sequence: Candidate, *, reached_limit: bool) -> None:
        """Forget a sequence, and remember how long its reply was."""
        self._ladders.pop(sequence.sequence_id, None)
        self._caller_of.pop(sequence.sequence_id, None)
        lengths = self._caller(sequence.caller).lengths
        lengths.add(sequence.num_prompt_tokens, sequence.num_generated, reached_limit=reached_limit)

    # The link's side.

    def observe_link(self, link_s: float) -> None:
        """Take the round trip of a heartbeat, or of a reply that no round waited for."""
        self.estimates.link.add(link_s)
        self._planners.clear()

    def observe_prefill(self, timing: DraftTiming) -> None:
        """Take the time in which the draft read a prompt beside the target, and so had only its share of the cores."""
        self.estimates.add_step(replace(timing, draft_s=timing.draft_s / self.state.contention))

    def set_link(self, address: str | None) -> None:
        if address not in (None, self.state.link):  # another replica, perhaps on other hardware
            self._count_measurements()
            self._estimates.link, self._estimates.ahead = LinkTime(), AheadCosts(slowdown=self.state.contention)
            self._estimates.steps.pop("model", None)
        self.state.link = address

    def set_draft(self, *, is_answering: bool, contention: float | None) -> None:
        """Take the link's state. `contention` is None while no draft is connected."""
        self.state.is_draft_silent = not is_answering
        if contention and contention != self.state.contention:
            self.state.contention, self.estimates.ahead = contention, AheadCosts(slowdown=contention)
            self._recompute_policies()

    # The deployment's side.

    def configure(self, settings: SpeculationSettings) -> None:
        if settings != self.state.settings:
            self.state.recent.clear()
        self.state.settings = settings
        self._recompute_policies()

    def wants_draft(self, now_s: float) -> bool:
        """Whether to hold a binding to a draft replica: at the start, and while one has lately been worth having."""
        if self._draft_wanted_s is None:
            self._draft_wanted_s = now_s
        return allows(self.state.settings, "model") and now_s - self._draft_wanted_s < self._release_after_s

    def take_report(self) -> Report:
        return deepcopy(Report(estimates=self.estimates, state=self.state, policy_version=self.policy.version))

    def apply(self, policy: Policy) -> None:
        """Follow the coordinator from now on. While it is down, its last policy holds."""
        self._pooled.policy = policy
        self._planners.clear()
        if policy.learnt:
            self.estimates.inherit(policy.learnt)

    def _count_measurements(self) -> None:
        if not self._uncounted:
            return
        for measurement, is_ahead in self._uncounted:
            self._estimates.add_costs(measurement, is_ahead=is_ahead)
            if self._estimates.verify.num_stalls == MAX_STALLS_IN_A_ROW + 1:
                self._explorer.has_machine_slowed = True
        for caller in self._callers.values():
            caller.count_outcomes()
        self._uncounted.clear()
        self._planners.clear()

    def _caller(self, caller_id: str) -> CallerEstimates:
        if caller_id not in self._callers:
            self._callers[caller_id] = CallerEstimates(Estimates(), self.policy)
            self._recompute_policy(self._callers[caller_id])
        return self._callers[caller_id]

    def _recompute_policies(self) -> None:
        for caller in self._callers.values():
            self._recompute_policy(caller)

    def _recompute_policy(self, caller: CallerEstimates) -> None:
        caller.estimates.share_costs(self.estimates)
        self._planners.clear()
        policy = compute_policy(caller.estimates, self.state, self.policy.share)
        caller.policy = replace(policy, version=self.policy.version)

    def _begin_round(self, now_s: float, size: int, caller_ids: Iterable[str]) -> bool:
        """Note a round in which the service chooses these callers' depth, and say whether it was time for a refit."""
        self.state.num_sequences, self._round.callers = size, set(map(self._caller, caller_ids))
        if any(caller.policy.is_draft_worth_waking for caller in self._round.callers):
            self._draft_wanted_s = now_s
        if now_s < self._refit_at_s:
            return False
        self._refit_at_s, self._round.has_refit = now_s + REFIT_PERIOD_S, True
        self._count_measurements()
        self._planners.clear()
        self._left_behind.clear()
        for caller in self._round.callers | {self._pooled}:
            caller.refit()
            if caller is not self._pooled or not self.policy.version:  # or the coordinator does it
                self._recompute_policy(caller)
        return True

    def _fixed_depths(self, candidates: Sequence[Candidate], num_prefill_tokens: int) -> dict[str, int]:
        """The depths that requests or a simple policy dictate. A request may go under the minimum."""
        settings, depths, asked = self.state.settings, {}, {}
        for each in candidates:
            sequence_id = each.sequence_id
            if each.fixed_depth is not None:
                asked[sequence_id] = min(each.fixed_depth, clamp(settings, each.fixed_depth))
            elif settings.policy == "ladder":
                depths[sequence_id] = self.state.ladder_depth = clamp(settings, self._ladders[sequence_id].depth)
            elif settings.policy == "fixed":
                depths[sequence_id] = clamp(settings, settings.fixed_depth)
        depths |= asked
        common_depth = min(depths.values()) if len(depths) == len(candidates) and not num_prefill_tokens else 0
        return depths | fairness.limit_depths(asked, common_depth, len(candidates))

    def _fixed_orders(
        self, candidates: Sequence[Candidate], depths: Mapping[str, int], num_prefill_tokens: int
    ) -> dict[str, Order]:
        """Orders for the fixed depths, each from the first preferred drafter that comes nearest to `min_depth`."""
        orders, least = {}, self.state.settings.min_depth
        has_bystander = num_prefill_tokens > 0 or len(depths) < len(candidates) or not all(depths.values())
        for each in candidates:
            if not (depth := depths.get(each.sequence_id)):
                continue
            reach = {
                drafter: min(each.offers[drafter].max_depth, least) for drafter in PREFERRED if drafter in each.offers
            }
            if has_bystander and each.fixed_depth and "model" in reach and self._is_long_wait(each):
                del reach["model"]
            if drafter := max(reach, key=reach.__getitem__, default=None):
                orders[each.sequence_id] = Order(drafter=drafter, depth=min(depth, each.offers[drafter].max_depth))
        return orders

    def _is_long_wait(self, sequence: Candidate) -> bool:
        wait_s = self._estimates.call_s("model", 1, 0, sequence.offers["model"].num_behind)
        return wait_s > max(fairness.MAX_FORCED_WAIT_S, self._estimates.verify.at(1))

    def _is_worth_catching_up(self, sequence: Candidate, source: Source, size: int) -> bool:
        caller = self._caller(sequence.caller)
        rule = caller.policy.rule(source, size)
        if not rule.depth or sequence.offers[drafter_of(source)].num_behind <= NEARLY_CAUGHT_UP:
            return rule.depth > 0
        return payback.repays(caller.estimates, caller.lengths, sequence, size, source, rule.speedup)

    def _stays_behind(self, sequence: Candidate, source: Source) -> bool:
        """Whether a drafter should not catch up yet. Weighing that in every round would slow a short reply."""
        size = self.state.num_sequences
        key = (sequence.sequence_id, source, size)
        if key not in self._left_behind and not self._is_worth_catching_up(sequence, source, size):
            self._left_behind.add(key)
        return key in self._left_behind

    def _choose_ahead(
        self, candidates: Sequence[Candidate], depths: Mapping[str, int], num_prefill_tokens: int
    ) -> set[str]:
        """The sequences to run ahead for. That may slow the whole batch, so requests can force it only together."""
        size, service_mode = len(candidates), self.state.settings.ahead
        able = [each for each in candidates if "model" in each.offers and depths.get(each.sequence_id) != 0]
        if service_mode == "on" or (all(each.ahead == "on" for each in candidates) and not num_prefill_tokens):
            forced = {each.sequence_id for each in able if each.ahead in ("on", None)}
        else:
            forced = set()
        undecided = [
            each
            for each in able
            if each.sequence_id not in forced and each.sequence_id not in depths
            if (each.ahead or service_mode) != "off"
        ]
        if not undecided:
            return forced
        caller = self._caller(undecided[0].caller)
        if num_prefill_tokens:  # such a round times no switch, and the batch is still growing
            is_on = caller.policy.prefers_ahead(size)
            return forced | {each.sequence_id for each in undecided if is_on and each.sequence_id in self._ahead}
        if not self._explorer.runs_ahead(caller, size):
            return forced
        # No round waits while a draft that runs ahead catches up, but on shared cores every forward pays for it.
        return forced | {
            each.sequence_id
            for each in undecided
            if each.sequence_id in self._ahead
            or any(self._is_worth_catching_up(each, source, size) for source in ("ahead", "model"))
        }

    def _add_automatic_orders(self, batch: list[Candidate], num_prefill_tokens: int, orders: dict[str, Order]) -> bool:
        """Add orders for the sequences at automatic depth, and say whether one is a probe."""
        by_caller: defaultdict[CallerEstimates, list[tuple[Candidate, Offers]]] = defaultdict(list)
        for each in batch:
            by_caller[self._caller(each.caller)].append((each, self._offers_by_source(each)))
        sources = {caller: {source for _, offers in own for source in offers} for caller, own in by_caller.items()}
        for caller, offered in sources.items():
            caller.sources |= offered
            self.state.sources |= offered
        self._round.planner = planner = self._planner(sources, num_prefill_tokens)
        if self.state.settings.max_depth == 0 or self._explorer.wants_plain_round(next(iter(sources)), planner):
            return False
        is_probe = False
        for caller, own in by_caller.items():
            own_orders = {
                each.sequence_id: order for each, offers in own if (order := self._order(caller, each, offers))
            }
            may_probe = self._round.has_refit and not is_probe  # only a refit brings a probe nearer
            if may_probe and (probe := self._explorer.choose_probe(caller, planner, own, own_orders)):
                sequence_id, order = probe
                own_orders[sequence_id], self._round.min_depths[sequence_id], is_probe = order, order.depth, True
            orders |= own_orders
        return is_probe

    def _planner(self, sources: Mapping[CallerEstimates, set[Source]], num_prefill_tokens: int) -> RoundPlanner:
        offered = tuple((caller, frozenset(own)) for caller, own in sources.items())
        shape = (self.state.num_sequences, num_prefill_tokens, self.state.context_length // 256, offered)
        if shape not in self._planners:
            self._planners[shape] = RoundPlanner(self.state, sources, num_prefill_tokens)
        self._planners[shape].begin_round()
        return self._planners[shape]

    def _offers_by_source(self, sequence: Candidate) -> Offers:
        is_ahead = sequence.sequence_id in self._ahead
        return {
            "ahead" if is_ahead and drafter == "model" else source_of(drafter, offer): offer
            for drafter, offer in sequence.offers.items()
        }

    def _order(self, caller: CallerEstimates, sequence: Candidate, offers: Offers) -> Order | None:
        assert self._round.planner
        if least := self.state.settings.min_depth:
            least = min(least, max(offer.max_depth for offer in offers.values()))
        elif any(offer.num_behind > NEARLY_CAUGHT_UP for offer in offers.values()):
            offers = {
                source: offer
                for source, offer in offers.items()
                if source == "ahead" or not self._stays_behind(sequence, source)
            }
        self._round.min_depths[sequence.sequence_id] = least
        return self._round.planner.order(caller, sequence.sequence_id, offers, least)
