"""Bad input, and failures behind the gateway."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from deployments.api.common import limits
from specdec_core.errors import InvalidRequest, Overloaded, Unavailable
from specdec_core.frontend.limits import MAX_SCHEMA_BYTES
from tests.deployments.api.harness import wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
JSON = {"Content-Type": "application/json"}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


def tool(name="f", **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def refusal(served, path, content, status=400):
    response = served.http.post(path, content=content, headers=JSON)
    assert response.status_code == status, response.text
    assert not served.backend.requests
    return response.json()["error"]


@pytest.mark.parametrize(
    ("change", "field", "cause"),
    [
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": 3}, "prompt", "text"),
        ({"prompt": [1, "a"]}, "prompt", "token ids"),
        ({"prompt": [True]}, "prompt", "token ids"),
        ({"prompt": [259]}, "prompt", "0 to 258"),
        ({"prompt": [-1]}, "prompt", "vocabulary"),
        ({"prompt": [10**30]}, "prompt", "vocabulary"),
        ({"prompt": "a" * 1024}, "prompt", "1024"),
        ({"prompt": "a" * 10**6}, "prompt", "1024"),
        ({"prompt": ["a"] * 3, "n": 100}, "n", "256"),
        ({"max_tokens": -2}, "max_tokens", "-1"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_tokens": "5"}, "max_tokens", "integer"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "at most 2"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"temperature": 10**400}, "temperature", "number"),
        ({"temperature": -1}, "temperature", "0"),
        ({"top_p": 1.5}, "top_p", "1"),
        ({"seed": 2**64}, "seed", "less than"),
        ({"n": 129}, "n", "128"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"stop": "a" * 1025}, "stop[0]", "1024"),
        ({"stop_token_ids": [999]}, "stop_token_ids", "vocabulary"),
        ({"logit_bias": {"999": 1}}, "logit_bias", "vocabulary"),
        ({"logit_bias": {"a": 1}}, "logit_bias.a", "pattern"),
        ({"logit_bias": {"\ud800": 1}}, "logit_bias.\ufffd", "pattern"),
        ({"speculation": {"depth": -1}}, "speculation.depth", "0"),
        ({"speculation": {"drafters": ["oracle"]}}, "speculation.drafters[0]", "ngram"),
        ({"speculation": {"dept": 1}}, "speculation.dept", "not permitted"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs"),
        (schema({"type": "nope"}), "response_format", "nope"),
        (schema({"const": "a" * MAX_SCHEMA_BYTES}), "response_format", str(MAX_SCHEMA_BYTES)),
        (schema(nested(100)), "response_format", "64"),
        ({"best_of": 2}, "best_of", "not supported"),
        ({"tools": [tool()]}, "tools", "not supported"),
        ({"temprature": 0}, "temprature", "temperature"),
    ],
    ids=lambda value: str(value)[:30].encode(errors="replace").decode(),
)
def test_a_bad_completion_names_its_field_and_cause(scripted, change, field, cause):
    error = refusal(scripted, COMPLETIONS, json.dumps({"prompt": "x", "stream": True} | change))
    assert error["param"] == field
    assert error["message"].startswith(field)
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool()], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [tool(), tool()]}, "tools"),
        ({"tools": [tool('f"')]}, "tools[0].function.name"),
        ({"tools": [tool(properties=3)], "tool_choice": "required"}, "tools.f.parameters"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        ({"echo": True}, "echo"),
    ],
)
def test_a_bad_chat_names_its_field(scripted, change, field):
    assert refusal(scripted, CHAT, json.dumps({"messages": HELLO} | change))["param"] == field


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b'"\xff"', b"[" * 10**5, b"1" * 10**4], ids=lambda content: content[:4]
)
def test_a_body_that_is_no_json_object(scripted, content):
    assert refusal(scripted, COMPLETIONS, content)["param"] == "body"


def test_a_body_over_the_limit(scripted):
    pieces = (b" " * 2**20 for _ in range(9))  # with no Content-Length
    assert str(limits.MAX_BODY_BYTES) in refusal(scripted, COMPLETIONS, pieces, 413)["message"]


def test_a_form_cannot_change_settings(scripted):
    response = scripted.http.post("/v1/speculation", content='{"policy": "fixed"}')
    assert response.json()["error"]["param"] == "Content-Type"


def test_options_at_their_neutral_value_pass(scripted):
    reply = scripted.post(COMPLETIONS, prompt="x", best_of=1, suffix=None, length_penalty=1.0, stop="", top_k=-1)
    assert reply["choices"][0]["text"] == "Hello"


def test_an_unknown_model_or_route_is_404(scripted):
    assert refusal(scripted, CHAT, json.dumps({"model": "other", "messages": HELLO}), 404)["code"] == "model_not_found"
    assert scripted.http.get("/v1/models/other").status_code == 404
    assert refusal(scripted, "/v1/embeddings", "{}", 404)["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status", "outcome"),
    [
        (Overloaded("full"), 429, "overloaded"),
        (Unavailable("down"), 503, "unavailable"),
        (InvalidRequest("too long"), 400, "invalid"),
        (RuntimeError("a secret"), 500, "error"),
    ],
)
def test_a_refusal_before_the_first_token_keeps_its_status(scripted, stream, error, status, outcome):
    scripted.backend.say("", then=error)
    response = scripted.http.post(CHAT, json={"messages": HELLO, "stream": stream, "n": 2})
    assert response.status_code == status
    assert ("Retry-After" in response.headers) == (status in (429, 503))
    assert "secret" not in response.text
    assert scripted.outcomes() == [outcome]


@pytest.mark.parametrize("then", [Unavailable("down"), "vanish"])
def test_a_stream_that_breaks_never_looks_whole(scripted, then):
    scripted.backend.say("Hello", then=then)
    events = scripted.http.post(COMPLETIONS, json={"prompt": "x", "stream": True}).text.strip().split("\n\n")
    assert json.loads(events[-1].removeprefix("data: "))["error"]["code"] == "unavailable"
    assert scripted.http.post(COMPLETIONS, json={"prompt": "x"}).status_code == 503


def test_a_stop_string_ends_the_sequence_behind_it(scripted):
    scripted.backend.say("one. two", then="hang")
    assert scripted.post(COMPLETIONS, prompt="x", stop=".")["choices"][0]["text"] == "one"
    wait_until(lambda: scripted.backend.num_open == 0)


def test_a_request_that_is_slow_to_prepare_holds_up_no_other(scripted, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    def slow_grammar(*_):
        has_begun.set()
        may_end.wait(60)

    monkeypatch.setattr("specdec_core.text.grammar.GrammarBuilder.add_answer", slow_grammar)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(scripted.post, COMPLETIONS, prompt="x", **schema({}))
        has_begun.wait(60)
        assert scripted.post(COMPLETIONS, prompt="x")["choices"][0]["text"] == "Hello"
        assert not slow.done()
        may_end.set()


def test_health_follows_the_backend(scripted):
    scripted.backend.ready = False
    assert scripted.http.get("/health").status_code == 503


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/tokenize", "/detokenize", "/v1/speculation"])
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(scripted, path, mode):
    operation = schemathesis.openapi.from_dict(scripted.http.get("/openapi.json").json())[path]["POST"]

    @settings(max_examples=15, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        response = case.call(base_url=scripted.url)
        assert response.status_code < 500, response.text

    check()
