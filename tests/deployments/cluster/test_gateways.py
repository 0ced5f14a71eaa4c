"""Gateways on two worker nodes, each behind its node's proxy."""

import asyncio
import contextlib
from types import SimpleNamespace

import httpx
import pytest
from ray import serve

from deployments.service.serve_patches import ON_HEAD
from specdec_core.client import AsyncClient
from tests.deployments.cluster import harness
from tests.deployments.cluster.harness import ASCII, until

pytestmark = pytest.mark.ray

STORY = {"prompt": "Once upon a time", "max_tokens": 200, "logit_bias": ASCII}


@pytest.fixture(scope="module")
def addresses(cluster, tiny_target, tmp_path_factory):
    """The service at each node's address. The nodes share this machine, so each has ports of its own."""
    args = harness.service_args(tiny_target, "none", tmp_path_factory.mktemp("state"))
    args["target"]["resources"] = {"custom": ON_HEAD}
    args["gateway"] = {
        "resources": {"custom": {"gateway_node": 1}},
        "autoscaling": {"min_replicas": 2, "max_replicas": 2},
    }
    services = []
    for _ in range(2):
        own = SimpleNamespace(http_port=harness.free_port(), grpc_port=harness.free_port())
        env = {
            f"RAY_SERVE_WORKER_PROXY_{api}_PORT": str(getattr(own, f"{api.lower()}_port")) for api in ("HTTP", "GRPC")
        }
        own.node = cluster.add("gateway_node", 1, **env)
        services.append(harness.Service(own))
    serve.shutdown()
    cluster.start_serve("EveryNode")
    try:
        with cluster.serving(args):
            yield services
    finally:
        serve.shutdown()
        for service in services:
            if service.nodes.node in cluster.ray.worker_nodes:
                cluster.ray.remove_node(service.nodes.node, allow_graceful=False)
        cluster.start_serve()


async def until_healthy(service):
    async def is_healthy():
        with contextlib.suppress(httpx.TransportError):
            return (await service.request("GET", "/health")).is_success

    await until(is_healthy, f"{service.url} is healthy")


@pytest.mark.parametrize("loss", ["proxy", "node"])
async def test_a_loss_cuts_only_its_own_http_streams_and_the_python_client_resumes(cluster, addresses, loss):
    doomed, other = addresses
    for service in addresses:
        await until_healthy(service)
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
        harness.kill(harness.pid_of(harness.proxies()[doomed.nodes.node.node_id]))
    else:
        await asyncio.to_thread(cluster.ray.remove_node, doomed.nodes.node, allow_graceful=False)
    with pytest.raises((httpx.TransportError, AssertionError)):
        await cut
    await other.slow_down(0)
    await resumed
    assert (await kept, "".join(pieces)) == (expected, expected.choices[0][0])
    if loss == "proxy":
        await until_healthy(doomed)
