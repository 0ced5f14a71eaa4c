"""What specdec assumes of Ray Serve, where no cluster is needed to check it."""

import asyncio
import pickle
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
import ray.serve
from ray.serve._private.proxy_response_generator import ProxyResponseGenerator
from ray.serve.handle import DeploymentResponseGenerator

from deployments.service import serve_patches
from deployments.service.gateway.grpc_server import CallLimiter
from specdec_core.errors import ConfigError

REPLY = bytes(100_000)  # so that flow control soon holds up a send


class EndlessReplica(DeploymentResponseGenerator):
    def __init__(self):
        self.is_cancelled = False

    async def __anext__(self):
        await asyncio.sleep(0)
        return REPLY

    def cancel(self):
        self.is_cancelled = True

    def cancelled(self):
        return self.is_cancelled


async def test_a_client_that_leaves_while_a_reply_is_being_sent_stops_the_replica():
    replica, is_sending, peer = EndlessReplica(), asyncio.Event(), asyncio.Future()

    async def serves_handler(_request, context):
        with suppress(asyncio.CancelledError):
            async for reply in ProxyResponseGenerator(replica):
                is_sending.set()
                yield reply
        peer.set_result(context.peer())

    methods = {"Stream": grpc.unary_stream_rpc_method_handler(serve_patches.cancelling(serves_handler))}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("Test", methods)], interceptors=[CallLimiter()]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.unary_stream("/Test/Stream")(b"")
            await is_sending.wait()
            call.cancel()
            assert "127.0.0.1" in await asyncio.wait_for(peer, 30)
    finally:
        await server.stop(0)
    assert replica.is_cancelled


def test_ray_still_reads_each_variable():
    root = Path(ray.serve.__file__).parents[1]
    sources = [*(root / "serve/_private").glob("*.py"), *root.glob("_[cp]*/*.py")]
    text = "".join(path.read_text() for path in sources)
    names = serve_patches.CLUSTER_ENV | serve_patches.GATEWAY_ENV | serve_patches.MODEL_ENV
    assert {name for name in names if f'"{name}"' not in text} == set()


def test_a_node_without_the_patches_is_refused(monkeypatch):
    serve_patches.check_node()
    monkeypatch.setenv("RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH", "another.callback")
    with pytest.raises(ConfigError, match="specdec cluster-env"):
        serve_patches.check_node()


def test_a_pinned_version_survives_serves_own_and_a_trip_to_the_controller():
    deployment = serve_patches.pin_version(ray.serve.deployment(EndlessReplica), "ours")
    config = pickle.loads(pickle.dumps(deployment._deployment_config))
    config.version = "serve's"
    assert config.version == "ours"
