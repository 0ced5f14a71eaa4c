"""`specdec serve` and `specdec generate` on a Ray of their own."""

import json
import os
import re
import signal
import socket
import tempfile
import time
from pathlib import Path

import grpc
import httpx
import pytest

from deployments.local.ray_environment import NO_OUTBOUND
from deployments.settings.api import is_loopback
from specdec_core.proto.inference_pb2 import GenerateRequest
from specdec_core.proto.inference_pb2_grpc import InferenceStub
from tests import tiny
from tests.deployments.cli.process import run, running

pytestmark = pytest.mark.ray


@pytest.fixture
def users_env(tmp_path):
    """Where nothing but loopback can be reached, the command gets no help from the tests' own settings for Ray."""
    env = dict(os.environ)
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        env = {name: value for name, value in env.items() if not name.startswith("RAY_")} | {"HOME": str(tmp_path)}
    with tempfile.TemporaryDirectory() as short_path:
        yield env | {"XDG_STATE_HOME": str(tmp_path), "TMPDIR": short_path}


def assert_quiet_and_closed(serve, grpc_port):
    """Ray runs nothing that Serve does not need, and its ports answer nobody who lacks the run's token."""
    processes = {process: " ".join(process.cmdline()) for process in serve.survivors()}
    pythons = [command for command in processes.values() if not command.startswith("sh ") and "raylet " not in command]
    assert [command for command in pythons if re.search(r"dashboard|monitor\.py|DashboardAgent", command)] == []
    (gcs,) = [process for process in processes if process.name() == "gcs_server"]
    assert gcs.environ().items() >= (NO_OUTBOUND | {"RAY_AUTH_MODE": "token"}).items()
    listening = [each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    calls = {port: "/ray.serve.ASGIService/HandleRequest" for ip, port in listening if not is_loopback(ip)}
    (gcs_port,) = [each.laddr.port for each in gcs.net_connections() if each.status == "LISTEN"]
    calls[gcs_port] = "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo"
    for port in calls.keys() - {grpc_port}:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(calls[port])(b"", timeout=60)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.smoke
def test_serve_answers_quietly_stays_local_and_leaves_nothing(tmp_path, users_env, tiny_target, tiny_draft):
    flags = ["--target", tiny_target, "--draft", tiny_draft, "--http-port", "0", "--grpc-port", "0"]
    with running(tmp_path, "serve", *flags, env=users_env) as serve:
        http_url, grpc_address = serve.wait_for(r"HTTP +(\S+)\n +gRPC +(\S+)\n").groups()
        assert httpx.get(f"{http_url}/health", trust_env=False).status_code == 200

        answer = run("generate", "-", "--server", grpc_address, "--max-tokens", "12", "--depth", "2", input="Hello")
        tokenizer = tiny.byte_tokenizer()
        chat = tokenizer.encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
        expected = tokenizer.decode(tiny.reference_greedy(tiny_target, chat, 12, tiny.EOS), skip_special_tokens=True)
        assert answer.stdout.splitlines() == f"{expected}\n".splitlines()
        assert all(figure in answer.stderr for figure in ("first token in", "tokens/s", "acceptance", "(at most 2)"))

        assert_quiet_and_closed(serve, int(grpc_address.rpartition(":")[2]))
        log_dir = Path(serve.wait_for(r"Logs +(\S+)")[1])
        assert [folder.stat().st_mode & 0o777 for folder in log_dir.parents[2:4]] == [0o700, 0o700]

        assert serve.stop(signal.SIGTERM) == 128 + signal.SIGTERM
        assert serve.survivors() == []
        assert list(Path(users_env["TMPDIR"]).glob("specdec-*")) == []
        ours = (
            "Looking up",
            "Drafting with",
            "Fetching",
            "Starting",
            "Loading",
            "Serving",
            "  HTTP",
            "  gRPC",
            "  Logs",
        )
        assert [line for line in serve.stderr.splitlines() if not line.startswith(ours)] == []


def test_serve_logs_each_call_starts_again_on_its_ports_and_a_kill_leaves_nothing(tmp_path, users_env, tiny_target):
    def serving(http_port, grpc_port):
        flags = ["--target", tiny_target, "--draft", "none", "--http-port", http_port, "--grpc-port", grpc_port]
        return running(tmp_path, "serve", *flags, env=users_env)

    ready = r"HTTP +(\S+:(\d+))\n +gRPC +(\S+:(\d+))\n +Logs +(\S+)\n"
    with serving("0", "0") as serve:
        url, http_port, address, grpc_port, log_dir = serve.wait_for(ready).groups()

        def logs():
            return "".join(path.read_text() for path in Path(log_dir, "serve").glob("*.log"))

        with httpx.Client(base_url=url, trust_env=False, timeout=None) as http, grpc.insecure_channel(address) as rpc:
            generate = InferenceStub(rpc).Generate
            answered = http.post("/v1/completions", json={"prompt": "Hello"}).headers["x-request-id"]
            refused = generate(GenerateRequest(prompt="Hello", top_p=7))
            with pytest.raises(grpc.RpcError, match="top_p"):
                list(refused)
            endless = GenerateRequest(prompt="Hello", n=128, max_tokens=1000, ignore_eos=True)
            left = generate(endless, timeout=600, metadata=[("request_id", "left")])
            next(left)
            left.cancel()
            with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
                list(generate(endless, timeout=1, metadata=[("request_id", "late")]))

            serve.wait_until(lambda: logs().count('{"id": ') == 5)  # with the banner's own call
            _, *calls = map(json.loads, re.findall(r'{"id": .*', logs()))
            outcomes = {line["id"]: line["outcome"] for line in calls}
            refused_id = dict(refused.trailing_metadata())["request_id"]
            assert outcomes == {answered: "ok", refused_id: "invalid", "left": "cancelled", "late": "deadline"}
            assert "Traceback" not in logs() and "Hello" not in logs()

            with serving(http_port, "0") as second:
                second.wait_for(f"port {http_port} is in use")
            assert http.get("/health").is_success  # so that a client is connected as it stops
            serve.stop(signal.SIGTERM)
    with serving(http_port, grpc_port) as again:
        assert again.wait_for(ready).group(1, 3) == (url, address)
        again.process.kill()  # it alone, with no chance to clean up
        deadline = time.monotonic() + 60
        while left := again.survivors() or list(Path(users_env["TMPDIR"]).glob("specdec-*")):
            assert time.monotonic() < deadline, left
            time.sleep(0.05)


def test_ctrl_c_while_ray_starts_leaves_nothing(tmp_path, users_env, tiny_target):
    with running(tmp_path, "generate", "hi", "--target", tiny_target, "--runtime", "ray", env=users_env) as generate:
        generate.wait_for("Starting Ray")
        generate.wait_until(lambda: len(generate.survivors()) >= 3)
        assert generate.stop(signal.SIGINT) == 128 + signal.SIGINT
        assert generate.survivors() == []
        assert "Traceback" not in generate.stderr
