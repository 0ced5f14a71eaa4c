"""The controller in a target replica. It follows the pair's policy, which it may only shorten, and measures."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

from specdec_core.control.costs import MAX_STALLS_IN_A_ROW, NUM_SWITCH_ROUNDS, AheadCosts, LinkTime
from specdec_core.control.estimates import LOOKUPS, Estimates, Source, drafter_of, source_of
from specdec_core.control.interface import Candidate, Cut, DraftTokens, Measurement, Offer, Order, Plan
from specdec_core.control.ladder import Ladder
from specdec_core.control.messages import Policy, Report, Rule, TargetState
from specdec_core.control.planner import PAYBACK_TOKENS, RoundPlanner
from specdec_core.control.policy import MIN_SPEEDUP, allows, clamp, issue
from specdec_core.settings import DrafterName, SpeculationSettings

REFIT_PERIOD_S = 0.5
CLEAR_SPEEDUP = 1.3  # under this, plain decoding is probed too, or a width that was timed luckily stays a loss for ever
DEADLINE_SLACK_S = 0.5  # beyond twice the expected time, or a busy machine passes for a dead draft
DRAFT_SILENT_AFTER_S = 5.0  # ten heartbeats


class DepthController:
    """One for each target replica. `now_s` is any monotonic clock. Not thread-safe."""

    def __init__(self, settings: SpeculationSettings, *, release_after_s: float = 60.0) -> None:
        self.estimates = Estimates()
        self.situation = TargetState(settings=settings)
        self.policy = issue(self.estimates, self.situation)
        self._ladders: defaultdict[str, Ladder] = defaultdict(Ladder)
        self._planner: RoundPlanner | None = None  # of the present round, as are the next three
        self._min_depths: dict[str, int] = {}
        self._ahead: set[str] = set()  # the sequences for which the draft runs ahead
        self._is_governed = False
        self._trial: list[bool] = []  # whether to run ahead in the next rounds, against the policy
        self._decoded_s = 0.0  # since the last refit
        self._refit_at_s = self._heard_s = -math.inf
        self._release_after_s = release_after_s
        self._draft_wanted_s: float | None = None

    # The round loop's side.

    def wants_offers(self, now_s: float, num_sequences: int) -> bool:
        """If not, sequences with no depth of their own decode plain, and `plan` need not be called for them."""
        return (
            self._refit_if_due(now_s, num_sequences)  # now and then, for probes and new drafters
            or self.situation.settings.policy != "auto"
            or bool(self._ahead)
            or any(self.policy.rule(source, num_sequences).depth for source in self.situation.sources)
        )

    def plan(self, now_s: float, candidates: Sequence[Candidate], num_prefill_tokens: int) -> Plan:
        if any(each.fixed_depth is None for each in candidates):
            self._refit_if_due(now_s, len(candidates))
            self.situation.context_length = sum(each.context_length for each in candidates) // len(candidates)
        depths = {each.sequence_id: self._set_depth(each) for each in candidates}
        ahead, orders = self._choose_ahead(candidates, depths, num_prefill_tokens), {}
        for each in candidates:
            if (depth := depths[each.sequence_id]) and each.offers:
                reach = {
                    name: min(offer.max_depth, self.situation.settings.min_depth) for name, offer in each.offers.items()
                }
                drafter = min(reach, key=lambda name: (-reach[name], name == "ngram", name != "model"))
                orders[each.sequence_id] = Order(drafter=drafter, depth=min(depth, each.offers[drafter].max_depth))
        self._min_depths, self._ahead = {name: order.depth for name, order in orders.items()}, ahead
        automatic = [each for each in candidates if depths[each.sequence_id] is None and each.offers]
        is_probe = bool(automatic) and self._order(automatic, ahead, num_prefill_tokens, orders)

        remote = [each for each in candidates if (order := orders.get(each.sequence_id)) and order.drafter == "model"]
        deadline_s = 0.0
        if remote:
            depth = max(orders[each.sequence_id].depth for each in remote)
            num_behind = sum(each.offers["model"].num_behind for each in remote)
            deadline_s = 2 * self.estimates.call_s("model", len(remote), depth, num_behind) + DEADLINE_SLACK_S
        if (remote and not is_probe) or any(depths.values()):
            self._draft_wanted_s = now_s
        return Plan(
            orders=orders,
            deadline_s=deadline_s,
            is_probe=is_probe,
            ahead=dict.fromkeys(ahead, self.policy.lookahead(len(candidates))) if ahead else {},
            share=self.policy.share,
            tokens_per_s=self._planner.tokens_per_s if self._planner else 0.0,
        )

    def trim(self, drafts: Mapping[str, DraftTokens]) -> Mapping[str, Cut]:
        """Given what came back for the last plan, say which tokens are worth their width."""
        if self._planner and drafts:
            return self._planner.trim(drafts, self._min_depths)
        return {name: Cut(len(draft.token_ids)) for name, draft in drafts.items()}

    def observe(self, now_s: float, measurement: Measurement) -> None:
        self.estimates.add(measurement, bool(self._ahead))
        for outcome in measurement.outcomes:
            if outcome.sequence_id in self._ladders:
                self._ladders[outcome.sequence_id].add(outcome)
        for timing in measurement.timings:
            if timing.drafter == "model":
                self._hear(-math.inf if timing.is_late else now_s)
        self._decoded_s += measurement.verify_s * self._is_governed
        if not self._is_governed:  # the next round may have no plan
            self._ahead = set()
        self._planner, self._is_governed = None, False

    def observe_link(self, now_s: float, link_s: float) -> None:
        """Take the round trip of a heartbeat, or of a reply that no round waited for."""
        self._hear(now_s)
        self.estimates.link.add(link_s)

    def should_prefill(
        self, drafter: DrafterName, num_sequences: int, num_pending_tokens: int, num_remaining: int
    ) -> bool:
        """Whether a drafter should prefill a prompt while the target does: the request must repay that work."""
        settings, rule = self.situation.settings, self.policy.rule(drafter, num_sequences)
        if settings.policy != "auto" or settings.min_depth:
            return clamp(settings, settings.fixed_depth if settings.policy == "fixed" else 1) > 0
        may_run_ahead = settings.ahead == "on" or (settings.ahead == "auto" and "ahead" in self.situation.sources)
        if drafter == "model" and may_run_ahead:
            rule = max(rule, self.policy.rule("ahead", num_sequences), key=lambda each: each.speedup)
        return self._repays(drafter, rule, num_sequences, num_pending_tokens, num_remaining)

    def forget(self, sequence_id: str) -> None:
        self._ladders.pop(sequence_id, None)

    # The deployment's side.

    def configure(self, settings: SpeculationSettings) -> None:
        self.situation.settings = settings
        self.policy = replace(issue(self.estimates, self.situation, self.policy.share), version=self.policy.version)

    def set_link(self, name: str | None) -> None:
        if name not in (None, self.situation.link):  # another replica, perhaps on other hardware
            self.estimates.link, self.estimates.ahead = LinkTime(), AheadCosts()
            self.estimates.steps.pop("model", None)
        self.situation.link = name

    def wants_draft(self, now_s: float) -> bool:
        """Whether to hold a binding to a draft replica: at the start, and while one has lately been worth having."""
        if self._draft_wanted_s is None:
            self._draft_wanted_s = now_s
        return allows(self.situation.settings, "model") and now_s - self._draft_wanted_s < self._release_after_s

    def take_report(self) -> Report:
        return deepcopy(Report(estimates=self.estimates, situation=self.situation, policy_version=self.policy.version))

    def apply(self, policy: Policy) -> None:
        """Follow the coordinator from now on. While it is down, its last policy holds."""
        self.policy = policy
        if policy.learnt:
            self.estimates.inherit(policy.learnt)

    def _hear(self, now_s: float) -> None:
        self._heard_s, self.situation.is_draft_silent = now_s, now_s == -math.inf

    def _refit_if_due(self, now_s: float, num_sequences: int) -> bool:
        """Note a round in which the service chooses some depth, and say whether it was time for a refit."""
        self.situation.num_sequences, self._is_governed = num_sequences, True
        if self.policy.is_draft_worth_waking:
            self._draft_wanted_s = now_s
        if now_s < self._refit_at_s:
            return False
        self.estimates.refit(self._decoded_s)
        for probe in self.situation.probes.values():
            probe.waited_s += self._decoded_s
        self._decoded_s, self._refit_at_s = 0.0, now_s + REFIT_PERIOD_S
        self.situation.is_draft_silent = now_s - self._heard_s > DRAFT_SILENT_AFTER_S
        if not self.policy.version:
            self.policy = issue(self.estimates, self.situation)
        return True

    def _set_depth(self, candidate: Candidate) -> int | None:
        """The depth that the request or a simple policy dictates. A request may go under the minimum."""
        settings = self.situation.settings
        if candidate.fixed_depth is not None:
            return min(candidate.fixed_depth, clamp(settings, candidate.fixed_depth))
        if settings.policy == "ladder":
            self.situation.ladder_depth = clamp(settings, self._ladders[candidate.sequence_id].depth)
            return self.situation.ladder_depth
        return clamp(settings, settings.fixed_depth) if settings.policy == "fixed" else None

    def _repays(self, source: Source, rule: Rule, num_sequences: int, num_behind: int, num_remaining: int) -> bool:
        """Whether drafting by this rule saves a sequence more time than the draft takes to catch up with it."""
        token_s = float(self.estimates.verify.seconds(num_sequences)) / num_sequences
        saved_s = min(num_remaining, PAYBACK_TOKENS) * token_s * (1 - MIN_SPEEDUP / rule.speedup)
        return rule.depth > 0 and saved_s > num_behind * self.estimates.step(source).per_token_s

    def _choose_ahead(
        self, candidates: Sequence[Candidate], depths: Mapping[str, int | None], num_prefill_tokens: int
    ) -> set[str]:
        modes = {
            each.sequence_id: each.ahead or self.situation.settings.ahead
            for each in candidates
            if "model" in each.offers and each.offers["model"].can_run_ahead and depths[each.sequence_id] != 0
        }
        self.situation.sources.update(["ahead"] if modes else [])
        chosen = {name for name, mode in modes.items() if mode == "on"}
        size = len(candidates)
        ahead, turns = (self.policy.rule(source, size) for source in ("ahead", "model"))
        best = max(ahead, turns, key=lambda rule: rule.speedup)
        # No round waits while a draft that runs ahead catches up, but on shared cores every forward pays for it.
        undecided = {
            name
            for each in candidates
            if modes.get(name := each.sequence_id) == "auto" and depths[name] is None
            if name in self._ahead
            or self._repays("ahead", best, size, each.offers["model"].num_behind, each.num_remaining)
        }
        if not undecided:
            return chosen
        is_on, loss = self.policy.prefers_ahead(size), abs(math.log(ahead.speedup / max(turns.speedup, 1)))
        if num_prefill_tokens:  # such a round times no switch, and the batch is still growing
            return chosen | undecided & self._ahead if is_on else chosen
        cost_s = 2 * loss * NUM_SWITCH_ROUNDS * float(self.estimates.verify.seconds(size))
        probe = self.situation.probes["ahead"]
        # The first trials come sooner, since one may have been timed badly.
        max_interval_s = 2.0 ** min(self.estimates.ahead.num_switches, 20)
        if best.depth and not self._trial and probe.is_due(cost_s, max_interval_s):
            self._trial = [not is_on] * NUM_SWITCH_ROUNDS + [is_on] * NUM_SWITCH_ROUNDS
        return chosen | undecided if (self._trial.pop(0) if self._trial else is_on) else chosen

    def _order(
        self, batch: list[Candidate], ahead: set[str], num_prefill_tokens: int, orders: dict[str, Order]
    ) -> bool:
        """Add orders for the sequences at automatic depth, and say whether one is a probe."""
        settings, probes = self.situation.settings, self.situation.probes
        offers: dict[str, dict[Source, Offer]] = {
            each.sequence_id: {
                "ahead" if name == "model" and each.sequence_id in ahead else source_of(name, offer): offer
                for name, offer in each.offers.items()
            }
            for each in batch
        }
        sources = {source for each in offers.values() for source in each}
        self.situation.sources |= sources
        self._planner = planner = RoundPlanner(self.estimates, self.policy, self.situation, sources, num_prefill_tokens)
        is_narrow = 1 < planner.speedup < CLEAR_SPEEDUP and not settings.min_depth
        is_plain_due = is_narrow and probes["plain"].is_due((planner.speedup - 1) * planner.plain_s)
        # When forwards get slower, only a plain round tells whether the machine or the width is to blame.
        has_slowed = self.estimates.verify.num_stalls == MAX_STALLS_IN_A_ROW + 1 and not settings.min_depth
        if settings.max_depth == 0 or is_plain_due or has_slowed:
            return False
        for each in batch:
            name, least = each.sequence_id, min(settings.min_depth, max(o.max_depth for o in each.offers.values()))
            if order := planner.order(name, offers[name], each.num_remaining, least):
                orders[name], self._min_depths[name] = order, least
        # A lookup is scored for free, so its probes serve only to time widths that nothing else visits.
        for source in sorted(sources):
            if is_used := any(order.drafter == drafter_of(source) or source in LOOKUPS for order in orders.values()):
                probes.pop(drafter_of(source), None)
            if is_used and source in LOOKUPS:
                continue
            _, name = min((each[source].num_behind, name) for name, each in offers.items() if source in each)
            # A drafter in use is probed deeper, or a width that was once dear would never be timed again.
            order, cost_s = planner.probe(source, offers[name][source], is_deeper=is_used)
            is_allowed = order.depth >= self._min_depths.get(name, 0)
            if is_allowed and probes["deeper" if is_used else order.drafter].is_due(cost_s):
                orders[name], self._min_depths[name] = order, order.depth
                return True
        return False
