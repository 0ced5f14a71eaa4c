"""The Python client across a gateway's death, which a relay stands in for."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from specdec_core.client import AsyncClient, CallFailed, Client, retry
from specdec_core.client.resume import join_replies
from specdec_core.errors import Overloaded, Unavailable
from specdec_core.proto.inference_pb2_grpc import InferenceServicer, InferenceStub, add_InferenceServicer_to_server

DIED, GONE, FULL = grpc.StatusCode.INTERNAL, grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", (0, 0, 0))


class Relay(InferenceServicer):
    """Breaks off each call in turn: after so many replies, and with that status."""

    def __init__(self, stub, breaks):
        self._stub, self._breaks = stub, list(breaks)
        self.requests = []

    def Generate(self, request, context):
        self.requests.append(request)
        num_replies, code = self._breaks.pop(0) if self._breaks else (None, None)
        call = self._stub.Generate(request)
        try:
            for number, reply in enumerate(call):
                if number == num_replies:
                    break
                yield reply
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        call.cancel()
        if code:
            context.abort(code, "The actor died unexpectedly before finishing this task.")


@contextlib.contextmanager
def relayed(served, *breaks):
    with grpc.insecure_channel(served.grpc_address) as channel, ThreadPoolExecutor(2) as threads:
        relay, server = Relay(InferenceStub(channel), breaks), grpc.server(threads)
        add_InferenceServicer_to_server(relay, server)
        relay.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            with Client(relay.address) as client:
                yield client, relay
        finally:
            server.stop(None).wait()


def by_choice(replies):
    choices = {}
    for reply in replies:
        choices.setdefault(reply.choice_index, []).append(reply)
    wholes = {index: join_replies(each) for index, each in choices.items()}
    for index, whole in wholes.items():
        streamed = {}
        for piece in (piece for reply in choices[index] for piece in reply.tool_call_deltas):
            assert bool(piece.id) == (piece.index not in streamed)
            streamed.setdefault(piece.index, [piece.id, ""])[1] += piece.arguments_json
        assert list(streamed.values()) == [[call.id, call.arguments_json] for call in whole.tool_calls]
    assert sum(bool(reply.finish_reason) for reply in replies) == len(wholes)
    return {
        index: (
            (whole.text, whole.reasoning, whole.finish_reason, list(whole.token_ids), len(whole.token_origins)),
            [(call.name, call.arguments_json) for call in whole.tool_calls],
            [position.token.token_id for position in whole.logprobs],
        )
        for index, whole in wholes.items()
    }, replies[-1].usage.completion_tokens


def test_a_stream_that_breaks_anywhere_is_the_same_stream(scripted):
    call = '<tool_call>{"name": "f", "arguments": {"port": "Brest, by the old harbour wall"}}</tool_call>'
    scripted.backend.say(f"<think>Hmm é.</think>So 日本.{call}{call}", per_round=34)
    options = {"tools": [{"name": "f"}], "n": 2}
    with Client(scripted.grpc_address) as client:
        replies = list(client.stream(HELLO, **options))
    for num_replies in range(len(replies) + 1):
        with relayed(scripted, (num_replies, DIED)) as (client, _):
            assert by_choice(list(client.stream(HELLO, **options))) == by_choice(replies)


@pytest.mark.parametrize("options", [{"n": 2, "stop": "e"}, {"logprobs": 1, "echo": True}], ids=str)
def test_a_sampled_answer_with_no_seed_goes_on_as_it_began(real, options):
    options |= {"temperature": 1, "max_tokens": 40, "min_tokens": 20, "ignore_eos": True, "depth": 2}
    with relayed(real, (3, DIED), (0, GONE), (0, FULL), (9, GONE)) as (client, relay):
        replies = list(client.stream("Hi", **options))
    with Client(real.grpc_address) as client:
        assert by_choice(replies) == by_choice(list(client.stream("Hi", seed=relay.requests[0].seed, **options)))


def test_tokens_that_came_are_not_generated_again(scripted):
    with relayed(scripted, (1, DIED)) as (client, _):
        assert client.generate("Hi").text == "Hello"
    assert [list(each.output_ids) for each in scripted.backend.requests] == [[], scripted.backend.token_ids[:3]]


async def test_the_async_client_resumes(scripted):
    with relayed(scripted, (1, DIED), (0, GONE)) as (_, relay):
        async with AsyncClient(relay.address) as client:
            assert [reply.text async for reply in client.stream("Hi")] == ["Hel", "lo"]


def test_another_answer_is_never_joined_on(scripted):
    with relayed(scripted, (1, DIED)) as (client, _):
        replies = client.stream("Hi", logprobs=0)
        assert next(replies).text == "Hel"
        scripted.backend.say("Howdy")
        with pytest.raises(Unavailable, match="another answer"):
            next(replies)


def test_it_gives_up_when_no_call_brings_news(scripted):
    with relayed(scripted, *[(0, DIED)] * 9) as (client, relay), pytest.raises(CallFailed, match="actor died"):
        client.generate("Hi")
    assert len(relay.requests) == 1 + len(retry.PAUSES_S)


@pytest.mark.parametrize(
    ("error", "raised"),
    [(Unavailable("down"), Unavailable), (Overloaded("full"), Overloaded), (KeyError(), CallFailed)],
)
def test_the_services_own_failure_is_not_tried_again(scripted, error, raised):
    scripted.backend.say("Hello", then=error)
    with Client(scripted.grpc_address) as client, pytest.raises(raised):
        client.generate("Hi")
    assert len(scripted.backend.requests) == 1


def test_a_wrong_address_fails_at_once(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", (3600,))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{unused.getsockname()[1]}") as client, pytest.raises(Unavailable):
            client.generate("Hi")


@pytest.fixture
def dead_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_a_stream_goes_on_at_the_next_address_that_answers(scripted, dead_address, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", (0, 3600))
    with (
        relayed(scripted, (1, GONE)) as (_, relay),
        Client([relay.address, dead_address, scripted.grpc_address]) as client,
    ):
        assert [reply.text for reply in client.stream("Hi")] == ["Hel", "lo"]
        assert client.generate("Hi").text == "Hello"
    assert len(relay.requests) == 1
    assert [len(each.output_ids) for each in scripted.backend.requests] == [0, 3, 0]


async def test_every_method_passes_over_a_dead_address(scripted, dead_address):
    addresses = f"{dead_address},{scripted.grpc_address}"
    with Client(addresses) as client:
        assert client.tokenize("Hi")
    async with AsyncClient(addresses) as first, AsyncClient(addresses) as second:
        assert await first.models() and (await second.generate("Hi")).text == "Hello"
    with Client([dead_address] * 2) as client, pytest.raises(Unavailable, match=dead_address):
        client.generate("Hi")
