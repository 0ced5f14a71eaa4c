"""The gRPC API, through the package's own clients."""

import json
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from specdec_core.client import AsyncClient, CallFailed, Client, Options
from specdec_core.errors import InvalidRequest, Overloaded, Unavailable
from specdec_core.proto.inference_pb2 import GenerateRequest, Speculation
from tests.deployments.api.harness import ScriptedBackend, serving_backend, wait_until

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def client(scripted):
    with Client(scripted.grpc_address) as client:
        yield client


@pytest.mark.parametrize("prompt", ["Hi", [5, 6], HELLO])
def test_text_ids_or_messages_go_in(scripted, client, prompt):
    reply = client.generate(prompt)
    assert (reply.text, reply.finish_reason, reply.token_ids) == ("Hello", "stop", scripted.backend.token_ids)
    assert reply.token_origins == ["model", "model", "target"] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(scripted.backend.requests[0].prompt_ids),
        6,
    )
    assert reply.metrics.speculative_decoding.num_accepted_draft_tokens == 4
    assert scripted.backend.requests[0].sampling.temperature == 0


def test_every_option_means_what_it_means_on_http(scripted, client):
    shared = {
        **{"max_tokens": 9, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": -7, "min_tokens": 2},
        **{"presence_penalty": 1.0, "frequency_penalty": -1.0, "repetition_penalty": 1.1, "logit_bias": {5: -100}},
        **{"stop": "lo", "stop_token_ids": [9], "ignore_eos": True, "cache_salt": "s", "parallel_tool_calls": False},
    }
    schema = {"type": "object", "required": ["a"]}
    by_grpc = client.generate(
        HELLO,
        **shared,
        logprobs=2,
        depth=0,
        drafters=["ngram"],
        json_schema=json.dumps(schema),
        tools=[{"name": "f", "parameters_json": json.dumps(schema)}],
    )
    by_http = scripted.post(
        "/v1/chat/completions",
        messages=HELLO,
        **shared,
        logprobs=True,
        top_logprobs=2,
        speculation={"depth": 0, "drafters": ["ngram"]},
        response_format={"type": "json_schema", "json_schema": {"schema": schema}},
        tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}],
    )
    first, second = ({name: getattr(r, name) for name in r.__slots__[1:]} for r in scripted.backend.requests)
    assert first == second
    assert by_grpc.text == by_http["choices"][0]["message"]["content"] == "Hel"


def test_the_clients_options_are_the_protos_fields():
    fields = {*GenerateRequest.DESCRIPTOR.fields_by_name, *Speculation.DESCRIPTOR.fields_by_name}
    fields -= {"prompt", "messages", "prompt_token_ids", "speculation", "resume_token_ids"}
    options = {name.removesuffix("_json") for name in Options.__annotations__}
    assert {name.removesuffix("_json") for name in fields} == options - {"response_format"}


def test_reasoning_and_calls_come_apart(scripted, client):
    scripted.backend.say('<think>Hmm.</think><tool_call>{"name": "f", "arguments": {}}</tool_call>')
    reply = client.generate(HELLO, tools=[{"name": "f"}], tool_choice="f")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hmm.", "", "tool_calls")
    assert [(call.name, call.arguments_json) for call in reply.tool_calls] == [("f", "{}")]


def test_choices_share_a_stream_whose_last_reply_has_the_usage(client):
    replies = list(client.stream("Hi", n=2))
    assert ["".join(r.text for r in replies if r.choice_index == index) for index in (0, 1)] == ["Hello"] * 2
    assert [reply.usage.completion_tokens for reply in replies] == [0, 0, 0, 12]


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("", {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([-1], {}, "prompt"),
        ("a" * 9 * 2**20, {}, "request"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"max_tokens": -2}, "max_tokens"),
        ("Hi", {"max_tokens": 2**40}, "max_tokens"),
        ("Hi", {"depth": -1}, "speculation.depth"),
        ("Hi", {"json_schema": "{"}, "json_schema"),
        ("Hi", {"tools": [{"name": "f"}]}, "tools"),
        ("Hi", {"n": 2}, "n"),
        (HELLO, {"logprobs": 21}, "logprobs"),
        (HELLO, {"chat_template_kwargs_json": "[]"}, "chat_template_kwargs_json"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_names_its_field(client, prompt, options, field):
    with pytest.raises(InvalidRequest, match=f"^{field}: "):
        client.generate(prompt, **options)


@pytest.mark.parametrize("error", [Overloaded("full"), Unavailable("down")])
def test_failures_keep_their_kind(scripted, client, error):
    scripted.backend.say("Hello", then=error)
    with pytest.raises(type(error), match=str(error)):
        client.generate("Hi")


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(CallFailed) as raised:
        client.generate("Hi", model="other")
    assert raised.value.code == grpc.StatusCode.NOT_FOUND


def test_a_deadline_stops_the_work(scripted, client):
    scripted.backend.say("Hello", then="hang")
    with pytest.raises(CallFailed) as raised:
        client.generate("Hi", timeout_s=0.3)
    assert raised.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: scripted.backend.num_open == 0)


def test_closing_the_stream_stops_the_work(scripted, client):
    scripted.backend.say("Hello", then="hang")
    replies = client.stream("Hi", n=2)
    next(replies)
    replies.close()
    wait_until(lambda: scripted.backend.num_open == 0)
    assert [finished.outcome for finished in scripted.backend.finished] == ["cancelled"]


async def test_the_async_client(scripted):
    async with AsyncClient(scripted.grpc_address) as client:
        assert (await client.generate(HELLO)).text == "Hello"
        with pytest.raises(InvalidRequest, match="top_p"):
            await client.generate("Hi", top_p=2)
        scripted.backend.say("Hello", then="hang")
        replies = client.stream("Hi")
        assert (await anext(replies)).text == "Hel"
        await replies.aclose()
        wait_until(lambda: scripted.backend.num_open == 0)


def test_the_key_guards_generate_and_not_health(tiny_target):
    with serving_backend(tiny_target, ScriptedBackend(), api_key="sesame") as served:
        for key in (None, "wrong"):
            with Client(served.grpc_address, api_key=key) as client, pytest.raises(CallFailed) as raised:
                client.generate("Hi")
            assert raised.value.code == grpc.StatusCode.UNAUTHENTICATED
        with Client(served.grpc_address, api_key="sesame") as client:
            assert client.generate("Hi").text == "Hello"
        with grpc.insecure_channel(served.grpc_address) as channel:
            assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_health_can_be_watched(scripted):
    with grpc.insecure_channel(scripted.grpc_address) as channel:
        statuses = HealthStub(channel).Watch(HealthCheckRequest(service="specdec.v1.Inference"))
        assert next(statuses).status == HealthCheckResponse.SERVING
        scripted.backend.ready = False
        assert next(statuses).status == HealthCheckResponse.NOT_SERVING
        assert HealthStub(channel).List(HealthListRequest()).statuses[""].status == HealthCheckResponse.NOT_SERVING
        with pytest.raises(grpc.RpcError) as raised:
            HealthStub(channel).Check(HealthCheckRequest(service="other"))
        assert raised.value.code() == grpc.StatusCode.NOT_FOUND


def test_the_client_imports_nothing_heavy():
    code = "import sys, specdec_core.client; print({'ray', 'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
