"""The simulated device behind `host_round` and `busy_device`, and the synchronisations that it counts in a round."""

import asyncio

import pytest

from benchmarks import host_stand_in
from benchmarks.host_stand_in import DEVICES, DRAFT_THREAD, TARGET_THREAD, Case
from tests import pair

SAMPLINGS = {
    "greedy": {},
    "filters": {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "seed": 1},
    "penalties": {"frequency_penalty": 0.1, "repetition_penalty": 1.1, "logit_bias": {5: 0.5}},
    "logprobs": {"extra": {"num_logprobs": 2}},
}


@pytest.fixture(scope="module")
def run_on_target(tmp_path_factory):
    """Runs a coroutine function on one linked target."""
    target = host_stand_in.linked_target(tmp_path_factory.mktemp("stand-in"))
    with host_stand_in.without_arithmetic(simulates_device=True), asyncio.Runner() as loop:
        worker = loop.run(target.__aenter__())
        yield lambda function: loop.run(function(worker))
        loop.run(target.__aexit__(None, None, None))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("depth", [0, 1, 4, 9])
def test_a_round_waits_once_for_the_targets_device_and_once_for_the_drafts(run_on_target, depth, sampling):
    async def count(worker):
        def counters():
            return worker.snapshot().num_forwards, DEVICES[TARGET_THREAD].num_waits, DEVICES[DRAFT_THREAD].num_waits

        before = counters()
        results = await pair.run_all(worker, [pair.request([n] * 5, 30, depth, **SAMPLINGS[sampling]) for n in (3, 4)])
        return results, [end - start for start, end in zip(before, counters(), strict=True)]

    results, (num_rounds, target_waits, draft_waits) = run_on_target(count)
    assert max(record.num_drafted for result in results for record in result.rounds) == depth
    assert target_waits == num_rounds
    assert draft_waits <= (num_rounds if depth else 0)


def test_the_simulated_device_is_busy_for_the_time_of_its_forwards_and_no_longer(run_on_target):
    figures = run_on_target(lambda worker: host_stand_in.measure(worker, Case(2, 0, 6, forward_s=0.002)))
    assert figures.num_rounds >= 6 and not figures.num_drafted
    assert figures.num_rounds / 2 * 0.002 <= figures.busy_s <= figures.wall_s
