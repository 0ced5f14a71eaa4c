"""Idle, burst, idle: each deployment follows its own load, and no stream is cut on the way down."""

import asyncio

import pytest

from deployments.settings.config import parse_config
from tests.deployments.cluster import harness
from tests.deployments.cluster.harness import ASCII, replica_states, until

pytestmark = pytest.mark.ray

QUICK = {"max_replicas": 2, "sequences_per_replica": 3, "upscale_delay_s": 0.5, "downscale_delay_s": 2}
FIXED = {"policy": "fixed", "fixed_depth": 1, "drafters": ["model"]}
LONG = {"prompt": "Once upon a time", "max_tokens": 1000, "logit_bias": ASCII}


@pytest.fixture(scope="module")
def args(tiny_target, tiny_draft, tmp_path_factory):
    scaling = {"targets": QUICK | {"min_replicas": 1}, "drafts": QUICK | {"min_replicas": 0}}
    sections = {"speculation": FIXED, "batch": {"max_sequences": 4}}
    return harness.service_args(tiny_target, tiny_draft, tmp_path_factory.mktemp("state"), **scaling, **sections)


@pytest.fixture(scope="module")
def service(cluster, args):
    with cluster.serving(args) as service:
        yield service


async def until_states(deployment, states):
    async def is_reached():
        return replica_states(deployment) == states

    await until(is_reached, f"{deployment} has the replicas {states}")


async def test_both_deployments_scale_up_under_load_and_back_down_with_no_stream_cut(service):
    expected = await service.complete(LONG | {"speculation": {"depth": 0}})
    await service.slow_down(0.8)
    burst = [asyncio.create_task(service.complete(LONG)) for _ in range(4)]
    await service.until_sequences(4)
    waiting = [asyncio.create_task(service.complete(LONG | {"max_tokens": 50})) for _ in range(12)]
    await asyncio.gather(*waiting)
    assert replica_states("Target") == {"RUNNING": 2}
    assert not any(stream.done() for stream in burst), "the new target took the work that was already waiting"

    await service.slow_down(0.8)
    burst += [asyncio.create_task(service.complete(LONG)) for _ in range(4)]
    await service.until_sequences(8)
    on_first, on_second = burst[0], burst[-1]
    await until_states("Draft", {"RUNNING": 2})

    async def are_both_drafting():
        return [bool(draft["num_sequences"]) for draft in await service.replicas("draft")] == [True, True]

    await until(are_both_drafting, "each target has its own draft")

    for stream in set(burst) - {on_first, on_second}:
        stream.cancel()
    await until_states("Target", {"RUNNING": 1, "STOPPING": 1})
    await until_states("Draft", {"RUNNING": 1})
    assert not on_first.done()
    assert not on_second.done()
    await service.slow_down(0)
    assert [await on_first, await on_second] == [expected, expected]
    assert await service.metric("failovers_total") == 0, "the stopping replica finished its own stream"

    await until_states("Draft", {})
    await service.until_settled(num_targets=1, num_drafts=0)


async def test_a_sleeping_draft_is_not_woken_by_work_that_it_cannot_help(service):
    await service.configure(policy="auto", drafters=["ngram"])
    await until_states("Draft", {})
    for _ in range(3):
        assert (await service.complete(LONG)).num_tokens == LONG["max_tokens"]
    assert replica_states("Draft") == {}

    await service.configure(**FIXED)

    async def is_drafted():
        return (await service.complete(LONG | {"max_tokens": 20})).speculation["num_draft_tokens"]

    await until(is_drafted, "the draft is awake")


async def test_targets_sleep_with_their_draft_until_a_request_wakes_both(service, args):
    expected = await service.complete(LONG | {"max_tokens": 20})
    target, draft = (
        {**args[role], "autoscaling": QUICK | {"min_replicas": n}} for role, n in (("target", 0), ("draft", 1))
    )
    harness.deploy(parse_config(args | {"target": target, "draft": draft}))
    await harness.until_running()
    await until_states("Target", {})
    await until_states("Draft", {})
    for _ in range(10):  # for longer than Serve takes to notice a call
        for path in ("/health", "/metrics", "/v1/speculation", "/v1/models"):
            assert (await service.request("GET", path)).status_code == 200
        await asyncio.sleep(0.3)
    assert replica_states("Target") == replica_states("Draft") == {}

    waking = asyncio.create_task(service.complete(LONG | {"max_tokens": 20}))
    while not waking.done():
        assert (await service.request("GET", "/health")).status_code == 200
        await asyncio.wait([waking], timeout=0.5)
    assert await waking == expected

    async def is_drafted():
        return (await service.complete(LONG | {"max_tokens": 20})).speculation["num_draft_tokens"]

    await until(is_drafted, "the draft is awake too")
