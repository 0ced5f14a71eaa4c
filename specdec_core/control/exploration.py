"""Tries what the policy passes over, so that a wrong estimate is corrected: probes, and trials of running ahead."""

import math
from collections.abc import Mapping, Sequence

from specdec_core.control import payback
from specdec_core.control.callers import CallerEstimates
from specdec_core.control.costs import NUM_SWITCH_ROUNDS
from specdec_core.control.estimates import LOOKUPS, Source, drafter_of
from specdec_core.control.interface import Candidate, Offer, Order
from specdec_core.control.messages import TargetState
from specdec_core.control.planner import RoundPlanner

CLEAR_SPEEDUP = 1.3  # under this, plain decoding is probed too, or a width that was timed luckily stays a loss for ever
MAX_CATCH_UP_SHARE = 0.1  # of a request's time so far, or one short request pays for a probe that many have earned

Offers = Mapping[Source, Offer]


class Explorer:
    """Decides when to probe. Each kind has a timer in `CallerEstimates.probes`, which bounds its share of the time."""

    def __init__(self, state: TargetState) -> None:
        self._state = state
        self.has_machine_slowed = False  # since the last plain round that this asked for
        self._trial: list[bool] = []  # whether to run ahead in each of the next rounds

    def wants_plain_round(self, caller: CallerEstimates, planner: RoundPlanner) -> bool:
        if self._state.settings.min_depth:
            return False
        # When forwards get slower, only a plain round tells whether the machine or the width is to blame.
        if self.has_machine_slowed:
            self.has_machine_slowed = False
            return True
        cost_s = (planner.speedup - 1) * planner.plain_s
        return 1 < planner.speedup < CLEAR_SPEEDUP and caller.probes["plain"].is_due(cost_s)

    def choose_probe(
        self,
        caller: CallerEstimates,
        planner: RoundPlanner,
        batch: Sequence[tuple[Candidate, Offers]],
        orders: Mapping[str, Order],
    ) -> tuple[str, Order] | None:
        """A sequence and its order, if it is time to try a drafter that is off, or one that is on at more depth."""
        in_use = {order.drafter for order in orders.values()}
        for source in sorted({source for _, offers in batch for source in offers}):
            # A lookup is scored for free, so its probes serve only to time widths that nothing else visits.
            is_used = bool(in_use) if source in LOOKUPS else drafter_of(source) in in_use
            if is_used:
                caller.probes.pop(drafter_of(source), None)
                if source in LOOKUPS:
                    continue
            timer = caller.probes["deeper" if is_used else drafter_of(source)]
            if timer.waited_s < timer.MIN_INTERVAL_S:
                continue
            sequence, offer = min(
                ((each, offers[source]) for each, offers in batch if source in offers),
                key=lambda pair: pair[1].num_behind,
            )
            spent_s = payback.spent_s(caller.estimates, sequence, self._state.num_sequences)
            # At its estimated price, a drafter that was timed badly would be too dear ever to be timed again.
            step = caller.estimates.step(source)
            discount = step.lower_bound_share if step.num_samples and not is_used else 1.0
            is_near = discount * offer.num_behind * step.per_token_s <= MAX_CATCH_UP_SHARE * spent_s
            order, cost_s = planner.probe(caller, source, offer, is_deeper=is_used)
            if is_near and order.depth >= self._state.settings.min_depth and timer.is_due(cost_s):
                return sequence.sequence_id, order
        return None

    def runs_ahead(self, caller: CallerEstimates, size: int) -> bool:
        """Whether the draft runs ahead in this round: as the policy prefers, except in a trial of the other way."""
        is_on = caller.policy.prefers_ahead(size)
        if not self._trial and self._is_trial_due(caller, size):
            self._trial = [not is_on] * NUM_SWITCH_ROUNDS + [is_on] * NUM_SWITCH_ROUNDS
        return self._trial.pop(0) if self._trial else is_on

    def _is_trial_due(self, caller: CallerEstimates, size: int) -> bool:
        ahead, turns = caller.policy.rule("ahead", size), caller.policy.rule("model", size)
        is_promising = ahead.depth > 0 and ahead.speedup > turns.speedup
        if not (is_promising or (turns.depth and self._state.contention == 1)):
            return False
        loss = abs(math.log(ahead.speedup / max(turns.speedup, 1)))
        cost_s = 2 * loss * NUM_SWITCH_ROUNDS * caller.estimates.verify.at(size)
        # The first trials come sooner, since one may have been timed badly.
        return caller.probes["ahead"].is_due(cost_s, 2.0 ** min(caller.estimates.ahead.num_switches, 20))
