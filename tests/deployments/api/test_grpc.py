"""The gRPC API, through the package's own clients."""

import json
import re
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from deployments.api.grpc.methods import write_status
from specdec_core.client import AsyncClient, CallFailed, Client
from specdec_core.errors import InvalidRequest, Overloaded, Unavailable
from specdec_core.proto import inference_pb2 as pb
from specdec_core.settings import SpeculationSettings
from tests.deployments.api.harness import TIDE, TIDE_CALL, ScriptedBackend, serving_backend, wait_until
from tests.specdec_core.control.simulation import Target, World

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
    scripted.backend.assert_same_requests()
    assert by_grpc.text == by_http["choices"][0]["message"]["content"] == "Hel"


def test_plain_values_and_openais_shapes_mean_what_they_mean_on_http(scripted, client):
    call = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    messages = [
        {"role": "user", "name": "me", "content": [{"type": "text", "text": "Hi"}, {"type": "text", "text": "you"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Hmm.", "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "c", "content": "6:10"},
    ]
    shared = {
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": TIDE, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "tide"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": TIDE, "strict": True}},
        "prediction": {"type": "content", "content": "Hello"},
        **{"chat_template_kwargs": {"a": [1]}, "reasoning_effort": "none", "add_generation_prompt": False},
        **{"seed": 2**64 - 2, "logit_bias": {"5": 1.0}, "logprobs": True, "temperature": 0},
    }
    client.generate(messages, **shared, depth="auto", ahead=False, drafters="ngram")
    speculation = {"depth": "auto", "ahead": "off", "drafters": ["ngram"]}
    scripted.post("/v1/chat/completions", messages=messages, **shared, speculation=speculation)
    scripted.backend.assert_same_requests()
    assert scripted.backend.requests[0].prediction_ids and scripted.backend.requests[0].ahead == "off"


def test_a_schema_may_be_a_dict_or_its_text(scripted, client):
    for options in ({"json_schema": TIDE}, {"json_schema": json.dumps(TIDE)}, {"structured_outputs": {"json": TIDE}}):
        client.generate("Hi", seed=1, **options)
    scripted.backend.assert_same_requests()
    assert '"port"' in scripted.backend.requests[0].sampling.grammar


def test_only_an_allowed_tool_is_called(scripted, client):
    scripted.backend.say(TIDE_CALL)
    tools = [{"name": "tide"}, {"name": "wind"}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": tools[1]}]}}
    assert client.generate(HELLO, tools=tools, allowed_tools=["tide"]).tool_calls
    assert not client.generate(HELLO, tools=tools, tool_choice=choice).tool_calls


def test_a_reply_goes_back_in_as_the_assistants_turn(scripted, client):
    scripted.backend.say(f"Let me see.{TIDE_CALL}")
    reply = client.generate(HELLO, tools=[{"name": "tide", "parameters": TIDE}])
    client.generate([*HELLO, reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "6:10"}])
    assert all(text in scripted.backend.prompt for text in ("assistant\nLet me see.", '{"port": "Brést"}', "6:10"))


def test_a_reply_has_its_stop_string_warnings_and_rounds(scripted, client):
    reply = client.generate("Hi", stop="lo", return_rounds=True, json_schema={"type": "array", "uniqueItems": True})
    assert (reply.stop_string, [each.num_accepted for each in reply.rounds]) == ("lo", [2, 2])
    assert "uniqueItems" in reply.warnings[0]
    assert not client.generate("Hi").rounds


def test_scores_are_those_of_http(real):
    with Client(real.grpc_address) as client:
        positions = client.score("Hé!", top=2).logprobs
    [choice] = real.post("/v1/completions", prompt="Hé!", echo=True, logprobs=2, max_tokens=0)["choices"]
    assert not positions[0].token.HasField("logprob") and len(positions[1].top) == 2
    assert [each.token.logprob for each in positions[1:]] == pytest.approx(choice["logprobs"]["token_logprobs"][1:])
    assert [each.text_offset for each in positions] == choice["logprobs"]["text_offset"]
    assert b"".join(each.token.utf8 for each in positions).decode() == "Hé!"


@pytest.mark.parametrize(("prompt", "options"), [("Hé", {}), ([5, 6], {}), (HELLO, {"tools": [{"name": "f"}]})])
def test_tokens_are_those_that_generation_reads(scripted, client, prompt, options):
    client.generate(prompt, **options)
    token_ids = client.tokenize(prompt, **options)
    assert token_ids == list(scripted.backend.requests[0].prompt_ids)
    assert client.detokenize(token_ids) == scripted.backend.prompt


def test_tokenising_has_no_context_limit_but_checks_its_input(client):
    assert (len(client.tokenize("a" * 2000)), client.tokenize("")) == (2000, [])
    with pytest.raises(InvalidRequest, match=r"^tokens: "):
        client.detokenize([10**6])
    with pytest.raises(CallFailed, match=r"^model: "):
        client.tokenize("Hi", model="other")


def test_models_are_those_of_http(scripted, client):
    [listed], [model] = scripted.http.get("/v1/models").json()["data"], client.models()
    assert (model.id, model.root, model.max_model_len) == (listed["id"], listed["root"], listed["max_model_len"])


def test_settings_change_and_unset(scripted, client, monkeypatch):
    monkeypatch.setattr(scripted.backend, "settings", SpeculationSettings())
    changed = client.update_speculation(policy="fixed", fixed_depth=0, max_depth=3, drafters=["ngram"], ahead=True)
    assert changed == client.speculation() == scripted.http.get("/v1/speculation").json()
    client.update_speculation(max_depth=None, drafters=None)
    assert scripted.backend.settings == SpeculationSettings(policy="fixed", fixed_depth=0, ahead="on")
    for bad in ({"policy": "best"}, {"min_depth": -1}, {"drafters": []}, {"depth": 3}, {"policy": None}):
        with pytest.raises(InvalidRequest, match=f"^{next(iter(bad))}: "):
            client.update_speculation(**bad)


def test_the_typed_status_has_every_setting_and_each_pair():
    assert set(pb.SpeculationSettings.DESCRIPTOR.fields_by_name) == set(vars(SpeculationSettings()))
    target = Target.start(World())
    target.run(World(), 5)
    status = {"settings": vars(SpeculationSettings()), **target.coordinator.status()}
    [pair], [typed] = status["pairs"], write_status(status).pairs
    assert (typed.depth, typed.reason) == (pair["depth"], pair["reason"])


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
        ([-1], {}, "prompt"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"max_tokens": -2}, "max_tokens"),
        ("Hi", {"depth": -1}, "speculation.depth"),
        ("Hi", {"json_schema": "{"}, "json_schema"),
        ("Hi", {"tools": [{"name": "f"}]}, "tools"),
        ("Hi", {"n": 2}, "n"),
        ("Hi", {"depth": "deep"}, "speculation.depth"),
        ("Hi", {"temprature": 1}, "temprature"),
        ("Hi", {"json_schema": {"enum": object()}}, "json_schema.enum"),
        (["Hi", "Ho"], {}, "prompt"),
        (None, {}, "prompt"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "messages[0].content"),
        (HELLO, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (HELLO, {"logprobs": 21}, "logprobs"),
        (HELLO, {"chat_template_kwargs_json": "[]"}, "chat_template_kwargs"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_names_its_field(client, prompt, options, field):
    with pytest.raises(InvalidRequest, match=f"^{re.escape(field)}: "):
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
    assert scripted.outcomes() == ["cancelled"]


async def test_the_async_client(scripted):
    async with AsyncClient(scripted.grpc_address) as client:
        assert (await client.generate(HELLO)).text == "Hello"
        assert await client.detokenize(await client.tokenize("Hé")) == "Hé"
        assert await client.update_speculation() == await client.speculation()
        assert (await client.models())[0].max_model_len == 1024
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
