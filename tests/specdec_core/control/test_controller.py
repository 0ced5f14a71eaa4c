from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec_core.control.controller import DepthController
from specdec_core.control.costs import CALIBRATION_WIDTHS, CostCurve, LinkTime
from specdec_core.control.interface import Candidate, Cut, DraftOutcome, DraftTiming, DraftTokens, Measurement, Offer
from specdec_core.settings import SpeculationSettings
from tests.specdec_core.control.simulation import buckets, cpu, flat, quantised


def calibrated(verify_ms=cpu, **options):
    controller = DepthController(SpeculationSettings(**options))
    for width in CALIBRATION_WIDTHS * 3:
        controller.observe(0.0, Measurement(width=width, num_sequences=1, verify_s=verify_ms(width) / 1e3))
    controller.configure(SpeculationSettings(**options))  # which issues a policy
    return controller


def candidate(name="a", *, fixed_depth=None, num_remaining=100, caller="", **offers):
    offers = offers or {"model": Offer(max_depth=50)}
    return Candidate(
        sequence_id=name,
        context_length=50,
        num_remaining=num_remaining,
        offers=offers,
        fixed_depth=fixed_depth,
        caller=caller,
        can_stop=False,
    )


def score(controller, num_accepted, num_checked, name="a", drafter="model", **fields):
    outcome = DraftOutcome(
        sequence_id=name, drafter=drafter, num_checked=num_checked, num_accepted=num_accepted, **fields
    )
    controller.observe(0.0, Measurement(width=1, num_sequences=1, verify_s=0.11, outcomes=[outcome]))


def depths(controller, *candidates, now_s=0.0):
    return {name: order.depth for name, order in controller.plan(now_s, candidates, 0).orders.items()}


def draft(*confidences):
    return DraftTokens(drafter="model", token_ids=[0] * len(confidences), confidences=confidences)


def test_one_stall_barely_moves_a_cost():
    curve = calibrated().estimates.verify
    before = curve.seconds(np.arange(1, 9))
    curve.add(4, 0, 30.0)
    assert curve.seconds(np.arange(1, 9)) == pytest.approx(before, rel=0.05)


def test_a_drift_of_the_machine_is_not_blamed_on_the_width_in_use():
    controller = calibrated()
    for step in range(300):
        controller.observe(0.0, Measurement(width=5, num_sequences=1, verify_s=cpu(5) / 1e3 * (1 + step / 600)))
    curve = controller.estimates.verify
    assert curve.seconds(np.array([1, 5])) == pytest.approx([1.5e-3 * cpu(1), 1.5e-3 * cpu(5)], rel=0.05)


def test_a_curve_learns_steps_and_the_cost_of_context():
    curve = CostCurve.guess(1.0, per_token=2e-5)
    for _ in range(30):
        for width in (1, 16, 17, 32, 64, 65):
            for context in (100, 4000):
                curve.add(width, width * context, buckets(width) / 1e3 + 1e-7 * width * context)
    widths = np.array([16, 17, 32, 64, 65])
    assert curve.seconds(widths) == pytest.approx([buckets(width) / 1e3 for width in widths], rel=0.03)
    assert curve.per_token_s == pytest.approx(1e-7, rel=0.1)


def test_the_link_ignores_a_stall_and_follows_a_change():
    link = LinkTime([0.002] * 5)
    seen = []
    for seconds in (3.0, 0.002, 0.002, 0.002, 0.4, 0.4, 0.4):
        link.add(seconds)
        seen.append(link.seconds)
    assert seen == [0.002] * 6 + [0.4]


def test_positions_after_a_rejection_or_the_end_of_a_request_are_not_trials():
    controller = calibrated()
    score(controller, num_accepted=1, num_checked=5)
    score(controller, num_accepted=1, num_checked=1)
    score(controller, num_accepted=0, num_checked=0)
    table = controller.estimates.acceptance("model").by_position
    assert (table.hits[:3].tolist(), table.trials[:3].tolist()) == ([2, 0, 0], [2, 1, 0])


def test_width_goes_to_the_most_confident_draft():
    controller = calibrated()
    controller.plan(0.0, [candidate("easy"), candidate("hard")], 0)
    kept = controller.trim({"easy": draft(0.99, 0.99, 0.99), "hard": draft(0.4, 0.4, 0.4)})
    assert kept == {"easy": Cut(3), "hard": Cut(1)}


def test_a_leaf_goes_where_the_second_choice_is_likeliest():
    controller = calibrated(lambda width: 100 if width <= 5 else 300)
    controller.plan(0.0, [candidate()], 0)
    guesses = replace(draft(0.99, 0.55, 0.99), second_ids=[1] * 3, second_confidences=[0.005, 0.4, 0.0])
    assert controller.trim({"a": guesses}) == {"a": Cut(3, (1,))}


def test_a_prediction_is_trusted_deeply_at_once():
    def kept(**fields):
        controller = calibrated(quantised)
        depth = depths(controller, candidate(ngram=Offer(max_depth=50, match_length=6, **fields)))["a"]
        return controller.trim({"a": DraftTokens(drafter="ngram", token_ids=[0] * depth)})["a"].depth

    assert kept(is_prediction=True) >= 16 > 8 >= kept()


def test_requests_force_running_ahead_only_together_and_may_always_forbid_it():
    def ahead(setting, *modes):
        batch = [replace(candidate(str(mode), fixed_depth=2), ahead=mode) for mode in modes]
        return set(calibrated(ahead=setting).plan(0.0, batch, 0).ahead)

    assert ahead("on", "on", "off", None) == {"on", "None"}
    assert ahead("auto", "on") == ahead("off", "on") == {"on"}
    assert ahead("auto", "on", None) == ahead("off", "on", "off") == set()


def test_where_nothing_pays_offers_are_wanted_only_now_and_then():
    controller = calibrated(lambda width: 100 * width**1.2)
    controller.plan(0.0, [candidate()], 0)
    assert [controller.wants_offers(now_s, 4) for now_s in (0.1, 0.2, 0.6, 0.7)] == [False, False, True, False]


def test_each_sequence_gets_the_drafter_that_suits_it():
    def offers(name, match_length):
        return candidate(name, model=Offer(max_depth=50), ngram=Offer(max_depth=50, match_length=match_length))

    controller = calibrated(flat)
    timing = DraftTiming(drafter="model", num_sequences=1, num_steps=4, draft_s=0.008)
    for _ in range(3):
        controller.observe(0.0, Measurement(width=1, num_sequences=1, verify_s=0.1, timings=[timing]))
        score(controller, 8, 8, drafter="ngram", match_length=16, was_verified=False)
    orders = controller.plan(0.0, [offers("copying", 16), offers("writing", 1)], 0).orders
    assert {name: order.drafter for name, order in orders.items()} == {"copying": "ngram", "writing": "model"}


def test_a_block_head_is_priced_by_its_one_forward_and_verified_only_as_far_as_pays():
    def planned(guesses_per_step):
        controller = calibrated(lambda width: 100 + 4 * width)
        timing = DraftTiming(
            drafter="head", num_sequences=1, num_steps=1, guesses_per_step=guesses_per_step, draft_s=0.04
        )
        for _ in range(4):
            controller.observe(0.0, Measurement(width=1, num_sequences=1, verify_s=0.104, timings=[timing]))
        return controller, depths(controller, candidate(head=Offer(max_depth=15)))["a"]

    (_, step_by_step), (controller, in_a_block) = planned(1), planned(15)
    assert step_by_step <= 3 < 6 <= in_a_block
    guesses = replace(draft(0.95, 0.95, 0.95, 0.05, 0.05, 0.05), drafter="head")
    assert controller.trim({"a": guesses})["a"].depth in (3, 4)


def test_unused_lookups_teach_the_controller_for_free():
    controller, lookup = calibrated(lambda width: 50 + 50 * width), Offer(max_depth=50, match_length=2)
    guesses = {"a": DraftTokens(drafter="ngram", token_ids=[0] * 3)}
    controller.plan(0.0, [candidate(ngram=lookup)], 0)
    assert controller.trim(guesses) == {"a": Cut(0)}
    for _ in range(10):
        score(controller, 8, 8, drafter="ngram", match_length=2, was_verified=False)
    controller.plan(1.0, [candidate(ngram=lookup)], 0)
    assert controller.trim(guesses) == {"a": Cut(3)}


def test_catching_up_must_pay_before_the_request_ends():
    behind = Offer(max_depth=9, num_behind=2000)
    assert depths(calibrated(), candidate(num_remaining=10, model=behind)) == {}
    plan = calibrated().plan(0.0, [candidate(num_remaining=500, model=behind)], 0)
    assert plan.orders
    assert plan.deadline_s > 2000 * 1e-3


def test_trimming_fills_width_up_to_a_step_and_no_further():
    controller = calibrated(lambda width: 100 if width <= 4 else 250)
    controller.plan(0.0, [candidate()], 0)
    assert controller.trim({"a": draft(0.9, 0.5, 0.45, 0.99, 0.99)}) == {"a": Cut(3)}


def test_trimming_follows_real_acceptance_and_not_the_drafts_own_belief():
    controller = calibrated(lambda width: 80 + 20 * width)
    controller.plan(0.0, [candidate()], 0)
    assert controller.trim({"a": draft(0.01, 0.01, 0.01)}) == {"a": Cut(0)}
    for _ in range(20):
        score(controller, 3, 3, confidences=[0.01] * 3)
    assert controller.plan(1.0, [candidate()], 0).orders["a"].min_confidence < 0.01**3
    assert controller.trim({"a": draft(0.01, 0.01, 0.01)}) == {"a": Cut(3)}


def test_a_requests_own_depth_is_kept_whole_beside_automatic_ones():
    controller = calibrated(min_depth=1, max_depth=7)
    batch = [candidate("deep", fixed_depth=20), candidate("plain", fixed_depth=0), candidate("automatic")]
    orders = controller.plan(0.0, batch, 0).orders
    assert (orders["deep"].depth, orders["deep"].min_confidence) == (7, 0)
    assert "plain" not in orders
    kept = controller.trim({"deep": draft(*[0.01] * 7), "automatic": draft(0.01)})
    assert kept == {"deep": Cut(7), "automatic": Cut(1)}


def test_a_requests_own_depth_cannot_hold_up_a_bystander():
    def asking(name, depth=1024, **offer):
        return candidate(name, fixed_depth=depth, model=Offer(max_depth=2000, **offer))

    controller, bystander = calibrated(), asking("bystander", 0)
    assert depths(controller, asking("a")) == {"a": 1024}
    assert depths(controller, asking("a", 20), asking("b", 20)) == {"a": 20, "b": 20}
    assert depths(controller, asking("a"), asking("b", 3)) == {"a": 11, "b": 3}
    assert depths(controller, asking("a"), bystander) == {"a": 8}
    beside_a_prompt = controller.plan(0.0, [replace(asking("a"), ahead="on")], num_prefill_tokens=64)
    assert (beside_a_prompt.orders["a"].depth, beside_a_prompt.ahead) == (8, {})
    assert not controller.plan(0.0, [asking("a", 1, num_behind=50_000)], num_prefill_tokens=64).orders
    assert sum(depths(controller, *map(asking, map(str, range(60))), bystander).values()) == 61
    assert depths(controller, asking("a", 1, num_behind=50_000), bystander) == {}
    controller.observe_link(0.5)
    assert depths(controller, asking("a", 1), bystander) == {}


def test_a_prediction_at_most_doubles_a_bystanders_round():
    def kept(*others):
        controller = calibrated(quantised)
        batch = [candidate(ngram=Offer(max_depth=60, match_length=16, is_prediction=True)), *others]
        guesses = DraftTokens(drafter="ngram", token_ids=[0] * depths(controller, *batch)["a"])
        return controller.trim({"a": guesses})["a"].depth

    assert kept() > 20
    assert 1.5 < quantised(2 + kept(candidate("bystander", fixed_depth=0))) / quantised(2) <= 2.1


@pytest.mark.parametrize("drafter", ["model", "ngram"])
def test_one_callers_text_moves_nothing_in_anothers_plan(drafter):
    def plan_after(num_accepted, caller):
        controller, offers = calibrated(), {drafter: Offer(max_depth=50, match_length=3)}
        for step in range(30):
            first = candidate(caller="first", **offers)
            controller.plan(step, [first], 0)
            score(controller, num_accepted, 4, drafter=drafter, match_length=3)
            controller.end(replace(first, num_generated=2 + num_accepted, num_prompt_tokens=9), reached_limit=False)
        order = controller.plan(99.0, [candidate(caller=caller, **offers)], 0).orders.get("a")
        return order, controller.trim({"a": DraftTokens(drafter=drafter, token_ids=[0] * 4)}) if order else None

    assert plan_after(0, "first") != plan_after(4, "first")
    assert plan_after(0, "second") == plan_after(4, "second")


@pytest.mark.parametrize(("num_accepted", "depth"), [(5, 8), (3, 5), (2, 2), (1, 0)])
def test_the_ladder_warms_up_at_depth_5_and_then_follows_acceptance(num_accepted, depth):
    controller = calibrated(policy="ladder")
    for _ in range(3):
        assert depths(controller, candidate()) == {"a": 5}
        score(controller, num_accepted, 5)
    assert depths(controller, candidate()).get("a", 0) == depth
    controller.end(candidate(), reached_limit=False)
    assert depths(controller, candidate()) == {"a": 5}


def test_new_settings_hold_from_the_next_round():
    controller = calibrated()
    controller.configure(SpeculationSettings(policy="fixed", fixed_depth=7))
    assert depths(controller, candidate()) == {"a": 7}


def test_a_prompt_is_prefilled_only_where_the_draft_would_be_used():
    controller = calibrated(ahead="off")
    controller.set_draft(is_answering=True, contention=2)

    def reads(num_sequences=1, num_pending_tokens=60, num_remaining=100):
        sequence = candidate(num_remaining=num_remaining, model=Offer(max_depth=1, num_behind=num_pending_tokens))
        return controller.should_prefill(sequence, "model", num_sequences)

    assert reads()
    assert not reads(num_sequences=32)
    assert reads(num_pending_tokens=700)
    assert not reads(num_pending_tokens=700, num_remaining=8), "too few tokens are left to repay the reading"
    controller.observe_link(0.4)
    controller.plan(0.0, [candidate()], 0)
    assert not reads()


def test_the_first_prompt_after_a_burst_is_left_unread_until_it_proves_to_be_alone():
    controller = calibrated(ahead="off")
    controller.set_draft(is_answering=True, contention=2)
    controller.plan(0.0, [candidate(str(number)) for number in range(32)], 0)
    controller.observe(0.0, Measurement(width=32, num_sequences=32, verify_s=cpu(32) / 1e3))

    sequence = candidate(model=Offer(max_depth=50, num_behind=60))
    assert not controller.should_prefill(sequence, "model", 1)
    assert depths(controller, sequence)["a"] > 0


any_offers = st.dictionaries(
    st.sampled_from(["model", "ngram", "mtp"]),
    st.builds(Offer, max_depth=st.integers(1, 40), num_behind=st.integers(0, 5000), match_length=st.integers(0, 30)),
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    batch=st.lists(st.tuples(any_offers, st.none() | st.integers(0, 30)), min_size=1, max_size=6),
    policy=st.sampled_from(["auto", "auto", "fixed", "ladder"]),
    min_depth=st.integers(0, 20) | st.just(0),
    headroom=st.none() | st.integers(0, 5),
    num_prefill_tokens=st.sampled_from([0, 1, 300]),
    confidence=st.floats(0, 1),
)
def test_any_batch_gets_orders_within_its_offers_and_limits(
    batch, policy, min_depth, headroom, num_prefill_tokens, confidence
):
    max_depth = None if headroom is None else min_depth + headroom
    controller = DepthController(SpeculationSettings(policy=policy, min_depth=min_depth, max_depth=max_depth))
    candidates = [
        Candidate(sequence_id=str(index), context_length=9, num_remaining=41, offers=offers, fixed_depth=fixed_depth)
        for index, (offers, fixed_depth) in enumerate(batch)
    ]
    orders = controller.plan(0.0, candidates, num_prefill_tokens).orders
    drafts = {
        name: DraftTokens(
            drafter=order.drafter,
            token_ids=[0] * order.depth,
            confidences=[confidence] * order.depth * (order.drafter != "ngram"),
        )
        for name, order in orders.items()
    }
    kept = {name: cut.depth for name, cut in controller.trim(drafts).items()}
    assert kept.keys() == drafts.keys()
    for each in candidates:
        order = orders.get(each.sequence_id)
        if order:
            assert 1 <= order.depth <= each.offers[order.drafter].max_depth
            assert kept[each.sequence_id] <= order.depth <= (40 if max_depth is None else max_depth)
        if each.fixed_depth is None and each.offers:
            deepest = max(offer.max_depth for offer in each.offers.values())
            assert kept.get(each.sequence_id, 0) >= min(min_depth, deepest)
