"""The embedded runtime, and the commands that call it, on tiny models."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest

from deployments.cli import chat, generate, status
from deployments.local.run import run_service
from deployments.settings.config import load_config
from specdec_core.client import Client
from specdec_core.engine.worker import TargetWorker
from specdec_core.errors import ModelError, Unavailable
from tests import tiny
from tests.deployments.api.harness import wait_until
from tests.deployments.cli.process import running

FREE_PORTS = ["--http-port", "0", "--grpc-port", "0"]


def embedded(folder, target, draft, **keys):
    keys |= {"target.model": target, "draft.model": draft, "state_dir": str(folder), "http_port": 0, "grpc_port": 0}
    return run_service(load_config(overrides=keys | {"runtime": "embedded"}))


def greedy_text(target, prompt, num_tokens):
    tokenizer = tiny.byte_tokenizer()
    ids = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    return tokenizer.decode(tiny.reference_greedy(target, ids, num_tokens, tiny.EOS), skip_special_tokens=True)


@pytest.fixture(scope="module")
def service(tiny_target, tiny_draft, tmp_path_factory):
    with embedded(tmp_path_factory.mktemp("state"), tiny_target, tiny_draft) as service:
        yield service


@pytest.fixture
def http(service):
    with httpx.Client(base_url=service.http_url, trust_env=False, timeout=60) as http:
        yield http


def test_both_apis_give_the_targets_text_with_guesses_from_the_draft_over_the_link(service, http, tiny_target):
    messages = [{"role": "user", "content": "Hello"}]
    options = {"max_tokens": 12, "temperature": 0, "depth": 3, "drafters": ["model"]}
    reply = http.post("/v1/chat/completions", json={"messages": messages, **options}).json()
    with Client(service.grpc_address) as client:
        over_grpc = client.generate(messages, **options)
    assert reply["choices"][0]["message"]["content"] == over_grpc.text == greedy_text(tiny_target, "Hello", 12)
    assert over_grpc.metrics.speculative_decoding.num_accepted_draft_tokens > 0
    draft, target = service.replicas()
    assert target["link"] | {"detail": ""} == {"state": "up", "address": draft["address"], "detail": ""}


def test_the_coordinator_changes_settings_reports_and_saves_and_calls_are_logged(service, http):
    assert http.post("/v1/speculation", json={"max_depth": 3}).json()["settings"]["max_depth"] == 3
    answered = http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 2}).headers["x-request-id"]
    now = http.post("/v1/speculation", json={"max_depth": None}).json()
    assert (len(now["pairs"]), sorted(each["role"] for each in now["replicas"])) == (1, ["draft", "target"])
    assert "specdec:requests_total" in http.get("/metrics").text
    assert Path(service.config.state_dir, "coordinator.json").exists()
    wait_until(lambda: answered in Path(service.log_dir, "embedded.log").read_text())


@pytest.mark.parametrize("form", ["{url}", "{url}/v1", "{http_port}", "{grpc_port}"])
def test_generate_takes_either_address_of_the_banner(service, tiny_target, capsys, form):
    ports = {"http_port": service.http_url.removeprefix("http://"), "grpc_port": service.grpc_address}
    generate.command("Hello", server=form.format(url=service.http_url, **ports), max_tokens=12, depth="2")
    out, err = capsys.readouterr()
    assert out == greedy_text(tiny_target, "Hello", 12) + "\n"
    assert all(figure in err for figure in ("first token in", "tokens/s", "acceptance", "(at most 2)"))


def test_status_says_that_it_was_given_the_grpc_port(service):
    with pytest.raises(Unavailable, match="gRPC port"):
        status.command(service.grpc_address)


def test_chat_answers_each_line_of_a_pipe_and_its_second_turn_hits_the_cache(service, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Tell me of tides.\r\n\r\nWhy?".encode("utf-16"))))
    chat.command(server=service.http_url, system="Be brief, and never be rude.", max_tokens=8, depth="2")
    first, second = (line for line in capsys.readouterr().err.splitlines() if "first token" in line)
    assert "cached" not in first and "times plain decoding" in first
    assert int(re.search(r"\((\d+) of \d+ prompt tokens cached", second)[1]) >= 64


def test_a_model_that_fails_to_load_is_reported_and_leaves_no_thread(tmp_path, tiny_target, tiny_draft, monkeypatch):
    async def fail(worker):
        raise ModelError("too large")

    monkeypatch.setattr(TargetWorker, "start", fail)
    before = set(threading.enumerate())
    with pytest.raises(ModelError, match="too large"), embedded(tmp_path, tiny_target, tiny_draft):
        pass
    assert [each.name for each in set(threading.enumerate()) - before if each.name.startswith("specdec")] == []


def test_a_fault_ends_the_service_with_its_cause(tmp_path, tiny_target, monkeypatch):
    with embedded(tmp_path, tiny_target, "none", **{"health.silent_after_s": 0.1}) as failing:
        monkeypatch.setattr("deployments.service.target.TargetReplica.find_fault", lambda _: "the card fell off")
        with pytest.raises(Unavailable, match="the service has stopped: the card fell off"):
            wait_until(lambda: not failing.replicas())


@pytest.mark.slow
def test_generate_is_embedded_and_never_imports_ray(tmp_path, tiny_target, tiny_draft):
    script = "import sys; sys.modules['ray'] = None; from deployments.cli import main; main()"
    (tmp_path / "c.yaml").write_text(f"state_dir: {tmp_path}")
    flags = ["--target", tiny_target, "--draft", tiny_draft, "--max-tokens", "12", "--config", tmp_path / "c.yaml"]
    done = subprocess.run([sys.executable, "-c", script, "generate", "Hello", *flags], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.decode() == greedy_text(tiny_target, "Hello", 12) + "\n"


@pytest.mark.slow
def test_serve_names_a_draft_server_that_is_not_there_and_ends_on_sigterm(tmp_path, tiny_target, monkeypatch):
    monkeypatch.setenv("SPECDEC_LINK_TOKEN", "token")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        flags = ["--runtime", "embedded", "--draft-address", address, "--state-dir", tmp_path, *FREE_PORTS]
        with running(tmp_path, "serve", tiny_target, "--served-model-name", "mine", *flags) as serve:
            serve.wait_for(f"Warning: the draft at {address} cannot be reached")
            serve.wait_for("Serving mine")
            assert serve.survivors() == []
            assert serve.stop(signal.SIGTERM) == 128 + signal.SIGTERM
            assert "Traceback" not in serve.stderr


@pytest.mark.slow
def test_ctrl_c_while_a_model_loads_ends_the_command_quietly(tmp_path):
    def is_loading():
        return any("/kernels-" in each.path for each in command.process.memory_maps())

    model, env = "HuggingFaceTB/SmolLM2-135M-Instruct", os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with running(tmp_path, "generate", "hi", "--target", model, "--draft", "none", env=env) as command:
        command.wait_until(is_loading)
        assert command.stop(signal.SIGINT) == 128 + signal.SIGINT
        assert "Traceback" not in command.stderr and "terminate" not in command.stderr
