import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from specdec_core.control import store
from specdec_core.control.controller import DepthController
from specdec_core.control.coordinator import CoordinatorState
from specdec_core.control.interface import Candidate, Offer
from specdec_core.settings import SpeculationSettings
from tests.specdec_core.control.simulation import KEY, Target, World, flat, steep

BASE = World()
FAR = replace(BASE, link_ms=400)
DEEP_ONLY = World(verify_ms=flat, link_ms=120, step_ms=8, acceptance=0.9)
USELESS = replace(BASE, acceptance=0.0)


def trained(world, seconds=12, **settings):
    target = Target.start(world, **settings)
    target.run(world, seconds)
    return target


def first_depth(coordinator, key=KEY):
    """Of a new replica that has measured nothing, and knows only its first policy."""
    controller = DepthController(SpeculationSettings())
    controller.apply(coordinator.report(0.0, "new", key, controller.take_report()))
    coordinator.drop("new")
    candidate = Candidate(sequence_id="a", context_length=0, num_remaining=99, offers={"model": Offer(max_depth=98)})
    return sum(order.depth for order in controller.plan(0.0, [candidate], 0).orders.values())


def test_a_near_and_a_far_target_on_one_draft_get_their_own_policies_which_follow_the_link():
    near = Target.start(BASE, name="near")
    far = Target.start(FAR, near.coordinator, name="far")

    def policies(near_world, far_world):
        for _ in range(4):
            near.run(near_world, 1)
            far.run(far_world, 1)
        return near.status()["policy"], far.status()["policy"]

    first, second = policies(BASE, FAR)
    assert first["depth"] >= 3 and second["depth"] == 0
    assert first["depth_by_batch_size"][0] > first["depth_by_batch_size"][3] >= first["depth_by_batch_size"][15]
    assert first["share"] > 0.9 > 0.1 > second["share"] > 0
    first, second = policies(FAR, BASE)
    assert second["depth"] >= 3 and first["depth"] == 0
    assert second["share"] > 0.9 > 0.1 > first["share"]
    assert [policy["share"] for policy in policies(BASE, BASE)] == pytest.approx([0.5, 0.5], abs=0.15)


def test_targets_on_different_drafts_each_have_the_whole_of_theirs():
    first = trained(BASE, 2)
    second = Target.start(BASE, first.coordinator, name="second", link="another draft")
    second.run(BASE, 2)
    assert second.status()["policy"]["share"] == 1


def test_the_farther_target_runs_further_ahead():
    def lookahead(link_ms):
        return trained(replace(BASE, link_ms=link_ms, ahead_slowdown=1.0), 3, ahead="on").status()["policy"]["ahead"]

    assert lookahead(400)["num_tokens"] > lookahead(1)["num_tokens"]


def test_a_target_never_exceeds_its_policy_keeps_it_while_the_coordinator_is_down_and_may_shorten_it():
    target = trained(BASE, 5)
    policy, target.coordinator = target.controller.policy, None
    run = target.run(replace(BASE, acceptance=1.0, verify_ms=flat), 20)
    assert target.controller.policy is policy
    assert max(order.depth for order in run.orders) == policy.rule("model", 1).depth
    assert target.run(replace(FAR, link_ms=900), 10).depths[-1][1] == 0


def test_a_new_replica_starts_from_what_its_key_has_learnt_but_not_from_other_hardware():
    slow = trained(replace(BASE, step_ms=40), 10)
    same = Target.start(BASE, slow.coordinator, name="same")
    other = Target.start(BASE, slow.coordinator, name="other", key=replace(KEY, draft_hardware="a card"))
    assert same.status()["drafters"]["model"]["step_ms"] == pytest.approx(40, rel=0.25)
    assert other.status()["drafters"]["model"]["step_ms"] < 15
    other.run(BASE, 10)
    slow.report()
    assert slow.status()["drafters"]["model"]["step_ms"] == pytest.approx(40, rel=0.25)


def test_a_coordinator_that_lost_everything_does_not_make_its_targets_forget():
    target = trained(USELESS)
    version, target.coordinator = target.controller.policy.version, CoordinatorState()
    target.report()
    assert first_depth(target.coordinator) == 0
    assert target.controller.policy.version == version + 1


def test_a_target_that_stopped_or_fell_silent_leaves_the_status():
    first = trained(BASE, 1)
    second = Target.start(BASE, first.coordinator, name="second")
    assert len(first.coordinator.status()["pairs"]) == 2
    second.run(BASE, 40)
    assert [pair["target_id"] for pair in first.coordinator.status()["pairs"]] == ["second"]
    first.coordinator.drop("second")
    assert first.coordinator.status() == {"pairs": []}


@pytest.mark.parametrize(
    ("world", "settings", "reason"),
    [
        (BASE, {}, "with the draft model, because about"),
        (FAR, {}, "on the link costs more"),
        (replace(BASE, num_streams=32), {}, "with 32 sequences in the batch"),
        (FAR, {}, "The next try comes after"),
        (USELESS, {}, "not right often enough"),
        (DEEP_ONLY, {"max_depth": 1}, "Depth 0 with the draft model, because max_depth is 1"),
        (
            replace(BASE, verify_ms=steep),
            {"min_depth": 2},
            "Up to 2 tokens a round with the draft model, because min_depth",
        ),
        (BASE, {"max_depth": 1}, "Up to 1 token a round with the draft model, because max_depth"),
        (BASE, {"max_depth": 0}, "max_depth is 0"),
        (
            BASE,
            {"policy": "fixed", "fixed_depth": 3},
            "Up to 3 tokens a round with the draft model, because the policy is a fixed",
        ),
        (BASE, {"policy": "ladder"}, "the ladder"),
        (replace(BASE, drafters=()), {"drafters": ()}, "no drafter"),
        (
            replace(BASE, drafters=("ngram",)),
            {"drafters": ("ngram",)},
            "n-gram lookup, because the settings leave the draft model out",
        ),
        (replace(BASE, is_draft_frozen=True), {}, "it does not answer"),
    ],
)
def test_the_status_is_json_and_gives_the_reason(world, settings, reason):
    target = trained(world, 30 if world == USELESS else 6, **settings)
    status = target.coordinator.status()
    assert json.loads(json.dumps(status, allow_nan=False)) == status
    (pair,) = status["pairs"]
    assert reason in pair["reason"]
    allowed = int(re.search(r"\d+", pair["reason"])[0])
    assert allowed >= pair["depth"] and (allowed == 0) == pair["reason"].startswith("Depth 0")
    assert pair["recent"]["mean_depth"] <= max(allowed, 2)
    assert pair["recent"]["num_plain_rounds"] <= pair["recent"]["num_rounds"] > 0


def test_the_status_shows_the_measured_terms():
    world = replace(BASE, noise=0.02)
    (pair,) = trained(world, 40).coordinator.status()["pairs"]
    assert pair["cost_by_width"][7] == {"width": 8, "verify_ms": pytest.approx(world.verify_ms(8), rel=0.1)}
    model = pair["drafters"]["model"]
    assert model["step_ms"] == pytest.approx(10, rel=0.1)
    assert model["acceptance_by_position"][0] == pytest.approx(0.72, abs=0.07)
    assert model["tokens_per_s_by_depth"][pair["depth"]] == pytest.approx(max(model["tokens_per_s_by_depth"]), rel=0.03)


def test_an_idle_target_lets_its_draft_go_and_work_wakes_it():
    target = trained(BASE)
    assert target.controller.wants_draft(target.now_s)
    target.now_s += 100
    assert not target.controller.wants_draft(target.now_s)
    target.controller.set_link(None)
    target.run(replace(BASE, drafters=()), 1)
    assert target.controller.wants_draft(target.now_s)


def test_a_draft_sleeps_under_load_and_wakes_when_the_load_falls():
    target = trained(replace(BASE, num_streams=32), 90)
    assert not target.controller.wants_draft(target.now_s)
    target.controller.set_link(None)
    target.run(replace(BASE, drafters=()), 2)
    assert target.controller.wants_draft(target.now_s)


def test_a_useless_draft_sleeps_until_it_is_time_to_look_again():
    target = trained(USELESS, 80)
    target.controller.set_link(None)
    asleep = replace(USELESS, drafters=(), verify_ms=lambda width: 20 * BASE.verify_ms(width))
    target.run(replace(asleep, verify_ms=BASE.verify_ms), 10)
    assert not target.controller.wants_draft(target.now_s)
    target.run(asleep, 750)
    assert target.controller.wants_draft(target.now_s)


def test_a_slow_link_stays_bound_so_that_its_recovery_is_seen():
    target = trained(FAR, 80)
    assert target.controller.wants_draft(target.now_s)


@pytest.fixture(scope="module")
def learnt():
    return trained(USELESS, 30).coordinator.learnt


def test_a_restart_begins_at_the_proven_depth_for_its_own_key_only(tmp_path, learnt):
    path = tmp_path / "new folder" / "state.json"
    store.save(path, learnt)
    restarted = CoordinatorState(store.load(path))
    assert first_depth(restarted) == 0
    assert first_depth(restarted, replace(KEY, draft_revision="2")) > 0


def test_what_the_release_stored_serves_any_draft_hardware(learnt):
    assert first_depth(CoordinatorState({replace(KEY, draft_hardware=None): learnt[KEY]})) == 0


def test_services_that_share_a_file_keep_each_others_pairs(tmp_path, learnt):
    keys = [replace(KEY, target_model=f"model {number}") for number in range(6)]
    with ThreadPoolExecutor(len(keys)) as pool:
        list(pool.map(lambda key: store.save(tmp_path / "state.json", {key: learnt[KEY]}), keys))
    assert store.load(tmp_path / "state.json").keys() == set(keys)


def test_the_file_holds_every_figure_exactly(tmp_path, learnt):
    store.save(tmp_path / "first", learnt)
    store.save(tmp_path / "second", store.load(tmp_path / "first"))
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, learnt, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    store.save(tmp_path / "state.json", learnt)
    monkeypatch.setattr(store.os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        store.save(tmp_path / "state.json", {})
    assert [path.name for path in tmp_path.iterdir()] == ["state.json"]
    assert store.load(tmp_path / "state.json").keys() == {KEY}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff\x00\xfe" + text,
        lambda text: b"[]",
        lambda text: b"[" * 100_000,
        lambda text: text.replace(b'"version": 1', b'"version": 2'),
        lambda text: text.replace(b'"state": [', b'"state": [0.5, '),
        lambda text: text.replace(b'"hits": [0.0', b'"hits": [NaN'),
        lambda text: text.replace(b'"hits": [0.0', b'"hits": [-5.0'),
        lambda text: text.replace(b'"noise": ', b'"noise": -'),
        lambda text: text.replace(b'"recent_s": [', b'"recent_s": ["fast", '),
        lambda text: text.replace(b'"model":', b'"oracle":'),
        lambda text: text.replace(b'"shift"', b'"shaft"'),
    ],
)
def test_a_damaged_file_is_set_aside_with_a_warning(tmp_path, learnt, caplog, damage):
    path = tmp_path / "state.json"
    store.save(path, learnt)
    damaged = damage(json.dumps(json.loads(path.read_bytes())).encode())
    path.write_bytes(damaged)
    assert store.load(path) == {}
    assert not path.exists()
    assert (tmp_path / "state.json.damaged").read_bytes() == damaged
    assert "set aside" in caplog.text


def test_a_missing_file_is_no_cause_for_a_warning(tmp_path, caplog):
    assert store.load(tmp_path / "state.json") == {}
    assert not caplog.text
