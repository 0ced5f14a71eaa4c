"""Cuts guesses to fit a forward's width and the KV cache. No sequence is ever preempted for a guess."""

from collections.abc import Mapping
from dataclasses import replace

from specdec_core.control.fairness import share_out
from specdec_core.control.interface import Cut, DraftTokens, Plan
from specdec_core.engine.verify import Guesses
from specdec_core.runner.interface import Leaf, Runner


def fit_plan(plan: Plan, room: int) -> Plan:
    """Lower the deepest orders until all of them fit in `room` tokens."""
    if sum([order.depth for order in plan.orders.values()]) <= room:
        return plan
    depths = share_out({sequence_id: order.depth for sequence_id, order in plan.orders.items()}, room)
    return replace(
        plan,
        orders={
            sequence_id: replace(plan.orders[sequence_id], depth=each) for sequence_id, each in depths.items() if each
        },
    )


def fit_guesses(
    drafts: Mapping[str, DraftTokens], cuts: Mapping[str, Cut], room: int, runner: Runner
) -> dict[str, Guesses]:
    """The guesses that have room in the KV cache, with as many leaves as `room` has tokens to spare."""
    room -= sum(cut.depth for cut in cuts.values())
    guesses: dict[str, Guesses] = {}
    for sequence_id, cut in cuts.items():
        draft = drafts[sequence_id]
        token_ids = draft.token_ids[: cut.depth]
        leaves = [Leaf(index, draft.second_ids[index]) for index in cut.leaves[: max(room, 0)]] if cut.leaves else ()
        if runner.reserve(sequence_id, runner.length(sequence_id) + 1 + len(token_ids) + len(leaves)):
            guesses[sequence_id] = token_ids, leaves
            room -= len(leaves)
    return guesses
