"""Drives a draft server with messages that a test writes, in place of a target."""

import contextlib

import grpc

from specdec_core.link import messages, transport
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.proto.draft_link_pb2_grpc import DraftLinkStub
from tests import pair, tiny


@contextlib.asynccontextmanager
async def raw_stream(server, **changes):
    """Speak the protocol by hand. The Hello has been sent."""
    async with grpc.aio.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        call = DraftLinkStub(channel).Connect(metadata=[transport.authorization(pair.TOKEN)])
        hello = messages.hello(tiny.byte_tokenizer(), tiny.VOCAB_SIZE)
        hello.MergeFrom(wire.Hello(**changes))
        await call.write(wire.TargetMessage(hello=hello))
        yield call


async def ask(call, **order):
    await call.write(wire.TargetMessage(round=wire.RoundRequest(round_id=1, orders=[wire.Order(**order)])))
    return (await call.read()).round.guesses[0]


def first_order(handle, asked, **fields):
    return {"handle": handle, "opening": messages.opening(asked), "new_ids": asked.prompt_ids, **fields}


def watch_forwards(server, before):
    runner = server._batcher.runner
    forward = runner.forward
    runner.forward = lambda feeds: (before(feeds), forward(feeds))[1]
