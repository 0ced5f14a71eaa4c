"""`specdec serve` and `specdec generate` on a Ray of their own."""

import os
import signal
import socket
from pathlib import Path

import httpx
import pytest

from deployments.local.ray_environment import NO_OUTBOUND
from tests import tiny
from tests.deployments.cli.process import run, running

pytestmark = pytest.mark.ray


@pytest.fixture
def users_env(tmp_path):
    """Where nothing but loopback can be reached, the command gets no help from the tests' own settings for Ray."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        return os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(tmp_path)}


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

        (head,) = [process for process in serve.survivors() if "dashboard.py" in " ".join(process.cmdline())]
        assert head.environ().items() >= (NO_OUTBOUND | {"RAY_AUTH_MODE": "token"}).items()
        rays_home = Path(head.environ()["HOME"])
        assert (rays_home / "ray_bootstrap_config.yaml").exists()

        assert serve.stop(signal.SIGTERM) == 128 + signal.SIGTERM
        assert serve.survivors() == []
        assert not rays_home.exists()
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


def test_ctrl_c_while_ray_starts_leaves_nothing(tmp_path, users_env, tiny_target):
    with running(tmp_path, "generate", "hi", "--target", tiny_target, env=users_env) as generate:
        generate.wait_for("Starting Ray")
        generate.wait_until(lambda: len(generate.survivors()) >= 3)
        assert generate.stop(signal.SIGINT) == 128 + signal.SIGINT
        assert generate.survivors() == []
        assert "Traceback" not in generate.stderr
