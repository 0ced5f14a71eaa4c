"""Tries what the policy passes over, so that a wrong estimate is corrected: probes, and trials of running ahead."""

import math
from collections.abc import Mapping

from specdec_core.control.costs import MAX_STALLS_IN_A_ROW, NUM_SWITCH_ROUNDS
from specdec_core.control.estimates import LOOKUPS, Estimates, Source, drafter_of
from specdec_core.control.interface import Offer, Order
from specdec_core.control.messages import Policy, TargetState
from specdec_core.control.planner import RoundPlanner

CLEAR_SPEEDUP = 1.3  # under this, plain decoding is probed too, or a width that was timed luckily stays a loss for ever


class Explorer:
    """Each kind of probe has a timer in `state.probes`, which keeps its cost to a share of decoding time."""

    def __init__(self, estimates: Estimates, state: TargetState) -> None:
        self._estimates, self._state, self._timers = estimates, state, state.probes
        self._trial: list[bool] = []  # whether to run ahead in each of the next rounds

    def advance(self, decoded_s: float) -> None:
        for timer in self._timers.values():
            timer.waited_s += decoded_s

    def wants_plain_round(self, planner: RoundPlanner) -> bool:
        if self._state.settings.min_depth:
            return False
        # When forwards get slower, only a plain round tells whether the machine or the width is to blame.
        if self._estimates.verify.num_stalls == MAX_STALLS_IN_A_ROW + 1:
            return True
        cost_s = (planner.speedup - 1) * planner.plain_s
        return 1 < planner.speedup < CLEAR_SPEEDUP and self._timers["plain"].is_due(cost_s)

    def choose_probe(
        self, planner: RoundPlanner, offers: Mapping[str, Mapping[Source, Offer]], orders: Mapping[str, Order]
    ) -> tuple[str, Order] | None:
        """A sequence and its order, if it is time to try a drafter that is off, or one that is on at more depth."""
        in_use = {order.drafter for order in orders.values()}
        for source in sorted({source for each in offers.values() for source in each}):
            # A lookup is scored for free, so its probes serve only to time widths that nothing else visits.
            is_used = bool(in_use) if source in LOOKUPS else drafter_of(source) in in_use
            if is_used:
                self._timers.pop(drafter_of(source), None)
                if source in LOOKUPS:
                    continue
            _, name = min((each[source].num_behind, name) for name, each in offers.items() if source in each)
            order, cost_s = planner.probe(source, offers[name][source], is_deeper=is_used)
            timer = self._timers["deeper" if is_used else order.drafter]
            if order.depth >= self._state.settings.min_depth and timer.is_due(cost_s):
                return name, order
        return None

    def runs_ahead(self, policy: Policy, size: int) -> bool:
        """Whether the draft runs ahead in this round: as the policy prefers, except in a trial of the other way."""
        ahead, turns, is_on = policy.rule("ahead", size), policy.rule("model", size), policy.prefers_ahead(size)
        loss = abs(math.log(ahead.speedup / max(turns.speedup, 1)))
        cost_s = 2 * loss * NUM_SWITCH_ROUNDS * float(self._estimates.verify.seconds(size))
        # The first trials come sooner, since one may have been timed badly.
        max_interval_s = 2.0 ** min(self._estimates.ahead.num_switches, 20)
        if not self._trial and (ahead.depth or turns.depth) and self._timers["ahead"].is_due(cost_s, max_interval_s):
            self._trial = [not is_on] * NUM_SWITCH_ROUNDS + [is_on] * NUM_SWITCH_ROUNDS
        return self._trial.pop(0) if self._trial else is_on
