"""The controller against every fixed depth, on the same texts, from measurement through the coordinator to plan."""

from dataclasses import replace

import pytest

from specdec_core.control.interface import Candidate, Offer
from tests.specdec_core.control.simulation import Target, World, buckets, fixed_speeds, flat, quantised, steep, stepped

BASE = World()  # its confidences are noise, so nothing can beat the best fixed depth by much
LIFELIKE = World(is_recorded=True, verify_ms=quantised, step_ms=5, drafters=("model", "ngram"), noise=0.15)
USELESS = replace(BASE, acceptance=0.0)
FAR = replace(BASE, link_ms=400)
DEEP_ONLY = World(verify_ms=flat, link_ms=120, step_ms=8, acceptance=0.9)
GPU = World(verify_ms=buckets, step_ms=3, link_ms=0.5, num_streams=8, max_tokens=64, noise=0.02)


def assert_near_best(target, world, num_requests=6):
    num_requests = max(num_requests, 2 * world.num_streams)
    speed, fixed = target.run(world, num_requests=num_requests).speed, fixed_speeds(world, num_requests)
    assert speed >= (0.95 if world.num_streams == 1 else 0.93) * max(fixed.values())
    assert speed >= 0.97 * fixed[0]


@pytest.mark.parametrize(
    "world",
    [
        pytest.param(BASE, id="knee"),
        pytest.param(replace(BASE, verify_ms=flat), id="flat"),
        pytest.param(replace(BASE, verify_ms=steep), id="steep"),
        pytest.param(replace(BASE, verify_ms=stepped), id="stepped"),
        pytest.param(GPU, id="buckets"),
        pytest.param(replace(BASE, stall_chance=0.01), id="stalls"),
        pytest.param(replace(BASE, acceptance=1.0), id="always-right"),
        pytest.param(replace(LIFELIKE, drafters=("ngram",)), id="lookup-alone"),
        pytest.param(replace(LIFELIKE, num_streams=4, max_tokens=48), id="four-streams"),
    ],
)
def test_a_cold_controller_nears_the_best_fixed_depth(world):
    assert_near_best(Target.start(world), world)


def test_it_finds_that_depth_8_wins_where_depth_1_loses():
    fixed = fixed_speeds(DEEP_ONLY, 12)
    assert fixed[1] < fixed[0] < fixed[8] / 1.5
    assert_near_best(Target.start(DEEP_ONLY), DEEP_ONLY, 12)


def test_it_finds_the_far_side_of_a_step():
    world = World(verify_ms=lambda width: 100 if width == 1 else 220, step_ms=4, acceptance=0.85)
    fixed = fixed_speeds(world, 16)
    assert fixed[1] < fixed[0] < fixed[8]
    target = Target.start(world)
    target.run(world, 30)
    assert_near_best(target, world, 16)


@pytest.mark.parametrize(
    ("phases", "settle_s"),
    [
        pytest.param([BASE, FAR, replace(BASE, link_ms=20), BASE], 5, id="link"),
        pytest.param([replace(BASE, acceptance=rate) for rate in (0.9, 0.4, 0.0, 0.8)], 60, id="acceptance"),
        pytest.param(
            [replace(BASE, num_streams=n, max_tokens=48 if n > 1 else 96) for n in (1, 4, 16, 1)], 5, id="batch"
        ),
        pytest.param([BASE, replace(BASE, verify_ms=steep), BASE], 60, id="width-curve"),
    ],
)
def test_it_nears_the_best_fixed_depth_in_each_phase(phases, settle_s):
    target = Target.start(phases[0])
    for world in phases:
        target.run(world, settle_s)
        assert_near_best(target, world, 5)


def test_it_beats_the_best_fixed_depth_the_ladder_and_lookup_alone():
    def speed(world, **settings):
        return Target.start(world, **settings).run(world, num_requests=10).speed

    automatic = speed(LIFELIKE)
    assert automatic > 1.03 * max(fixed_speeds(LIFELIKE, 10).values())
    assert automatic > speed(LIFELIKE, policy="ladder")
    assert automatic > speed(replace(LIFELIKE, drafters=("ngram",)))


@pytest.mark.parametrize("world", [USELESS, FAR, replace(BASE, num_streams=16)], ids=["useless", "far", "busy"])
def test_probes_and_waiting_cost_under_two_percent_of_a_short_cold_run(world):
    run = Target.start(world).run(replace(world, max_tokens=48), 25)
    assert run.drafting_s < 0.02 * run.seconds


def test_depth_follows_the_link_both_ways_within_five_seconds_of_one_long_request():
    near = replace(BASE, max_tokens=1000)
    target = Target.start(near)
    target.run(near, 10)
    slow = target.run(replace(near, link_ms=400), 20)
    assert {depth for seconds, depth in slow.depths if seconds > 5} == {0}
    fast = target.run(near, 10)
    assert min(depth for seconds, depth in fast.depths if seconds > 5) > 0


def test_a_frozen_draft_costs_one_short_deadline_and_is_used_again_when_it_thaws():
    target = Target.start(BASE)
    target.run(BASE, 10)
    frozen = target.run(replace(BASE, is_draft_frozen=True), 30)
    assert frozen.num_late == 1
    assert frozen.drafting_s < 1
    assert next(seconds for seconds, depth in target.run(BASE, 5).depths if depth) < 1.5


def test_a_draft_that_is_far_slower_than_expected_gets_longer_deadlines_until_it_is_in_time():
    target, slow = Target.start(BASE), replace(BASE, step_ms=700)
    target.run(BASE, 5)
    assert target.run(slow, 60, fixed_depth=3).num_late > 0
    assert target.run(slow, 30, fixed_depth=3).num_late == 0
    assert target.run(slow, 10).depths[-1][1] == 0


@pytest.mark.parametrize("step_ms", [150, 300])
def test_a_draft_that_was_first_timed_on_a_busy_machine_is_timed_again_and_used(step_ms):
    target = Target.start(BASE)
    assert target.run(replace(BASE, step_ms=step_ms), 5).depths[-1][1] == 0
    target.run(BASE, 900)
    assert_near_best(target, BASE)


def test_one_slow_timing_at_the_start_does_not_turn_the_draft_off():
    target = Target.start(BASE)
    while not target.controller.estimates.step("model").num_samples:
        target.run(replace(BASE, step_ms=100), 0.01)
    assert_near_best(target, BASE)


def test_probes_of_a_useless_draft_never_stop():
    target = Target.start(USELESS)
    target.run(USELESS, 30)
    assert target.run(USELESS, 40).num_probes > 0


@pytest.mark.parametrize("link_ms", [1.5, 400])
@pytest.mark.parametrize("slowdown", [1.0, 2.5], ids=["own-cores", "shared-cores"])
def test_auto_finds_whether_running_ahead_pays(slowdown, link_ms):
    world = replace(BASE, ahead_slowdown=slowdown, link_ms=link_ms, noise=0.05)
    target = Target.start(world)
    target.run(world, 30)
    auto = target.run(world, num_requests=6)
    on, off = (Target.start(world, ahead=mode).run(world, num_requests=6) for mode in ("on", "off"))
    assert all(on.ahead) and not any(off.ahead)
    assert (on.speed > off.speed) == (slowdown == 1) == (target.status()["policy"]["ahead"] is not None)
    assert auto.speed > 0.92 * max(on.speed, off.speed)
    assert target.status()["ahead_slowdown"] == pytest.approx(slowdown, rel=0.15)


def test_the_draft_runs_ahead_only_for_a_sequence_that_repays_its_catching_up():
    own = replace(BASE, ahead_slowdown=1.0, link_ms=100)
    target = Target.start(own)
    target.run(own, 30)

    def ahead(name, num_behind, num_prefill_tokens=0):
        offers = {"model": Offer(max_depth=20, num_behind=num_behind)}
        batch = [
            Candidate(sequence_id=name, context_length=num_behind, num_remaining=20, offers=offers, can_stop=False)
        ]
        return name in target.controller.plan(target.now_s, batch, num_prefill_tokens).ahead

    assert not any(ahead("far behind", 5000) for _ in range(50))  # which outlasts a trial of either way
    assert not ahead("near", 5, num_prefill_tokens=200), "the batch is about to grow"
    assert ahead("near", 5)
    assert ahead("near", 0, num_prefill_tokens=200), "another's prompt does not stop it"


def test_auto_stops_running_ahead_once_the_cores_are_shared():
    own = replace(BASE, ahead_slowdown=1.0, noise=0.05)
    target = Target.start(own)
    target.run(own, 10)
    assert target.status()["hit_rate"] == pytest.approx(own.hit_rate, abs=0.15)
    target.run(replace(own, ahead_slowdown=2.0), 150)
    assert target.status()["policy"]["ahead"] is None


def test_leaves_are_verified_only_where_width_is_cheap():
    def leaves_per_round(verify_ms):
        world = replace(LIFELIKE, verify_ms=verify_ms, has_leaves=True)
        run = Target.start(world).run(world, num_requests=4)
        return run.num_leaves / len(run.depths)

    assert leaves_per_round(flat) > 2
    assert leaves_per_round(lambda width: 60 + 30 * width) < 0.1


def test_a_fixed_depth_gets_its_drafts_over_a_slow_link_and_teaches_the_estimators():
    world = replace(FAR, acceptance=0.9)
    target = Target.start(world)
    run = target.run(world, num_requests=3, fixed_depth=3)
    assert run.num_late == 0
    assert target.controller.estimates.acceptance("model").by_position.rates()[0] == pytest.approx(0.9, abs=0.08)


def test_plain_requests_call_no_drafter_and_leave_the_depth_as_it_was():
    target = Target.start(BASE)
    before = target.run(BASE, num_requests=2)
    rates = target.controller.estimates.acceptance("model").by_position.rates()
    plain = target.run(BASE, num_requests=4, fixed_depth=0)
    assert (target.controller.estimates.acceptance("model").by_position.rates() == rates).all()
    after = target.run(BASE, num_requests=2)
    assert not plain.orders
    assert len(after.orders) == pytest.approx(len(before.orders), rel=0.2)
    assert after.speed > 0.97 * before.speed


def test_it_works_with_no_coordinator_and_lowers_depth_by_itself():
    target = Target.start(BASE)
    target.coordinator = None
    assert_near_best(target, BASE)
    assert target.run(FAR, 10).depths[-1][1] == 0


def test_early_stopping_does_not_inflate_acceptance_by_position():
    world = replace(BASE, verify_ms=quantised)
    target = Target.start(world)
    run = target.run(world, num_requests=12)
    assert sum(order.min_confidence == 0 for order in run.orders) == run.num_probes
    rates = target.controller.estimates.acceptance("model").by_position.rates()
    assert rates[:4].mean() == pytest.approx(world.acceptance, abs=0.04)


@pytest.mark.parametrize("policy", ["auto", "fixed", "ladder"])
@pytest.mark.parametrize("acceptance", [0.0, 0.97])
def test_minimum_and_maximum_depth_hold_for_every_decision(policy, acceptance):
    world = World(verify_ms=flat, acceptance=acceptance, max_tokens=1000, num_streams=2)
    run = Target.start(world, policy=policy, fixed_depth=9, min_depth=2, max_depth=3).run(world, 8)
    assert {depth for _, depth in run.depths} <= {2, 3}
    assert all(2 <= order.depth <= 3 and order.min_confidence == 0 for order in run.orders)


def test_the_maximum_depth_holds_for_probes():
    world = replace(DEEP_ONLY, prompt_length=1, max_tokens=16)
    run = Target.start(world, max_depth=1).run(world, 40)
    assert run.num_probes > 0
    assert {order.depth for order in run.orders} == {1}


def test_depth_can_grow_far():
    world = World(verify_ms=flat, step_ms=1, link_ms=50, acceptance=1.0, max_tokens=2000)
    assert max(depth for _, depth in Target.start(world).run(world, 5).depths) > 40
