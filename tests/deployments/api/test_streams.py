"""A stream is never silent: it has signs of life before its first token, and a call's arguments as they are written."""

import asyncio
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.api.common import service, streaming
from specdec_core.client import Client
from specdec_core.request import SequenceUpdate
from tests.deployments.api.harness import TIDE

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": HI, "tools": [{"type": "function", "function": {"name": "tide", "parameters": TIDE}}]},
    MESSAGES: {"messages": HI, "tools": [{"name": "tide", "input_schema": TIDE}]},
    RESPONSES: {"input": HI, "tools": [{"type": "function", "name": "tide", "parameters": TIDE}]},
}
SIGNS_OF_LIFE = {CHAT: ": waiting", MESSAGES: "event: ping", RESPONSES: "event: response.in_progress"}


def call(**arguments):
    return f"<tool_call>{json.dumps({'name': 'tide', 'arguments': arguments})}</tool_call>"


def argument_pieces(served, path, **fields):
    """The pieces of each call's arguments, in the order of the calls."""
    calls = {}
    if path == "grpc":
        with Client(served.grpc_address) as client:
            replies = client.stream(HI, tools=BODIES[CHAT]["tools"], **fields)
            pieces = [(each.index, each.arguments_json) for reply in replies for each in reply.tool_call_deltas]
    elif path == CHAT:
        deltas = [chunk["choices"][0]["delta"] for chunk in served.chunks(path, **BODIES[path] | fields)]
        pieces = [(c["index"], c["function"]["arguments"]) for delta in deltas for c in delta.get("tool_calls", ())]
    elif path == MESSAGES:
        events = served.events(path, **BODIES[path] | fields)
        pieces = [(e["index"], e["delta"]["partial_json"]) for e in events if "partial_json" in e.get("delta", ())]
    else:
        events = served.events(path, **BODIES[path] | fields)
        pieces = [(e["item_id"], e["delta"]) for e in events if e["type"].endswith(("arguments.delta", "input.delta"))]
    for index, piece in pieces:
        calls.setdefault(index, []).append(piece)
    return list(calls.values())


@pytest.mark.parametrize("path", [*BODIES, "grpc"])
def test_the_deltas_join_to_the_whole_calls_however_rounds_split_them(scripted, path):
    @settings(max_examples=8)
    @given(st.lists(st.text('a "\\\né🦊<', max_size=12), min_size=1, max_size=2), st.integers(3, 90))
    def check(ports, per_round):
        scripted.backend.say("So.".join(call(port=port) for port in ports), per_round=per_round)
        streamed = ["".join(pieces) for pieces in argument_pieces(scripted, path)]
        assert [json.loads(each) for each in streamed] == [{"port": port} for port in ports]
        whole = scripted.post(CHAT, **BODIES[CHAT])["choices"][0]["message"]["tool_calls"]
        assert streamed == [each["function"]["arguments"] for each in whole]

    check()
    scripted.backend.say(call(port="a" * 60), per_round=10)
    assert len(argument_pieces(scripted, path)[0]) >= 6


@pytest.mark.parametrize("per_round", [1, 5])
def test_a_custom_tools_input_streams_as_plain_text(scripted, per_round):
    patch = '+a "b"\n-\\ é🦊' * 3
    scripted.backend.say(call(input=patch), per_round=per_round)
    [pieces] = argument_pieces(scripted, RESPONSES, tools=[{"type": "custom", "name": "tide"}])
    assert "".join(pieces) == patch and len(pieces) > 6


@pytest.mark.parametrize("after", ["", call(port="Oslo")], ids=["alone", "before a good one"])
@pytest.mark.parametrize(("rest", "fields"), [("oops}}</tool_call>", {}), ('"</think>', {"stop": ["</think>"]})])
def test_a_streamed_call_that_breaks_off_is_never_shown_as_one_to_run(scripted, rest, fields, after):
    scripted.backend.say(
        '<tool_call>{"name": "tide", "arguments": {"port": "Oslo", "day": ' + rest + after, per_round=3
    )
    events = scripted.events(MESSAGES, **BODIES[MESSAGES], **fields)
    assert events[-1]["type"] == "error" and "must not be run" in events[-1]["error"]["message"]
    assert "content_block_stop" not in [each["type"] for each in events]
    first, *_ = scripted.events(RESPONSES, **BODIES[RESPONSES], **fields)[-1]["response"]["output"]
    assert (first["type"], first["status"]) == ("function_call", "incomplete")
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(argument_pieces(scripted, CHAT, **fields)[0]))


def test_a_call_that_is_cut_shows_no_markup_and_the_finish_reason_says_so(scripted):
    scripted.backend.say(call(port="a" * 60))
    chat = scripted.post(CHAT, **BODIES[CHAT], max_tokens=70, tool_choice={"function": {"name": "tide"}})
    assert chat["choices"][0]["message"] == {"role": "assistant", "content": ""}
    assert chat["choices"][0]["finish_reason"] == "length" and "tide" in chat["warnings"][0]
    message = scripted.post(MESSAGES, **BODIES[MESSAGES], max_tokens=70)
    assert (message["content"], message["stop_reason"]) == ([{"type": "text", "text": ""}], "max_tokens")

    events = scripted.events(MESSAGES, **BODIES[MESSAGES], max_tokens=70)
    assert [each["type"] for each in events[-3:]] == ["content_block_stop", "message_delta", "message_stop"]
    response = scripted.events(RESPONSES, **BODIES[RESPONSES], max_output_tokens=70)[-1]["response"]
    assert [(item["type"], item["status"]) for item in response["output"]] == [("function_call", "incomplete")]
    assert response["status"] == "incomplete" and "<tool_call>" not in json.dumps([events, response])


@pytest.mark.parametrize("path", BODIES)
def test_headers_and_signs_of_life_come_before_the_first_token(scripted, monkeypatch, path):
    for module, name in ((service, "REFUSAL_WAIT_S"), (service, "HEARTBEAT_S"), (streaming, "HEARTBEAT_S")):
        monkeypatch.setattr(module, name, 0.01)
    prefilled, generate = threading.Event(), scripted.backend.generate

    async def slow_prefill(request):
        await asyncio.to_thread(prefilled.wait, 60)
        async for update in generate(request):
            yield update

    monkeypatch.setattr(scripted.backend, "generate", slow_prefill)
    with scripted.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        lines, num_signs = response.iter_lines(), 0
        while num_signs < 3:
            num_signs += next(lines) == SIGNS_OF_LIFE[path]
        assert not scripted.backend.requests
        prefilled.set()
        assert "Hel" in "".join(lines)


def test_the_prefills_progress_reaches_the_caller_and_is_no_token(scripted, monkeypatch):
    generate = scripted.backend.generate

    async def reporting(request):
        if request.report_progress:
            yield SequenceUpdate(sequence_id=request.sequence_id, num_prefilled_tokens=2)
        async for update in generate(request):
            yield update

    monkeypatch.setattr(scripted.backend, "generate", reporting)
    with Client(scripted.grpc_address) as client:
        first, *others = client.stream("Tide", return_progress=True)
        assert (first.prompt_progress.processed, first.prompt_progress.total, first.text) == (2, 4, "")
        assert not any(each.HasField("prompt_progress") for each in others)
    first, *_, last = scripted.chunks("/v1/completions", prompt="Tide", return_progress=True)
    assert (first["prompt_progress"], first["choices"]) == ({"processed": 2, "total": 4}, [])
    assert last["metrics"]["speculative_decoding"]["num_rounds"] == 2
