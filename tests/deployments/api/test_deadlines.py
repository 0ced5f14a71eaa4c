import asyncio
from types import SimpleNamespace

from ray.serve._private.proxy_response_generator import ProxyResponseGenerator
from ray.serve.handle import DeploymentResponseGenerator

from deployments.api.deadlines import pass_deadlines


class EndlessReplica(DeploymentResponseGenerator):
    def __init__(self):
        self.is_cancelled = False

    async def __anext__(self):
        await asyncio.sleep(0)
        return b"reply"

    def cancel(self):
        self.is_cancelled = True

    def cancelled(self):
        return self.is_cancelled


async def test_a_client_that_leaves_while_a_reply_is_being_sent_stops_the_replica():
    replica = EndlessReplica()

    async def serves_handler(_request, _context):
        async for reply in ProxyResponseGenerator(replica):
            yield reply

    server = SimpleNamespace(service_handler_factory=lambda: serves_handler)
    pass_deadlines(None, server)
    stream = server.service_handler_factory()(None, SimpleNamespace(time_remaining=lambda: None))
    assert await anext(stream) == b"reply"
    await stream.aclose()
    assert replica.is_cancelled
