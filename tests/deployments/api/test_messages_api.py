"""Anthropic's Messages API, through the `anthropic` package."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from specdec_core.errors import Overloaded, Unavailable
from tests.deployments.api.harness import TIDE, TIDE_CALL, ScriptedBackend, serving_backend, wait_until

HELLO = [{"role": "user", "content": "Hi"}]
TOOL = {"name": "tide", "description": "High water.", "input_schema": TIDE}
CHAT_TOOL = {"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": TIDE}}
THINKING = {"type": "enabled", "budget_tokens": 1024}
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def connect(served, **key):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=served.url, max_retries=0, http_client=http, **key or {"api_key": "unused"})


@pytest.fixture(scope="module")
def client(scripted_service):
    with connect(scripted_service) as client:
        yield client


def ask(client, messages=HELLO, *, stream=False, **fields):
    fields = {"model": "", "max_tokens": 500, "messages": messages} | fields
    if not stream:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


def blocks(message):
    return [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]


@pytest.mark.parametrize("per_round", [1, 7, 1000])
@pytest.mark.parametrize("stream", [False, True])
def test_thinking_text_and_calls_come_as_blocks(scripted, client, stream, per_round):
    scripted.backend.say(f"<think>Hmm.</think>Let me see.{TIDE_CALL}{TIDE_CALL}", per_round=per_round)
    message = ask(client, tools=[TOOL], thinking=THINKING, stream=stream)
    call = {"type": "tool_use", "name": "tide", "input": {"port": "Brést"}}
    assert blocks(message) == [
        {"type": "thinking", "thinking": "Hmm."},
        {"type": "text", "text": "Let me see."},
        call,
        call,
    ]
    assert message.stop_reason == "tool_use"
    assert message.content[0].signature and message.content[2].id != message.content[3].id
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == len(scripted.backend.requests[0].prompt_ids)
    assert usage.output_tokens == len(scripted.backend.token_ids) > usage.output_tokens_details.thinking_tokens > 0


def test_replies_and_events_have_the_packages_own_types(scripted):
    scripted.backend.say(f"<think>Hmm.</think>So.{TIDE_CALL}", per_round=1000)
    body = {"messages": HELLO, "tools": [TOOL], "thinking": THINKING}
    Message.model_validate(scripted.post("/v1/messages", **body))
    events = [
        TypeAdapter(RawMessageStreamEvent).validate_python(each) for each in scripted.events("/v1/messages", **body)
    ]
    steps = [(event.type.removeprefix("content_block_"), getattr(event, "index", None)) for event in events]
    assert steps == [
        ("message_start", None),
        *[("start", 0), ("delta", 0), ("delta", 0), ("stop", 0)],
        *[("start", 1), ("delta", 1), ("stop", 1)],
        *[("start", 2), ("delta", 2), ("stop", 2)],
        ("message_delta", None),
        ("message_stop", None),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("Hello", "end_turn", None)),
        ({"max_tokens": 2}, ("He", "max_tokens", None)),
        ({"stop_sequences": ["x", "lo"]}, ("Hel", "stop_sequence", "lo")),
        ({"stop_sequences": ["H"]}, ("", "stop_sequence", "H")),
    ],
)
def test_the_reason_for_stopping(scripted, client, stream, fields, ending):
    message = ask(client, stream=stream, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_history_means_what_it_means_in_chat(scripted, client):
    scripted.backend.say(f"<think>Hmm.</think>Let me see.{TIDE_CALL}")
    first = ask(client, tools=[TOOL], thinking=THINKING)
    call_id = first.content[-1].id
    result = {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": "06:10"}], **CACHED}
    history = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "Go on.", **CACHED}]},
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Well?"},
    ]
    shared = {"temperature": 0.5, "top_k": 3, "seed": 7, "speculation": {"depth": 2}}
    scripted.backend.say("Hello")
    ask(
        client,
        history,
        system=[{"type": "text", "text": "You sail.", **CACHED}],
        tools=[TOOL | CACHED],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive"},
        speed="standard",
        extra_body=shared,
    )
    call = {"id": call_id, "function": {"name": "tide", "arguments": '{"port": "Brést"}'}}
    scripted.post(
        "/v1/chat/completions",
        messages=[
            {"role": "system", "content": "You sail."},
            *HELLO,
            {"role": "assistant", "reasoning": "Hmm.", "content": "Let me see.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "06:10"},
            {"role": "user", "content": "Go on."},
            *history[-2:],
        ],
        tools=[CHAT_TOOL],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning_effort="medium",
        max_tokens=500,
        **shared,
    )
    scripted.backend.assert_same_requests()
    assert scripted.backend.prompt.index("Go on.") < scripted.backend.prompt.index("Be brief.")


def test_a_schema_means_what_it_means_in_chat(scripted, client):
    ask(client, output_config={"format": {"type": "json_schema", "schema": TIDE}}, extra_body={"seed": 1})
    wanted = {"type": "json_schema", "json_schema": {"schema": TIDE}}
    scripted.post("/v1/chat/completions", messages=HELLO, response_format=wanted, max_tokens=500, seed=1)
    scripted.backend.assert_same_requests()
    assert scripted.backend.requests[0].sampling.grammar


def test_the_billing_line_does_not_reach_the_prompt(scripted, client):
    for system in (
        "You sail.",
        "x-anthropic-billing-header: cch=1;\nYou sail.",
        [{"type": "text", "text": "x-anthropic-billing-header: cch=2;"}, {"type": "text", "text": "You sail."}],
    ):
        ask(client, system=system, extra_body={"seed": 1})
    scripted.backend.assert_same_requests()
    assert "You sail." in scripted.backend.prompt


def test_a_final_assistants_turn_is_continued(scripted, client):
    ask(client, [*HELLO, {"role": "assistant", "content": "The tide is"}])
    assert scripted.backend.prompt.endswith("assistant\nThe tide is")


def test_what_the_model_cannot_use_is_named_in_the_reply(scripted, client):
    document = {"type": "document", "title": "Almanac", "source": {"type": "text", "data": "Springs."}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [IMAGE], "is_error": True}
    call = {"type": "tool_use", "id": "c", "name": "tide", "input": {}}
    history = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result, document]}]
    message = ask(client, history, tools=[{"type": "web_search_20250305", "name": "web_search"}, TOOL])
    assert [warning.partition(":")[0] for warning in message.warnings] == [
        "messages[2].content[0].content[0]",
        "tools[0]",
    ]
    assert all(text in scripted.backend.prompt for text in ("The call failed.", "Left out", "Almanac\nSprings."))


def test_tokens_are_counted_as_they_would_be_read(scripted, client):
    fields = {"model": "", "messages": HELLO, "system": "You sail.", "tools": [TOOL]}
    ask(client, **fields)
    assert client.messages.count_tokens(**fields).input_tokens == len(scripted.backend.requests[0].prompt_ids)
    assert (
        client.messages.count_tokens(model="", messages=[{"role": "user", "content": "a" * 5000}]).input_tokens > 5000
    )


def test_cached_tokens_are_counted_apart(real):
    with connect(real) as client:
        first, second = (
            ask(client, system="Tides. " * 20, max_tokens=1, stream=stream).usage for stream in (False, True)
        )
    assert second.cache_read_input_tokens > first.input_tokens - 32
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens + first.cache_read_input_tokens


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role: "),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]: is of the type 'image'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            "messages[0].content[0]: has the type 'text'",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "messages[0].content[0]: "),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "prompt is too long: "),
        ({"tools": [{"name": "tide"}]}, "tools[0]: "),
        ({"tools": [TOOL | {"name": "a b"}]}, "tools[0].name: "),
        ({"tool_choice": {"type": "tool", "name": "other"}, "tools": [TOOL]}, "tool_choice: "),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences: "),
        ({"extra_body": {"temperature": -1}}, "temperature: "),
        ({"extra_body": {"n": 2}}, "n: "),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_names_its_own_field(scripted, client, fields, start):
    with pytest.raises(anthropic.BadRequestError) as raised:
        ask(client, **fields)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert raised.value.body["error"]["message"].startswith(start)


def test_other_failures_have_this_apis_types(scripted, client):
    def failure(**fields):
        with pytest.raises(anthropic.APIStatusError) as raised:
            ask(client, **fields)
        return raised.value.status_code, raised.value.body["error"]["type"]

    assert failure(model="other") == (404, "not_found_error")
    scripted.backend.say("", then=Overloaded("full"))
    assert failure(stream=True) == (429, "rate_limit_error")
    scripted.backend.say("Hello", then=Unavailable("down"))
    assert failure() == (503, "overloaded_error")
    assert failure(stream=True) == (200, "overloaded_error")
    assert scripted.http.post("/v1/messages/batches", json={}).json()["error"]["type"] == "not_found_error"


def test_leaving_a_stream_stops_the_work(scripted, client):
    scripted.backend.say("Hello", then="hang")
    with client.messages.stream(model="", max_tokens=500, messages=HELLO) as events:
        next(events.text_stream)
    wait_until(lambda: scripted.backend.num_open == 0)


def test_the_key_may_come_in_either_header(tiny_target):
    with serving_backend(tiny_target, ScriptedBackend(), api_key="sesame") as served:
        for key in ({"api_key": "sesame"}, {"auth_token": "sesame"}):
            with connect(served, **key) as client:
                [model] = client.models.list()
                assert ask(client, model=model.id).content[0].text == "Hello"
                assert (model.type, model.max_input_tokens) == ("model", 1024)
        with connect(served, api_key="wrong") as client, pytest.raises(anthropic.AuthenticationError) as raised:
            ask(client)
        assert raised.value.body["error"]["type"] == "authentication_error"
