"""Idle, burst, idle: each deployment follows its own load, and no stream is cut on the way down."""

import asyncio

import pytest

from tests.deployments.cluster import harness
from tests.deployments.cluster.harness import ASCII, replica_states, until

pytestmark = pytest.mark.ray

QUICK = {"max_replicas": 2, "sequences_per_replica": 4, "upscale_delay_s": 0.5, "downscale_delay_s": 2}
FIXED = {"policy": "fixed", "fixed_depth": 1, "drafters": ["model"]}
LONG = {"prompt": "Once upon a time", "max_tokens": 1000, "logit_bias": ASCII}


@pytest.fixture(scope="module")
def service(cluster, tiny_target, tiny_draft, tmp_path_factory):
    scaling = {"targets": QUICK | {"min_replicas": 1}, "drafts": QUICK | {"min_replicas": 0}}
    args = harness.service_args(tiny_target, tiny_draft, tmp_path_factory.mktemp("state"), **scaling, speculation=FIXED)
    with cluster.serving(args) as service:
        yield service


async def until_states(deployment, states):
    async def is_reached():
        return replica_states(deployment) == states

    await until(is_reached, f"{deployment} has the replicas {states}")


async def start_one_more(service, streams):
    """Start a long stream, and return it with the id of the target that took it."""

    async def loads():
        return {r["id"]: r["num_sequences"] + r["num_queued"] for r in await service.replicas("target")}

    before = await loads()
    streams.append(asyncio.create_task(service.complete(LONG)))
    await service.until_sequences(sum(before.values()) + 1)
    (taker,) = (target_id for target_id, load in (await loads()).items() if load > before[target_id])
    return taker, streams[-1]


async def test_both_deployments_scale_up_under_load_and_back_down_with_no_stream_cut(service):
    expected = await service.complete(LONG | {"speculation": {"depth": 0}})
    await service.slow_down(0.8)
    (first,) = await service.replicas("target")
    burst = [asyncio.create_task(service.complete(LONG)) for _ in range(6)]
    await until_states("Target", {"RUNNING": 2})
    await service.slow_down(0.8)
    while True:
        target_id, on_second = await start_one_more(service, burst)
        if target_id != first["id"]:
            break
    await until_states("Draft", {"RUNNING": 2})

    async def are_both_drafting():
        return [bool(draft["num_sequences"]) for draft in await service.replicas("draft")] == [True, True]

    await until(are_both_drafting, "each target has its own draft")

    on_first = burst[0]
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
