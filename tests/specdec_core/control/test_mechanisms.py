"""Each mechanism and constant of depth control is taken out in turn, and the failure that it prevents must show.

Run with -s for the size of each loss.
"""

import math
import sys
from dataclasses import replace
from functools import cache

import pytest

from specdec_core.control import payback
from specdec_core.control.acceptance import Acceptance
from specdec_core.control.costs import AheadCosts
from specdec_core.control.interface import Cut
from specdec_core.control.planner import RoundPlanner
from tests.specdec_core.control.simulation import Target, World, flat, quantised, steep

BASE = World()
RECORDED = World(is_recorded=True, drafters=("model", "ngram"), verify_ms=quantised, step_ms=5, is_prefill_free=False)
USELESS = replace(BASE, acceptance=0.0)


def scenario(world, num_requests, *, after=(), seeds=(0,)):
    """The speed in `world`, after the (world, seconds) phases."""

    def speed():
        runs = []
        for seed in seeds:
            target = Target.start(after[0][0] if after else world, seed=seed)
            for phase in after:
                target.run(*phase)
            runs.append(target.run(world, num_requests=num_requests))
        return sum(run.num_tokens for run in runs) / sum(run.seconds for run in runs)

    return speed


def constant(name, value):
    def remove(monkeypatch):
        modules = [module for key, module in sys.modules.items() if key.startswith("specdec_core.control.")]
        for module in [module for module in modules if hasattr(module, name)] or pytest.fail(f"no {name}"):
            monkeypatch.setattr(module, name, value)

    return remove


def method(owner, name, replacement):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, replacement)


def drifted(factor):
    return replace(RECORDED, num_streams=4, verify_ms=lambda width: factor * quantised(width))


def keep_all(self, drafts, min_depths):
    return {name: Cut(len(draft.token_ids)) for name, draft in drafts.items()}


def no_leaves(self, drafts, depth, gains_of=Acceptance.gains_of):
    return gains_of(self, [replace(draft, second_confidences=()) for draft in drafts], depth)


ONE_STREAM = scenario(RECORDED, 12)
FAILURES = {
    "an unsure draft goes on": (ONE_STREAM, method(Acceptance, "confidence_for", lambda *_: 0.0)),
    "a modest draft stops too soon": (
        scenario(replace(BASE, verify_ms=quantised, step_ms=5, acceptance=0.95), 10),
        method(Acceptance, "confidence_for", lambda self, chance: chance),
    ),
    "unlikely guesses take width": (
        scenario(replace(RECORDED, num_streams=3, verify_ms=BASE.verify_ms), 15),
        method(RoundPlanner, "trim", keep_all),
    ),
    "the best drafts are cut short": (ONE_STREAM, constant("CONFIDENT_DISCOUNT", 0.0)),
    "cheap width goes unused": (
        scenario(replace(RECORDED, verify_ms=flat, has_leaves=True), 12),
        method(Acceptance, "gains_of", no_leaves),
    ),
    "noise passes for a gain": (
        scenario(replace(RECORDED, num_streams=8, drafters=("model",), max_tokens=32, noise=0.15), 32, seeds=range(3)),
        constant("MIN_SPEEDUP", 1.0),
    ),
    "a drafter that has become good stays unused": (
        scenario(BASE, 5, after=[(USELESS, 10), (BASE, 40)]),
        constant("PROBE_SHARE", 1e-9),
    ),
    "probes of a useless drafter take the time": (scenario(USELESS, 3), constant("PROBE_SHARE", 1.0)),
    "a width that seemed cheap stays a loss": (
        scenario(
            replace(BASE, verify_ms=lambda width: 100 if width == 1 else 250, step_ms=2, acceptance=0.5),
            3,
            after=[(replace(BASE, verify_ms=lambda width: 170 if width == 1 else 250, step_ms=2, acceptance=0.5), 20)],
        ),
        constant("CLEAR_SPEEDUP", 1.0),
    ),
    "depth lags behind a change of text": (
        scenario(USELESS, 3, after=[(replace(BASE, acceptance=0.9), 60), (USELESS, 30)]),
        constant("TRIAL_DECAY_S", math.inf),
    ),
    "a few misses switch a good drafter off": (
        scenario(replace(BASE, acceptance=0.6), 4, seeds=range(2)),
        constant("NUM_PRIOR_TRIALS", 0.5),
    ),
    "a drift of the machine bends the curve": (
        scenario(
            drifted(1.4), 16, after=[(drifted(1), 40), (drifted(1.12), 10), (drifted(1.25), 10), (drifted(1.4), 10)]
        ),
        constant("LEVEL_VARIANCE_PER_S", 0.0),
    ),
    "a stall makes a width look dear": (
        scenario(replace(BASE, stall_chance=0.03), 8),
        constant("STALL_THRESHOLD_SD", 1e9),
    ),
    "a slower machine passes for stalls": (
        scenario(replace(BASE, verify_ms=steep), 2, after=[(BASE, 10), (replace(BASE, verify_ms=steep), 10)]),
        constant("MAX_STALLS_IN_A_ROW", math.inf),
    ),
    "a stall of the link stops drafting": (
        scenario(replace(BASE, stall_chance=0.05), 8),
        constant("NUM_LINK_SAMPLES", 1),
    ),
    "the draft reads a long prompt for a short answer": (
        scenario(replace(RECORDED, prompt_length=1000, is_prompt_cached=True, max_tokens=4096, reply_length=8), 4),
        method(payback, "repays", lambda *_: True),
    ),
    "a stall passes for a dead draft": (
        scenario(replace(BASE, stall_chance=0.05), 8),
        constant("DEADLINE_SLACK_S", 0.0),
    ),
    "a draft with cores of its own never runs ahead": (
        scenario(replace(BASE, ahead_slowdown=1.0, link_ms=100), 6),
        method(AheadCosts, "is_timing", lambda *_: False),
    ),
}


@cache
def with_everything(speed):
    return speed()


@pytest.mark.slow
@pytest.mark.parametrize("failure", FAILURES)
def test_without_its_mechanism(failure, monkeypatch):
    speed, remove = FAILURES[failure]
    whole = with_everything(speed)
    remove(monkeypatch)
    loss = 1 - speed() / whole
    print(f"{failure}: {loss:.1%} slower")
    assert loss > 0.01
