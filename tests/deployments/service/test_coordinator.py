"""The coordinator's own logic, without Ray around it."""

import asyncio

from deployments.service.coordinator import Coordinator, LiveSettings
from specdec_core.control.controller import DepthController
from specdec_core.control.interface import Measurement
from specdec_core.control.messages import PairKey
from specdec_core.settings import SpeculationSettings

BUILT = LiveSettings(1, SpeculationSettings())
KEY = PairKey(target_model="t", target_revision="r", device="d", dtype="float32", kernel="torch", num_threads=1)
TARGET = {"id": "target", "role": "target"}


def start(state_dir):
    return Coordinator(str(state_dir), BUILT, silent_after_s=600)


def report(verify_s=None):
    controller = DepthController(BUILT.speculation)
    for _ in range(20 if verify_s else 0):
        controller.observe(0.0, Measurement(width=1, num_sequences=1, verify_s=verify_s))
    return controller.take_report()


async def test_a_restart_begins_with_what_was_learnt(tmp_path):
    first, costs = start(tmp_path), []
    await first.report("old", KEY, report(verify_s=0.25))
    second = start(tmp_path)
    await second.report("new", KEY, report())
    for coordinator in (first, second):
        _, (pair,), _ = await coordinator.status()
        costs.append(pair["cost_by_width"][0]["verify_ms"])
    assert costs[0] == costs[1]
    assert 200 < costs[1] < 300


async def test_a_state_folder_that_cannot_be_written_costs_only_the_saving(tmp_path):
    (tmp_path / "a-file").touch()
    policy = await start(tmp_path / "a-file").report("target", KEY, report(verify_s=0.25))
    assert policy.version == 1
    assert not list(tmp_path.rglob("coordinator.json"))


async def test_a_change_wakes_the_targets_and_returns_once_they_hold_it(tmp_path):
    coordinator = start(tmp_path)
    waiting = asyncio.create_task(coordinator.check_in(TARGET, BUILT, wait_s=600))
    change = asyncio.create_task(coordinator.change_settings({"max_depth": 3}))
    settings = await waiting
    assert settings.speculation.max_depth == 3
    assert not change.done()
    await coordinator.check_in(TARGET, settings, wait_s=0)
    assert await change is None


async def test_a_restart_gets_the_live_settings_back_from_a_target_and_a_new_target_cannot_undo_them(tmp_path):
    coordinator = start(tmp_path)
    changed = BUILT.followed_by(SpeculationSettings(policy="ladder"))
    await coordinator.check_in(TARGET, changed, wait_s=0)
    assert await coordinator.check_in({"id": "new", "role": "target"}, BUILT, wait_s=600) == changed
