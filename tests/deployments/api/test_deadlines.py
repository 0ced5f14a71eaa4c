import asyncio
from contextlib import suppress
from types import SimpleNamespace

import grpc
from ray.serve._private.proxy_response_generator import ProxyResponseGenerator
from ray.serve.handle import DeploymentResponseGenerator

from deployments.api.grpc.deadlines import pass_deadlines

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


async def test_a_client_that_leaves_while_a_reply_is_being_sent_stops_the_replica_and_can_still_be_logged():
    replica, is_sending, peer = EndlessReplica(), asyncio.Event(), asyncio.Future()

    async def serves_handler(_request, context):
        with suppress(asyncio.CancelledError):
            async for reply in ProxyResponseGenerator(replica):
                is_sending.set()
                yield reply
        peer.set_result(context.peer())

    proxy = SimpleNamespace(service_handler_factory=lambda: serves_handler)
    pass_deadlines(None, proxy)
    methods = {"Stream": grpc.unary_stream_rpc_method_handler(proxy.service_handler_factory())}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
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
