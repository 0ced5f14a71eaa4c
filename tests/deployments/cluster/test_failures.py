"""Two targets and a draft on other nodes than the two gateways, and everything that can die under them."""

import asyncio
import contextlib
import os
import signal

import pytest
import ray

from tests.deployments.cluster import harness
from tests.deployments.cluster.harness import ASCII, until

pytestmark = pytest.mark.ray

FIXED = {"policy": "fixed", "fixed_depth": 2, "drafters": ["model"]}
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 30}
OPTIONS = {
    "greedy": {},
    "seeded": {"temperature": 0.9, "top_p": 0.95, "seed": 7},
    "penalties": {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.2},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "colours", "schema": SCHEMA}}},
    "two choices": {"n": 2, "temperature": 0.8, "seed": 11},
}


def completion(options, max_tokens):
    return {"prompt": "Once upon a time", "max_tokens": max_tokens, "logit_bias": ASCII} | options


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def service(cluster, tiny_target, tiny_draft, state_dir):
    two = {"min_replicas": 2, "max_replicas": 2}
    with cluster.serving(
        harness.service_args(tiny_target, tiny_draft, state_dir, targets=two, gateway={"autoscaling": two})
    ) as service:
        yield service


@pytest.fixture(autouse=True)
async def settled(service):
    await service.until_settled(num_targets=2)
    await service.slow_down(0)
    if not (await service.status())["settings"].items() >= FIXED.items():
        await service.configure(**FIXED)


async def plain(service, body):
    return await service.complete(body | {"speculation": {"depth": 0}}, stream=False)


@contextlib.asynccontextmanager
async def open_streams(service):
    """Inside, every kind of request is in mid-stream. Afterwards each has ended as an undisturbed one does."""
    bodies = {name: completion(options, max_tokens=120) for name, options in OPTIONS.items()}
    text = (await plain(service, bodies["greedy"])).choices[0][0]
    bodies["stop string that matches"] = bodies["greedy"] | {"stop": [text[2:110]]}
    bodies["stop string that fails late"] = bodies["greedy"] | {"stop": [text[2:110] + " "]}
    expected = {name: await plain(service, body) for name, body in bodies.items()}
    assert expected["stop string that matches"].choices[0][::2] == (text[:2], "stop")

    await service.slow_down(0.4)
    answers = {name: harness.Answer() for name in bodies}
    async with asyncio.TaskGroup() as group:
        streams = [group.create_task(service.complete(bodies[name], answer=answers[name])) for name in bodies]

        async def have_begun():
            return all(a.choices for a in answers.values()) and len(answers["greedy"].choices[0][1]) > 4

        await until(have_begun, "every stream has begun")
        await service.until_sequences(len(bodies) + 1)
        assert not any(stream.done() for stream in streams)
        yield streams
        await service.slow_down(0)
    assert answers == expected
    await service.until_settled(num_targets=2)


async def assert_speculates(service):
    async def is_drafted():
        answer = await service.complete(completion({}, max_tokens=30))
        return answer.speculation["num_accepted_draft_tokens"]

    await until(is_drafted, "drafts are accepted")


async def test_each_model_runs_on_its_own_node_and_sees_no_gpu(service):
    def whereabouts(_):
        return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

    for role, node in (("target", service.nodes.target_node), ("draft", service.nodes.draft_node)):
        for replica in await service.replicas(role):
            assert harness.in_replica(role.title(), replica["id"], whereabouts) == (node.node_id, "")


async def test_streams_survive_the_death_of_one_target_and_then_the_other(service):
    num_failovers = await service.metric("failovers_total")
    async with open_streams(service) as streams:
        first, second = sorted(await service.replicas("target"), key=lambda r: -r["num_sequences"])
        harness.kill(first["pid"])
        await service.until_sequences(len(streams) + 1)
        harness.kill(second["pid"])
    assert await service.metric("failovers_total") >= num_failovers + len(streams)
    assert (await service.status())["settings"]["policy"] == "fixed"
    answer = await service.complete(completion({}, max_tokens=30))
    assert answer.speculation["max_depth"] == FIXED["fixed_depth"], "new replicas have the live settings"


async def test_streams_survive_the_death_of_the_draft(service):
    async with open_streams(service):
        harness.kill((await service.replicas("draft"))[0]["pid"])
    await assert_speculates(service)


async def test_streams_survive_the_death_of_the_drafts_node(service):
    async with open_streams(service):
        service.nodes.replace_draft_node()
    await assert_speculates(service)


async def test_streams_survive_the_death_of_the_coordinator_which_gets_its_state_back(service, state_dir):
    async with open_streams(service):
        assert (state_dir / "coordinator.json").exists()
        pid = harness.coordinator_pid(state_dir)
        harness.kill(pid)
        assert (await service.request("GET", "/health")).status_code == 200

        async def knows_both_pairs():
            status = await service.status()
            return len(status["pairs"]) == 2 and status["settings"].items() >= FIXED.items()

        await until(knows_both_pairs, "the coordinator has its pairs and settings again")
        assert harness.coordinator_pid(state_dir) != pid


async def test_a_frozen_draft_leaves_plain_decoding_and_a_frozen_target_is_replaced(service):
    (draft,) = await service.replicas("draft")
    async with open_streams(service) as streams:
        harness.freeze(draft["pid"])
        try:
            await service.slow_down(0)
            await asyncio.wait(streams)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(draft["pid"], signal.SIGCONT)
    await assert_speculates(service)

    async with open_streams(service):
        target = max(await service.replicas("target"), key=lambda r: r["num_sequences"])
        harness.freeze(target["pid"])
    assert not harness.is_alive(target["pid"])


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_frees_both_models(service, stream):
    await service.slow_down(1)  # far too slow to end by itself
    call = asyncio.create_task(service.complete(completion({}, max_tokens=1000), stream=stream))
    await service.until_sequences(1, "draft")
    call.cancel()
    await service.until_settled(num_targets=2)


async def test_a_draft_whose_forwards_fail_is_replaced(service):
    (draft,) = await service.replicas("draft")
    harness.break_forwards("Draft", draft["id"], "CUDA error: an illegal memory access")
    await assert_speculates(service)
    assert not harness.is_alive(draft["pid"])


async def test_either_gateway_gives_the_services_totals(service):
    before = await service.metric("generation_tokens_total")
    await asyncio.gather(*(service.complete(completion({}, max_tokens=5)) for _ in range(20)))
    assert {await service.metric("generation_tokens_total") for _ in range(10)} == {before + 100}
