"""Gateways on two worker nodes, each behind its node's proxy."""

import asyncio

import httpx
import pytest
from ray import serve

from benchmarks import soak
from specdec_core.client import AsyncClient
from tests.deployments.cluster import harness
from tests.deployments.cluster.harness import ASCII, until

pytestmark = pytest.mark.ray

STORY = {"prompt": "Once upon a time", "max_tokens": 200, "logit_bias": ASCII}


@pytest.fixture(scope="module")
def addresses(cluster):
    nodes = [harness.GatewayNode(cluster) for _ in range(2)]
    serve.shutdown()
    cluster.start_serve("EveryNode")
    yield nodes
    serve.shutdown()
    for each in nodes:
        if each.node in cluster.ray.worker_nodes:
            each.kill()
    cluster.start_serve()


@pytest.fixture(scope="module")
def args(tiny_target, tiny_draft, tmp_path_factory):
    return soak.service_args(tiny_target, tiny_draft, tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module")
def service(cluster, addresses, args):
    with cluster.serving(args) as service:
        yield service


@pytest.mark.parametrize("loss", ["proxy", "node"])
async def test_a_loss_cuts_only_its_own_http_streams_and_the_python_client_resumes(service, addresses, loss):
    doomed, other = addresses
    for each in addresses:
        await until(each.is_healthy, f"{each.url} is healthy")
    await service.until_settled(num_targets=2)
    expected = await other.complete(STORY)
    await other.slow_down(0.3)
    pieces, answers = [], [harness.Answer(), harness.Answer()]

    async def read_over_grpc():
        async with AsyncClient([doomed.grpc_address, other.grpc_address], api_key=harness.API_KEY) as client:
            options = {"max_tokens": STORY["max_tokens"], "logit_bias": {int(key): bias for key, bias in ASCII.items()}}
            async for delta in client.stream(STORY["prompt"], **options):
                pieces.append(delta.text)

    async def have_begun():
        return any(pieces) and all(answer.choices for answer in answers)

    resumed = asyncio.create_task(read_over_grpc())
    cut, kept = (
        asyncio.create_task(each.complete(STORY, answer=answer))
        for each, answer in zip(addresses, answers, strict=True)
    )
    await until(have_begun, "every stream has begun")
    if loss == "proxy":
        harness.kill(doomed.proxy_pid())
    else:
        await asyncio.to_thread(doomed.kill)
    with pytest.raises((httpx.TransportError, AssertionError)):
        await cut
    await other.slow_down(0)
    await resumed
    assert (await kept, "".join(pieces)) == (expected, expected.choices[0][0])
    if loss == "node":
        doomed.start()
    await until(doomed.is_healthy, "the address answers again")


async def test_a_soak_through_a_rolling_update_kills_of_every_part_and_a_scale_to_zero(service, addresses, args):
    report = await soak.Soak(service, addresses, args).run(num_requests=200, concurrency=8, pause_s=0.3)
    assert report.problems == []
    assert report.num_same + report.num_left + report.num_cut >= 200
