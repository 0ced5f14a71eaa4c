"""Clients that disconnect, stop reading or find the queue full, against real models."""

import contextlib
import json
import socket

import pytest

from specdec_core.settings import BatchSettings
from tests.deployments.api.harness import serving, wait_until

LONG = {"prompt": "x", "max_tokens": 1000, "ignore_eos": True, "speculation": {"depth": 2}}


@pytest.fixture(scope="module")
def narrow(tiny_target, tiny_draft):
    """One sequence runs and one waits, and a long prompt takes many forwards."""
    batch = BatchSettings(max_sequences=1, max_queued=1, prefill_chunk=1)
    with serving(tiny_target, tiny_draft, batch=batch, api_key="sesame") as served:
        served.http.headers["Authorization"] = "Bearer sesame"
        yield served


@pytest.fixture
def served(narrow):
    narrow.forget_calls()
    wait_until(lambda: is_empty(narrow))
    return narrow


@contextlib.contextmanager
def unread_request(served, **body):
    content = json.dumps(body)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", served.http.base_url.port))
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\n"
        connection.sendall(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        yield


def is_empty(served):
    target, draft = served.backend.worker.snapshot(), served.backend.draft.snapshot()
    return not (target.num_running or target.num_queued or target.kv.num_live_pages or draft.kv.num_live_pages)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("change", [{}, {"prompt": "x" * 1000, "max_tokens": 24}], ids=["decode", "prefill"])
def test_a_disconnect_frees_both_models(served, stream, change):
    with unread_request(served, **LONG | change, stream=stream, cache_salt=str(stream)):
        wait_until(
            lambda: served.backend.worker.snapshot().num_running and served.backend.draft.snapshot().num_sequences
        )
    assert served.outcomes() == ["cancelled"]
    wait_until(lambda: is_empty(served))


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_disconnect_gives_up_its_place(served, stream):
    snapshot = served.backend.worker.snapshot
    with unread_request(served, **LONG):
        wait_until(lambda: snapshot().num_running)
        with unread_request(served, **LONG, stream=stream):
            wait_until(lambda: snapshot().num_queued)
            response = served.http.post("/v1/completions", json=LONG | {"stream": stream})
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        wait_until(lambda: not snapshot().num_queued and len(served.backend.finished) >= 2)
        assert [finished.outcome for finished in served.backend.finished] == ["overloaded", "cancelled"]


def test_a_client_that_stops_reading_holds_no_place_and_no_memory(served):
    with unread_request(served, **LONG | {"max_tokens": 150}, stream=True, logprobs=20):
        wait_until(lambda: served.backend.worker.snapshot().num_running)
        assert served.post("/v1/completions", **LONG | {"max_tokens": 5})["usage"]["completion_tokens"] == 5
        wait_until(lambda: is_empty(served))
