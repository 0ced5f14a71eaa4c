"""What a caller plainly meant is done, and nothing that it sent is lost without a word."""

import json
import shutil

import pytest

from deployments.api.common.model import ServedModel
from deployments.api.common.request import HttpRequest
from deployments.api.openai.routes import TokenizeRequest
from specdec_core.client import Client
from specdec_core.errors import ContextOverflow, InvalidRequest
from specdec_core.frontend.wire import read_request
from specdec_core.proto.inference_pb2 import GenerateRequest
from specdec_core.settings import ModelSettings
from tests.deployments.api.harness import TIDE, ScriptedBackend, serving_backend

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {CHAT: {"messages": HI}, MESSAGES: {"messages": HI}, RESPONSES: {"input": HI}}
THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}


def refusal(served, path, **body):
    response = served.http.post(path, json=body)
    assert response.status_code == 400 and not served.backend.requests, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"format": TIDE}, {"json_schema": TIDE}),
        ({"guided_json": json.dumps(TIDE)}, {"structured_outputs": {"json": TIDE}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ({"grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"grammar": "", "format": "", "keep_alive": "5m"}, {}),
        ({"num_predict": 3}, {"max_tokens": 3}),
        ({"n_predict": 3.0, "repeat_penalty": 1.1}, {"max_tokens": 3, "repetition_penalty": 1.1}),
        ({"options": {"num_predict": 3.0, "top_k": 2, "num_ctx": 4096}}, {"max_tokens": 3, "top_k": 2}),
    ],
    ids=lambda fields: "+".join(fields),
)
@pytest.mark.parametrize("path", BODIES)
def test_another_servers_name_for_an_option_is_honoured(scripted, path, theirs, ours):
    assert "warnings" not in scripted.post(path, **BODIES[path], **theirs, seed=1)
    scripted.post(CHAT, messages=HI, **ours, seed=1)
    scripted.backend.assert_same_requests()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"think": False}, THINKING_OFF),
        ({"enable_thinking": False}, THINKING_OFF),
        ({"thinking": {"type": "disabled"}}, THINKING_OFF),
        ({"reasoning": {"effort": "high", "enabled": False}}, THINKING_OFF),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
    ],
)
def test_every_switch_for_reasoning_is_honoured(theirs, ours):
    assert HttpRequest.parse({"messages": HI} | theirs) == HttpRequest.parse({"messages": HI} | ours)
    assert TokenizeRequest.parse({"messages": HI} | theirs) == TokenizeRequest.parse({"messages": HI} | ours)


@pytest.mark.parametrize(
    ("fields", "unread"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, ["thinking.budget_tokens"]),
        ({"reasoning": {"effort": "low", "max_tokens": 9, "summary": None}}, ["reasoning.max_tokens"]),
        ({"reasoning": {"enabled": True, "exclude": True}}, ["reasoning.exclude"]),
    ],
)
def test_what_else_a_switch_for_reasoning_asks_is_named_in_a_warning(scripted, fields, unread):
    assert scripted.post(CHAT, messages=HI, **fields)["warnings"] == [f"{name}: not applied" for name in unread]


@pytest.mark.parametrize(
    "fields",
    [
        {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
        {"compaction": {"type": "summarize"}},
        {"format": "yaml"},
        {"think": 3},
        {"mirostat": 2},
        {"allowed_tools": []},
        {"num_predict": 3, "max_tokens": 4},
    ],
    ids=lambda fields: next(iter(fields)),
)
@pytest.mark.parametrize("path", BODIES)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(scripted, path, fields):
    assert refusal(scripted, path, **BODIES[path], **fields).startswith(next(iter(fields)))


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_field_is_named_in_a_warning(scripted, path):
    reply = scripted.post(path, **BODIES[path], options={"flavour": 1}, warnings=["forged"])
    assert reply["warnings"] == ["flavour: ignored, since this service has no such option"]


@pytest.mark.parametrize("path", BODIES)
def test_a_hosted_tool_alone_is_refused_by_name(scripted, path):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    message = refusal(scripted, path, **BODIES[path], tools=tools)
    assert message.startswith("tools[0]") and "web_search_20250305" in message


@pytest.mark.parametrize(
    ("path", "field", "turn"),
    [
        (CHAT, "messages", {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}),
        (CHAT, "messages", {"role": "user", "content": "See", "images": ["AAAA"]}),
        (MESSAGES, "messages", {"role": "user", "content": [{"type": "image", "source": {}}]}),
        (MESSAGES, "messages", {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s"}]}),
        (RESPONSES, "input", {"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}),
        (RESPONSES, "input", {"type": "tool_search_call", "arguments": {}}),
    ],
)
def test_what_the_model_cannot_read_is_refused_when_new_and_left_out_of_a_history(scripted, path, field, turn):
    assert "reads only text" in refusal(scripted, path, **{field: [*HI, turn]})
    [warning] = scripted.post(path, **{field: [*HI, turn, *HI]})["warnings"]
    assert warning.startswith(f"{field}[1]") and "[Left out" in scripted.backend.prompt


def test_the_client_warns_of_an_image_that_it_left_out(scripted):
    with Client(scripted.grpc_address) as client:
        [warning] = client.generate([{"role": "user", "content": [{"type": "image_url"}]}, *HI]).warnings
    assert "image_url" in warning and "[Left out" in scripted.backend.prompt


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions_and_the_question(scripted):
    steps = [
        item
        for i in range(20)
        for item in (
            {"type": "function_call", "call_id": f"c{i}", "name": "tide", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{i}", "output": f"result {i}."},
        )
    ]
    body = {"instructions": "You sail.", "input": [*HI, {"role": "user", "content": "When?"}, *steps]}
    assert "maximum context length" in refusal(scripted, RESPONSES, **body)
    reply = scripted.post(RESPONSES, **body, truncation="auto", max_output_tokens=100)
    prompt = scripted.backend.prompt
    assert all(text in prompt for text in ("You sail.", "When?", "result 19.")) and "result 0." not in prompt
    assert prompt.count("<tool_call>") == prompt.count("<tool_response>")
    assert 800 < reply["usage"]["input_tokens"] <= 924 and reply["warnings"][0].startswith("truncation")
    assert "warnings" not in scripted.post(RESPONSES, input="Hi", truncation="auto")


def test_the_client_raises_a_full_context_as_such(scripted):
    with Client(scripted.grpc_address) as client, pytest.raises(ContextOverflow) as raised:
        client.generate("a" * 2000)
    assert (raised.value.num_tokens, raised.value.limit, raised.value.field) == (2000, 1024, "prompt")


def test_what_takes_much_memory_is_refused_before_the_work(scripted):
    assert "limit of 1048576" in refusal(scripted, "/tokenize", prompt="a" * (2**20 + 1))
    assert "limit of 262144" in refusal(scripted, "/detokenize", tokens=[5] * (2**18 + 1))
    assert "limit of 2097152" in refusal(scripted, "/v1/completions", prompt="a" * 999, echo=True, logprobs=20, n=128)
    namespace = {"type": "namespace", "name": "n" * 2**20, "tools": [{"type": "function", "name": "f"}] * 10**4}
    assert "short names" in refusal(scripted, RESPONSES, input="Hi", tools=[namespace])
    with pytest.raises(InvalidRequest, match="limit of 100000"):
        read_request(GenerateRequest(messages=[{"tool_calls": [{}] * 100_001}]))


def test_http_samples_as_the_checkpoint_advises_and_grpc_is_greedy(tiny_target, tmp_path):
    folder = shutil.copytree(tiny_target, tmp_path / "model")
    advice = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 7, "repetition_penalty": 1.1}
    (folder / "generation_config.json").write_text(json.dumps(advice))
    with serving_backend(str(folder), ScriptedBackend()) as served, Client(served.grpc_address) as client:
        for path, body in BODIES.items():
            served.post(path, **body)
        served.post(CHAT, messages=HI, top_k=5)
        served.post(CHAT, messages=HI, temperature=0)
        client.generate(HI)
        samplings = [request.sampling for request in served.backend.requests]
    assert [(each.temperature, each.top_k, each.top_p, each.repetition_penalty) for each in samplings] == [
        *[(0.6, 20, 1, 1.1)] * 3,
        (0.6, 5, 1, 1.1),
        (0, 20, 1, 1),
        (0, 0, 1, 1),
    ]


def test_a_chat_template_from_a_file_takes_the_models_place(tiny_target, tmp_path):
    (file := tmp_path / "chat.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    model = ServedModel(ModelSettings(model=tiny_target, chat_template=str(file)))
    assert model.detokenize(model.tokenize(HttpRequest.parse({"messages": HI})), None) == "[Hi]"


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/v1/embeddings", "no embeddings"), ("/api/chat", "Ollama"), ("/chat/completions", "/v1"), ("/odd", "/docs")],
)
def test_a_404_says_which_route_is_missing_and_why(scripted, path, cause):
    response = scripted.http.post(path, json={})
    route, _, reason = response.json()["error"]["message"].partition(": ")
    assert (response.status_code, route) == (404, f"there is no route POST {path}") and cause in reason


@pytest.mark.parametrize(("admin_key", "is_named"), [("the-only-key", False), ("the-admins-key", True)])
def test_an_operator_is_a_second_caller_only_with_a_key_of_its_own(tiny_target, admin_key, is_named):
    with serving_backend(tiny_target, ScriptedBackend(), api_key="the-only-key", admin_key=admin_key) as served:
        served.http.post(CHAT, json={"messages": HI}, headers={"x-api-key": admin_key}).raise_for_status()
        assert bool(served.backend.requests[0].caller) == is_named
