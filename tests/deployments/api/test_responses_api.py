"""OpenAI's Responses API, through the `openai` package."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from specdec_core.errors import Unavailable
from tests.deployments.api.harness import TIDE, TIDE_CALL

HELLO = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "tide", "description": "High water.", "parameters": TIDE}
TOOL = {"type": "function", **FUNCTION}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def client(scripted_service):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{scripted_service.url}/v1", api_key="unused", max_retries=0, http_client=http
    ) as client:
        yield client


def ask(client, input="Hi", *, stream=False, **fields):
    if not stream:
        return client.responses.create(model="", input=input, **fields)
    with client.responses.stream(model="", input=input, **fields) as events:
        return list(events)[-1].response


@pytest.mark.parametrize("per_round", [1, 7, 1000])
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_come_as_items(scripted, client, stream, per_round):
    scripted.backend.say(f"<think>Hmm.</think>Let me see.{TIDE_CALL}{TIDE_CALL}", per_round=per_round)
    response = ask(client, tools=[TOOL], stream=stream)
    reasoning, _, first, second = response.output
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (reasoning.content[0].text, response.output_text, response.status) == ("Hmm.", "Let me see.", "completed")
    assert (first.name, first.arguments) == ("tide", '{"port": "Brést"}') and first.call_id != second.call_id
    usage = response.usage
    assert usage.input_tokens == len(scripted.backend.requests[0].prompt_ids)
    assert usage.output_tokens == len(scripted.backend.token_ids) > usage.output_tokens_details.reasoning_tokens > 0


def test_events_have_the_packages_own_types_in_order(scripted):
    custom_call = '<tool_call>{"name": "patch", "arguments": {"input": "+a"}}</tool_call>'
    scripted.backend.say(f"<think>Hmm.</think>So.{TIDE_CALL}{custom_call}", per_round=1000)
    body = {"input": "Hi", "tools": [TOOL, PATCH]}
    Response.model_validate(scripted.post("/v1/responses", **body))
    events = [EVENT.validate_python(event) for event in scripted.events("/v1/responses", **body)]

    def item(*steps):
        return ["output_item.added", *steps, "output_item.done"]

    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert events[0].response.output == []
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert all(event.item_id == output[event.output_index].id for event in events if hasattr(event, "item_id"))


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_cut_off_is_incomplete(scripted, client, stream):
    response = ask(client, max_output_tokens=2, stream=stream)
    assert (response.output_text, response.status, response.output[0].status) == ("He", "incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_history_means_what_it_means_in_chat(scripted, client):
    scripted.backend.say(f"<think>Hmm.</think>Let me see.{TIDE_CALL}")
    first = ask(client, tools=[TOOL])
    call_id = first.output[-1].call_id
    history = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        *first.output,
        {"type": "function_call_output", "call_id": call_id, "output": "06:10"},
        {"role": "developer", "content": "Be brief."},
    ]
    shared = {"temperature": 0.5, "top_p": 0.9, "parallel_tool_calls": False}
    extras = {"seed": 7, "speculation": {"depth": 2}}
    scripted.backend.say("Hello")
    ask(
        client,
        history,
        instructions="You sail.",
        tools=[TOOL],
        tool_choice={"type": "function", "name": "tide"},
        reasoning={"effort": "low", "summary": "auto"},
        max_output_tokens=99,
        store=False,
        include=["reasoning.encrypted_content"],
        text={"verbosity": "low"},
        extra_body=extras,
        **shared,
    )
    call = {"id": call_id, "function": {"name": "tide", "arguments": '{"port": "Brést"}'}}
    scripted.post(
        "/v1/chat/completions",
        messages=[
            {"role": "system", "content": "You sail."},
            *HELLO,
            {"role": "assistant", "reasoning": "Hmm.", "content": "Let me see.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "06:10"},
            history[-1],
        ],
        tools=[{"type": "function", "function": FUNCTION}],
        tool_choice={"type": "function", "function": {"name": "tide"}},
        reasoning_effort="low",
        max_tokens=99,
        **shared | extras,
    )
    scripted.backend.assert_same_requests()


def test_custom_and_namespaced_tools_go_there_and_back(scripted, client):
    tools = [{"type": "namespace", "name": "sea", "description": "The sea.", "tools": [TOOL]}, PATCH]
    calls = [
        TIDE_CALL.replace("tide", "sea.tide"),
        '<tool_call>{"name": "patch", "arguments": {"input": "+a\\n"}}</tool_call>',
    ]
    scripted.backend.say("".join(calls))
    function, custom = ask(client, tools=tools).output
    assert (function.namespace, function.name, custom.type, custom.input) == ("sea", "tide", "custom_tool_call", "+a\n")
    assert "The sea." in scripted.backend.prompt and "[+-].*" in scripted.backend.prompt
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Patched."}
    ask(client, [*HELLO, function, custom, result])
    assert all(text in scripted.backend.prompt for text in ('"sea.tide"', '{"input": "+a\\n"}', "Patched."))


def test_only_an_allowed_tool_is_called(scripted, client):
    scripted.backend.say(TIDE_CALL)
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    assert [item.type for item in ask(client, tools=[TOOL, PATCH], tool_choice=choice).output] == ["message"]


def test_a_hosted_tool_is_left_out_and_named(scripted, client):
    response = ask(client, tools=[{"type": "web_search"}, TOOL])
    assert response.output_text == "Hello" and "High water." in scripted.backend.prompt
    assert [warning.partition(":")[0] for warning in response.warnings] == ["tools[0]"]


def test_a_pydantic_model_is_enforced_and_parsed(scripted, client):
    class Tide(BaseModel):
        port: str

    scripted.backend.say('{"port": "Brest"}')
    assert client.responses.parse(model="", input="Hi", text_format=Tide).output_parsed == Tide(port="Brest")
    assert '"port"' in scripted.backend.requests[0].sampling.grammar


def test_log_probabilities_are_those_of_chat(real):
    shared = {"top_logprobs": 2, "temperature": 0, "ignore_eos": True}
    chat = real.post("/v1/chat/completions", messages=HELLO, logprobs=True, max_tokens=6, **shared)
    [message] = real.post("/v1/responses", input="Hi", max_output_tokens=6, **shared)["output"]
    ours, chats = message["content"][0]["logprobs"], chat["choices"][0]["logprobs"]["content"]
    assert [each["logprob"] for each in ours] == pytest.approx([each["logprob"] for each in chats], abs=1e-4)
    assert [len(each["top_logprobs"]) for each in ours] == [2] * 6


def test_tokens_are_counted_as_they_would_be_read(scripted, client):
    fields = {"input": "Hi", "instructions": "You sail.", "tools": [TOOL]}
    assert client.responses.input_tokens.count(**fields).input_tokens == ask(client, **fields).usage.input_tokens


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user"}]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "input[0].content[0]"),
        ({"input": [*HELLO, {"type": "function_call_output", "call_id": "c", "output": 5}]}, "input[1].output"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"max_output_tokens": -5}, "max_output_tokens"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tools[0]"),
        ({"extra_body": {"temprature": 1}}, "temprature"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_names_its_own_field(scripted, client, fields, field):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(client, **fields)
    assert raised.value.param == field


def test_too_long_an_input_has_the_usual_code(scripted, client):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(client, "word " * 9000, stream=True)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def test_a_failure_in_a_stream_raises_and_fails_the_response(scripted, client):
    scripted.backend.say("Hello", then=Unavailable("down"))
    with pytest.raises(openai.APIError, match="down"):
        ask(client, stream=True)
    error, failed = map(EVENT.validate_python, scripted.events("/v1/responses", input="Hi")[-2:])
    assert (error.type, failed.type, failed.response.error.message) == ("error", "response.failed", "down")
