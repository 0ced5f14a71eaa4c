import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from deployments.cli import status
from specdec_core.errors import SpecdecError
from tests.specdec_core.control.simulation import Target, World


@pytest.fixture(scope="module")
def document():
    target = Target.start(World(), name="[bold]one:smile:")
    target.run(World(), 5)
    replica = {"role": "target", "id": "[/one]", "model": "tiny", "num_sequences": 1, "num_queued": 0}
    replica["experts"] = {"num_hits": 3, "num_misses": 1, "bytes_read": 4096, "bytes_held": 10, "budget_bytes": 20}
    return {"settings": {"policy": "auto"}, "replicas": [replica], **target.coordinator.status()}


@pytest.fixture(scope="module")
def url(document):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_ours = self.path == "/v1/speculation"
            self.send_response(200 if self.headers["Authorization"] == "Bearer key" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode() if is_ours else b"<html>")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_it_shows_costs_acceptance_speeds_probes_and_the_reason(url, document, monkeypatch, capsys):
    monkeypatch.setenv("SPECDEC_API_KEY", "key")
    monkeypatch.setenv("COLUMNS", "80")
    status.command(f"http://{url}/v1/")
    shown, (pair,) = " ".join(capsys.readouterr().out.split()), document["pairs"]
    model = pair["drafters"]["model"]
    assert pair["reason"] in shown
    assert "{num_accepted} of {num_drafted} guesses were accepted".format(**pair["recent"]) in shown
    assert f"16: {pair['cost_by_width'][15]['verify_ms']:.1f}" in shown
    assert f"by position {model['acceptance_by_position'][0]:.0%}" in shown
    assert f"by depth {model['tokens_per_s_by_depth'][0]:.1f}" in shown
    assert "probe interval 1 s" in shown
    assert "[bold]one:smile:" in shown
    assert "Experts of [/one]: 75% found in memory" in shown


def test_json_is_the_services_own_answer(url, document, monkeypatch, capsys):
    monkeypatch.setenv("SPECDEC_API_KEY", "key")
    status.command(url, as_json=True)
    assert json.loads(capsys.readouterr().out) == document


def test_each_failure_names_its_cause(url, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address, key, message in [
            (url, None, "SPECDEC_API_KEY"),
            (f"{url}/elsewhere", "key", "does not answer as a specdec service"),
            (f"127.0.0.1:{closed.getsockname()[1]}", None, "is `specdec serve` running"),
            ("127.0.0.1:port", None, "--server should look like"),
        ]:
            monkeypatch.setenv("SPECDEC_API_KEY", key or "")
            with pytest.raises(SpecdecError, match=message):
                status.command(address)


def test_a_draft_that_cannot_be_reached_is_named_with_the_cause(document):
    link = {"state": "refused", "address": "spare:9100", "detail": "the link's token is wrong"}
    shown = [str(part) for part in status.render(document | {"replicas": [document["replicas"][0] | {"link": link}]})]
    assert any("the draft at spare:9100 refuses this target (the link's token is wrong)" in line for line in shown)
