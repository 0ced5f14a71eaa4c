"""What surrounds every call: its log line, its count and its trace."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from deployments.api.common import calls
from deployments.api.common.access import Access
from deployments.api.grpc.methods import GrpcApi
from deployments.settings.api import ApiSettings
from specdec_core.errors import Overloaded, Unavailable
from specdec_core.proto import inference_pb2 as pb
from specdec_core.proto.inference_pb2_grpc import InferenceStub
from tests.deployments.api.harness import ScriptedBackend, serving_backend, wait_until

COMPLETIONS = "/v1/completions"
SECRET = "my-secret"
KEYS = {"api_key": "use", "admin_key": "admin", "metrics_key": "metrics"}
TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.texts = []

    def emit(self, record):
        self.texts.append(record.getMessage())

    def of(self, call_id):
        """The one line of a call. It is written after the last byte is sent."""
        wait_until(lambda: any(json.loads(text)["id"] == call_id for text in self.texts))
        (text,) = [text for text in self.texts if json.loads(text)["id"] == call_id]
        assert SECRET not in text and text.isascii() and "\n" not in text
        return json.loads(text)


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, calls.logger.name)
    calls.logger.addHandler(handler := Lines())
    yield handler
    calls.logger.removeHandler(handler)


@pytest.fixture(scope="module")
def guarded_service(tiny_target):
    with serving_backend(tiny_target, ScriptedBackend(), **KEYS) as served:
        yield served


@pytest.fixture
def served(guarded_service):
    guarded_service.forget_calls()
    guarded_service.backend.say(SECRET)
    return guarded_service


def post(served, headers=None, path=COMPLETIONS, **fields):
    return served.http.post(path, json={"prompt": SECRET} | fields, headers={"x-api-key": "use"} | (headers or {}))


def call_grpc(served, method, request, **metadata):
    """The status of the call."""
    with grpc.insecure_channel(served.grpc_address) as channel:
        try:
            replies = getattr(InferenceStub(channel), method)(request, metadata=list(metadata.items()))
            _ = list(replies) if method == "Generate" else replies
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_succeeds_has_one_line_with_its_ids_and_figures(served, lines, stream):
    response = post(served, stream=stream)
    line = lines.of(response.headers["x-request-id"])
    expected = {"api": "http", "route": f"POST {COMPLETIONS}", "status": 200, "outcome": "ok"}
    assert line.items() >= (expected | {"prompt_tokens": len(SECRET), "output_tokens": len(SECRET) + 1}).items()
    assert (line["draft_tokens"], line["accepted_tokens"]) == (10, 6)
    assert f'"{line["reply_id"]}"' in response.text
    assert line["first_token_ms"] <= line["total_ms"]
    assert served.outcomes() == ["ok"]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"top_p": SECRET}, {"status": 400, "outcome": "invalid", "param": "top_p"}),
        ({"headers": {"x-api-key": SECRET}}, {"status": 401, "outcome": "unauthorized"}),
        ({"headers": {"x-api-key": "metrics"}}, {"status": 403, "outcome": "unauthorized"}),
        ({"model": SECRET}, {"status": 404, "outcome": "not_found", "param": "model"}),
        ({"path": "/v1/caf%C3%A9%0Ax"}, {"status": 404, "outcome": "not_found", "route": "POST /v1/café\nx"}),
        ({"path": "/v1/models"}, {"status": 405, "outcome": "invalid"}),
    ],
)
def test_a_refusal_is_logged_and_counted(served, lines, request_, expected):
    assert lines.of(post(served, **request_).headers["x-request-id"]).items() >= expected.items()
    assert served.outcomes() == [expected["outcome"]]


def test_a_refusal_at_admission_is_logged_and_counted(served, lines, monkeypatch):
    monkeypatch.setattr(served.backend, "admit", Mock(side_effect=Overloaded("the queue is full")))
    line = lines.of(post(served).headers["x-request-id"])
    assert (line["status"], line["outcome"], line["cause"]) == (429, "overloaded", "the queue is full")
    assert served.outcomes() == ["overloaded"]


@pytest.mark.parametrize(("error", "outcome"), [(Unavailable("lost"), "unavailable"), (ValueError(SECRET), "error")])
def test_a_stream_that_fails_after_its_200_is_not_ok(served, lines, error, outcome):
    served.backend.say(SECRET, then=error)
    line = lines.of(post(served, stream=True).headers["x-request-id"])
    assert (line["status"], line["outcome"], line["error"]) == (200, outcome, type(error).__name__)
    assert served.outcomes() == [outcome]


@pytest.mark.parametrize(("timeout", "outcome"), [("0.001", "deadline"), ("600", "cancelled"), ("soon", "cancelled")])
def test_a_passed_deadline_is_not_a_cancellation(served, lines, timeout, outcome):
    served.backend.say(SECRET, then="hang")
    headers = {"x-api-key": "use", "x-request-id": "mine", "x-request-timeout-seconds": timeout}
    with served.http.stream("POST", COMPLETIONS, json={"prompt": SECRET, "stream": True}, headers=headers):
        pass
    assert lines.of("mine")["outcome"] == outcome
    wait_until(lambda: served.backend.num_open == 0)
    assert served.outcomes() == [outcome]


def test_polls_are_logged_only_when_refused_and_only_generations_count_as_ok(served, lines):
    for path in ("/health", "/metrics", "/v1/speculation", "/v1/models"):
        assert served.http.get(path, headers={"x-api-key": "admin", "x-request-id": path}).status_code == 200
    served.http.get("/metrics", headers={"x-request-id": "refused"})
    assert (lines.of("/v1/models")["outcome"], lines.of("refused")["outcome"]) == ("ok", "unauthorized")
    assert served.outcomes() == ["unauthorized"]
    assert len(lines.texts) == 2


@pytest.mark.parametrize(
    ("fields", "key", "status", "outcome"),
    [
        ({}, "use", "OK", "ok"),
        ({"top_p": 7}, "use", "INVALID_ARGUMENT", "invalid"),
        ({}, SECRET, "UNAUTHENTICATED", "unauthorized"),
    ],
)
def test_a_grpc_call_is_logged_and_counted(served, lines, fields, key, status, outcome):
    request = pb.GenerateRequest(prompt=SECRET, **fields)
    assert call_grpc(served, "Generate", request, request_id="mine", authorization=f"Bearer {key}") == status
    assert (
        lines.of("mine").items() >= {"api": "grpc", "route": "Generate", "status": status, "outcome": outcome}.items()
    )
    assert served.outcomes() == [outcome]


async def test_a_grpc_refusal_sets_its_status_without_raising():
    context = Mock(peer=lambda: "ipv4:192.0.2.1:4711", invocation_metadata=list, trailing_metadata=list)
    api = GrpcApi()
    api.service = Mock(access=Access(ApiSettings()), calls=calls.CallLog(Mock()))
    assert [reply async for reply in api.Generate(b"not even parsed", context)] == [pb.GenerateReply()]
    assert not (await api.Check(b"", context)).ByteSize()
    assert [call.args for call in context.set_code.mock_calls] == [(grpc.StatusCode.PERMISSION_DENIED,)] * 2


@pytest.fixture
def collector():
    """An OTLP endpoint, and the spans that it has been sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            batch = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            if self.path == "/v1/traces":
                spans.extend(
                    span for each in batch.resource_spans for scope in each.scope_spans for span in scope.spans
                )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_traces_follow_a_traceparent_and_hold_no_text(tiny_target, collector, lines, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url, spans = collector
    parent = f"00-{TRACE_ID}-{PARENT_ID}"
    with serving_backend(tiny_target, ScriptedBackend(), otlp_endpoint=url) as served:
        served.backend.say(SECRET)
        post(served, {"traceparent": f"{parent}-01", "x-request-id": "http"})
        call_grpc(served, "Generate", pb.GenerateRequest(prompt=SECRET), traceparent=f"{parent}-01", request_id="grpc")
        post(served, {"traceparent": f"{parent}-00", "x-request-id": "not sampled"})
        served.backend.say("", then=Unavailable("lost"))
        post(served, {"traceparent": "nonsense", "x-request-id": "failed"})
        trace_ids = {name: lines.of(name)["trace_id"] for name in ("http", "grpc", "not sampled", "failed")}

    assert trace_ids["http"] == trace_ids["grpc"] == TRACE_ID != trace_ids["failed"]
    assert not any(SECRET.encode() in span.SerializeToString() for span in spans)
    served_spans = [span for span in spans if span.parent_span_id.hex() == PARENT_ID]
    assert sorted(span.name for span in served_spans) == ["Generate", f"POST {COMPLETIONS}"]
    for span in served_spans:
        values = {each.key: each.value for each in span.attributes}
        assert (span.trace_id.hex(), values["gen_ai.usage.output_tokens"].int_value) == (TRACE_ID, len(SECRET) + 1)
        queue, prefill, decode = (each for each in spans if each.parent_span_id == span.span_id)
        assert (queue.name, prefill.name, decode.name) == ("queue", "prefill", "decode")
        assert span.start_time_unix_nano <= prefill.end_time_unix_nano == decode.start_time_unix_nano
    (failed,) = [span for span in spans if span.trace_id.hex() == trace_ids["failed"]]
    assert (failed.status.message, failed.parent_span_id) == ("lost", b"")
