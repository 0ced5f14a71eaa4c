"""A mistake gets one message and no traceback, before Ray starts or a model loads."""

import signal
import socket
import subprocess
import sys

import pytest

from deployments import cli
from deployments.local import run as local

FREE_PORTS = ["--http-port", "0", "--grpc-port", "0"]


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Run the command in this process, and return its message."""
    monkeypatch.setattr(local.ray_environment, "prepare", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.setattr(local.embedded, "EmbeddedService", lambda *_: pytest.fail("the models were loaded"))
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    monkeypatch.delenv("SPECDEC_LINK_TOKEN", raising=False)
    for name in ("GOMP_SPINCOUNT", "TRANSFORMERS_VERBOSITY", "GRPC_VERBOSITY"):
        monkeypatch.setenv(name, "")  # so that what the command sets is undone
        monkeypatch.delenv(name)

    def refusal(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["specdec", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        out, err = capsys.readouterr()
        assert (caught.value.code, out, err.count("Error: ")) == (1, "", 1), err
        return err.partition("Error: ")[2].strip()

    return refusal


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_an_unknown_model_is_named_as_typed(refusal):
    assert "./[bold]:smile:/such" in refusal("generate", "hi", "--target", "./[bold]:smile:/such")


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port"])
def test_a_taken_port(refusal, taken_port, flag):
    assert refusal("serve", *FREE_PORTS, flag, taken_port) == f"port {taken_port} is in use; choose another with {flag}"


def test_a_taken_draft_port(refusal, taken_port, tiny_draft, monkeypatch):
    monkeypatch.setenv("SPECDEC_LINK_TOKEN", "token")
    assert "is in use" in refusal("draft", "--model", tiny_draft, "--port", taken_port)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "prompt: is empty"),
        (["a" * 2000], "maximum context length is 1024 tokens"),
        (["\udcff"], "not valid UTF-8"),
        (["hi", "--temperature", "-1"], "temperature"),
        (["hi", "--temperature", "nan"], "temperature"),
        (["hi", "--max-tokens", "-2"], "max_tokens"),
        (["hi", "--seed", 2**70], "seed"),
        (["hi", "--depth", "deep"], "--depth"),
        (["hi", "--server", "127.0.0.1:1"], "leave out --target"),
    ],
)
def test_a_bad_request(refusal, tiny_target, arguments, message):
    assert message in refusal("generate", *arguments, "--target", tiny_target)


def test_a_server_that_is_not_there(refusal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no HTTP answer from http://{address}" in refusal("generate", "hi", "--server", address)


def test_a_link_without_a_token(refusal, tiny_draft):
    assert "SPECDEC_LINK_TOKEN" in refusal("draft", "--model", tiny_draft)
    assert "SPECDEC_LINK_TOKEN" in refusal("serve", "--draft-address", "127.0.0.1:1")


@pytest.mark.parametrize("key", [None, "", " , "])
def test_a_public_host_with_no_key(refusal, monkeypatch, key):
    monkeypatch.setenv("SPECDEC_API_KEY", key or "")
    if key is None:
        monkeypatch.delenv("SPECDEC_API_KEY")
    assert "--no-auth" in refusal("serve", "--host", "0.0.0.0", *FREE_PORTS)
    monkeypatch.setenv("SPECDEC_LINK_TOKEN", " ")
    assert "SPECDEC_LINK_TOKEN" in refusal("draft", "--model", "any", "--host", "0.0.0.0")


def test_what_the_embedded_runtime_cannot_do_is_refused_by_its_key(refusal, tmp_path):
    config, embedded = tmp_path / "c.yaml", ("--runtime", "embedded")
    config.write_text("draft:\n  autoscaling:\n    max_replicas: 2\n")
    for command in (["serve"], ["generate", "hi"]):
        message = refusal(*command, "--config", config, *embedded)
        assert message.startswith(f"{config}:3: draft.autoscaling.max_replicas: needs Ray")
    assert "--ray-address" in refusal("serve", *embedded, "--ray-address", "auto")


def test_a_chat_template_that_does_not_compile(refusal, tiny_target, tmp_path):
    (tmp_path / "t.jinja").write_text("Hello\n{% for %}")
    assert "2" in refusal("serve", tiny_target, "--chat-template", tmp_path / "t.jinja", *FREE_PORTS)
    assert "No such file" in refusal("generate", "hi", "--target", tiny_target, "--chat-template", tmp_path / "absent")


def test_a_model_that_is_named_twice(refusal):
    assert "name the model once" in refusal("serve", "a", "--target", "b")


def test_a_bad_config_or_state_folder(refusal, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("targt:\n")
    assert refusal("serve", "--config", config) == f"{config}:1: targt: unknown key; did you mean target?"
    assert "state folder" in refusal("serve", *FREE_PORTS, "--state-dir", config / "state")


def test_help_imports_nothing_slow():
    script = "import sys; from deployments.cli import app; app(['--help'], standalone_mode=False); print(*sys.modules)"
    words = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert set(cli.COMMANDS) <= words
    assert not words & {"torch", "transformers", "ray", "grpc", "pydantic", "matplotlib", "numpy"}
