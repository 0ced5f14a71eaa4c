"""Chooses each round's drafters and depths in one target replica, within the pair's policy, and records the results."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

from specdec_core.control.costs import AheadCosts, LinkTime
from specdec_core.control.estimates import Estimates, Source, source_of
from specdec_core.control.exploration import Explorer
from specdec_core.control.interface import Candidate, Cut, DraftTokens, Measurement, Offer, Order, Plan
from specdec_core.control.ladder import Ladder
from specdec_core.control.messages import Policy, Report, Rule, TargetState
from specdec_core.control.planner import PAYBACK_TOKENS, RoundPlanner
from specdec_core.control.policy import MIN_SPEEDUP, allows, clamp, compute_policy
from specdec_core.settings import DrafterName, SpeculationSettings

REFIT_PERIOD_S = 0.5
DEADLINE_SLACK_S = 0.5  # beyond twice the expected time, or a busy machine passes for a dead draft
DRAFT_SILENT_AFTER_S = 5.0  # ten heartbeats


class DepthController:
    """One for each target replica. `now_s` is any monotonic clock. Not thread-safe."""

    def __init__(self, settings: SpeculationSettings, *, release_after_s: float = 60.0) -> None:
        self.estimates = Estimates()
        self.state = TargetState(settings=settings)
        self.policy = compute_policy(self.estimates, self.state)
        self._explorer = Explorer(self.estimates, self.state)
        self._ladders: defaultdict[str, Ladder] = defaultdict(Ladder)
        self._planner: RoundPlanner | None = None  # of the present round, as are the next three
        self._min_depths: dict[str, int] = {}
        self._ahead: set[str] = set()  # the sequences for which the draft runs ahead
        self._is_service_round = False  # the service chooses some depth in this round, and not only the requests
        self._decoded_s = 0.0  # since the last refit
        self._refit_at_s = self._heard_s = -math.inf
        self._release_after_s = release_after_s
        self._draft_wanted_s: float | None = None

    # The round loop's side.

    def wants_offers(self, now_s: float, num_sequences: int) -> bool:
        """If not, sequences with no depth of their own decode plain, and `plan` need not be called for them."""
        return (
            self._refit_if_due(now_s, num_sequences)  # now and then, for probes and new drafters
            or self.state.settings.policy != "auto"
            or bool(self._ahead)
            or any(self.policy.rule(source, num_sequences).depth for source in self.state.sources)
        )

    def plan(self, now_s: float, candidates: Sequence[Candidate], num_prefill_tokens: int) -> Plan:
        if any(each.fixed_depth is None for each in candidates):
            self._refit_if_due(now_s, len(candidates))
            self.state.context_length = sum(each.context_length for each in candidates) // len(candidates)
        depths = {each.sequence_id: self._fixed_depth(each) for each in candidates}
        ahead = self._choose_ahead(candidates, depths, num_prefill_tokens)
        orders = {
            each.sequence_id: self._fixed_order(each, depth)
            for each in candidates
            if (depth := depths[each.sequence_id]) and each.offers
        }
        self._min_depths, self._ahead = {name: order.depth for name, order in orders.items()}, ahead
        automatic = [each for each in candidates if depths[each.sequence_id] is None and each.offers]
        is_probe = bool(automatic) and self._add_automatic_orders(automatic, ahead, num_prefill_tokens, orders)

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
                self.state.is_draft_silent = timing.is_late
                self._heard_s = -math.inf if timing.is_late else now_s
        if self._is_service_round:
            self._decoded_s += measurement.verify_s
        else:  # the next round may have no plan
            self._ahead = set()
        self._planner, self._is_service_round = None, False

    def observe_link(self, now_s: float, link_s: float) -> None:
        """Take the round trip of a heartbeat, or of a reply that no round waited for."""
        self._heard_s, self.state.is_draft_silent = now_s, False
        self.estimates.link.add(link_s)

    def should_prefill(
        self, drafter: DrafterName, num_sequences: int, num_pending_tokens: int, num_remaining: int
    ) -> bool:
        """Whether a drafter should prefill a prompt while the target does: the request must repay that work."""
        settings, rule = self.state.settings, self.policy.rule(drafter, num_sequences)
        if settings.policy != "auto" or settings.min_depth:
            return clamp(settings, settings.fixed_depth if settings.policy == "fixed" else 1) > 0
        if drafter == "model" and settings.ahead != "off":
            rule = max(rule, self.policy.rule("ahead", num_sequences), key=lambda each: each.speedup)
        return self._repays(drafter, rule, num_sequences, num_pending_tokens, num_remaining)

    def forget(self, sequence_id: str) -> None:
        self._ladders.pop(sequence_id, None)

    # The deployment's side.

    def configure(self, settings: SpeculationSettings) -> None:
        self.state.settings = settings
        self.policy = replace(
            compute_policy(self.estimates, self.state, self.policy.share), version=self.policy.version
        )

    def set_link(self, name: str | None) -> None:
        if name not in (None, self.state.link):  # another replica, perhaps on other hardware
            self.estimates.link, self.estimates.ahead = LinkTime(), AheadCosts()
            self.estimates.steps.pop("model", None)
        self.state.link = name

    def wants_draft(self, now_s: float) -> bool:
        """Whether to hold a binding to a draft replica: at the start, and while one has lately been worth having."""
        if self._draft_wanted_s is None:
            self._draft_wanted_s = now_s
        return allows(self.state.settings, "model") and now_s - self._draft_wanted_s < self._release_after_s

    def take_report(self) -> Report:
        return deepcopy(Report(estimates=self.estimates, state=self.state, policy_version=self.policy.version))

    def apply(self, policy: Policy) -> None:
        """Follow the coordinator from now on. While it is down, its last policy holds."""
        self.policy = policy
        if policy.learnt:
            self.estimates.inherit(policy.learnt)

    def _refit_if_due(self, now_s: float, num_sequences: int) -> bool:
        """Note a round in which the service chooses some depth, and say whether it was time for a refit."""
        self.state.num_sequences, self._is_service_round = num_sequences, True
        if self.policy.is_draft_worth_waking:
            self._draft_wanted_s = now_s
        if now_s < self._refit_at_s:
            return False
        self.estimates.refit(self._decoded_s)
        self._explorer.advance(self._decoded_s)
        self._decoded_s, self._refit_at_s = 0.0, now_s + REFIT_PERIOD_S
        self.state.is_draft_silent = now_s - self._heard_s > DRAFT_SILENT_AFTER_S
        if not self.policy.version:
            self.policy = compute_policy(self.estimates, self.state)
        return True

    def _fixed_depth(self, candidate: Candidate) -> int | None:
        """The depth that the request or a simple policy dictates. A request may go under the minimum."""
        settings = self.state.settings
        if candidate.fixed_depth is not None:
            return min(candidate.fixed_depth, clamp(settings, candidate.fixed_depth))
        if settings.policy == "ladder":
            self.state.ladder_depth = clamp(settings, self._ladders[candidate.sequence_id].depth)
            return self.state.ladder_depth
        return clamp(settings, settings.fixed_depth) if settings.policy == "fixed" else None

    def _fixed_order(self, candidate: Candidate, depth: int) -> Order:
        """From the draft model, or else a head, or else a lookup. One that can reach `min_depth` goes first."""
        offers, min_depth = candidate.offers, self.state.settings.min_depth
        drafter = min(
            offers, key=lambda name: (-min(offers[name].max_depth, min_depth), name == "ngram", name != "model")
        )
        return Order(drafter=drafter, depth=min(depth, offers[drafter].max_depth))

    def _repays(self, source: Source, rule: Rule, num_sequences: int, num_behind: int, num_remaining: int) -> bool:
        """Whether drafting by this rule saves a sequence more time than the draft takes to catch up with it."""
        token_s = float(self.estimates.verify.seconds(num_sequences)) / num_sequences
        saved_s = min(num_remaining, PAYBACK_TOKENS) * token_s * (1 - MIN_SPEEDUP / rule.speedup)
        return rule.depth > 0 and saved_s > num_behind * self.estimates.step(source).per_token_s

    def _choose_ahead(
        self, candidates: Sequence[Candidate], depths: Mapping[str, int | None], num_prefill_tokens: int
    ) -> set[str]:
        modes = {
            each.sequence_id: each.ahead or self.state.settings.ahead
            for each in candidates
            if "model" in each.offers and depths[each.sequence_id] != 0
        }
        chosen = {name for name, mode in modes.items() if mode == "on"}
        size = len(candidates)
        best = max(self.policy.rule("ahead", size), self.policy.rule("model", size), key=lambda rule: rule.speedup)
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
        if num_prefill_tokens:  # such a round times no switch, and the batch is still growing
            return chosen | (undecided & self._ahead) if self.policy.prefers_ahead(size) else chosen
        return chosen | undecided if self._explorer.runs_ahead(self.policy, size) else chosen

    def _add_automatic_orders(
        self, batch: list[Candidate], ahead: set[str], num_prefill_tokens: int, orders: dict[str, Order]
    ) -> bool:
        """Add orders for the sequences at automatic depth, and say whether one is a probe."""
        settings = self.state.settings
        offers: dict[str, dict[Source, Offer]] = {
            each.sequence_id: {
                "ahead" if name == "model" and each.sequence_id in ahead else source_of(name, offer): offer
                for name, offer in each.offers.items()
            }
            for each in batch
        }
        sources = {source for each in offers.values() for source in each}
        self.state.sources |= sources
        self._planner = planner = RoundPlanner(self.estimates, self.policy, self.state, sources, num_prefill_tokens)
        if settings.max_depth == 0 or self._explorer.wants_plain_round(planner):
            return False
        for each in batch:
            name, least = each.sequence_id, min(settings.min_depth, max(o.max_depth for o in each.offers.values()))
            if order := planner.order(name, offers[name], each.num_remaining, least):
                orders[name], self._min_depths[name] = order, least
        if probe := self._explorer.choose_probe(planner, offers, orders):
            name, order = probe
            orders[name], self._min_depths[name] = order, order.depth
        return probe is not None
