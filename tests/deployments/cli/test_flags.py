"""Flags reach the config keys that the manual gives them."""

import subprocess

import pytest
from typer.testing import CliRunner

from deployments.cli import app, flags
from deployments.service.serve_patches import CLUSTER_ENV
from deployments.settings import config

COMMANDS = [["serve"], ["generate", "Hello"], ["chat"], ["check"], ["profile"], ["draft"]]


class Loaded(Exception):
    """Ends a command once it has its settings."""


@pytest.fixture
def settings_of(monkeypatch):
    load_config = config.load_config

    def load_and_stop(*arguments):
        raise Loaded(load_config(*arguments))

    def run(*words):
        with pytest.raises(Loaded) as loaded:
            CliRunner().invoke(app, words, catch_exceptions=False)
        return loaded.value.args[0]

    monkeypatch.setenv("GOMP_SPINCOUNT", "0")  # the commands set it for their whole process
    monkeypatch.setattr(config, "load_config", load_and_stop)
    return run


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0])
def test_quantization_is_the_targets_except_on_a_draft_server(settings_of, command):
    settings = settings_of(*command, "--quantization", "int4")
    expected = ("auto", "int4") if command == ["draft"] else ("int4", "auto")
    assert (settings.target.settings().quantization, settings.draft.settings().quantization) == expected


def test_the_files_quantization_holds_unless_the_flag_is_given(settings_of, tmp_path):
    (tmp_path / "c.yaml").write_text("target:\n  quantization: int8\ndraft:\n  quantization: none\n")
    serve = ("serve", "--config", str(tmp_path / "c.yaml"))
    assert (settings_of(*serve).target.quantization, settings_of(*serve).draft.quantization) == ("int8", "none")
    assert settings_of(*serve, "--quantization", "auto").target.quantization == "auto"


def test_an_unknown_quantization_is_refused_with_the_choices():
    done = CliRunner().invoke(app, ["serve", "--quantization", "q4"])
    assert done.exit_code == 2 and "int4" in done.output


def test_repeated_flags_replace_the_files_lists(settings_of, tmp_path):
    (tmp_path / "c.yaml").write_text("served_model_name: [a]\nallow_origin: http://a\n")
    names = ("--served-model-name", "b", "--served-model-name", "c")
    api = settings_of("serve", "--config", str(tmp_path / "c.yaml"), *names, "--sampling-defaults", "model").api
    assert (api.served_model_name, api.allow_origin, api.sampling_defaults) == (("b", "c"), ("http://a",), "model")


def test_access_flags_and_several_keys(settings_of, monkeypatch):
    api = settings_of("serve", "--host", "0.0.0.0", "--no-auth", "--allow-host", "llm.example.com").api
    assert (api.no_auth, api.allow_host) == (True, ("llm.example.com",))
    monkeypatch.setenv("SPECDEC_API_KEY", "first,second")
    assert settings_of("serve", "--host", "0.0.0.0").api_key == ("first", "second")


@pytest.mark.parametrize("command", [["serve"], ["generate", "Hello"], ["chat"], ["batch", "in", "--out", "out"]])
def test_the_targets_settings_are_flags(settings_of, command):
    target = settings_of(*command, "--context-length", "99", "--threads", "3", "--kv-dtype", "int8").target
    assert (target.context_length, target.num_threads, target.kv_dtype) == (99, 3, "int8")
    assert CliRunner().invoke(app, [command[0], "-h"]).exit_code == 0


def test_serve_takes_its_model_as_an_argument(settings_of):
    assert settings_of("serve", "a.gguf").target.model == "a.gguf"


@pytest.mark.parametrize(
    ("text", "runtime"), [("", "embedded"), ("runtime: ray", "ray"), ("target: {resources: {num_gpus: 1}}", None)]
)
def test_a_commands_own_service_is_embedded_unless_its_config_needs_ray(tmp_path, text, runtime):
    (tmp_path / "c.yaml").write_text(text)
    private = flags.private_config_from({"server": None, "config": tmp_path / "c.yaml"})
    assert private.runtime == runtime
    assert private.is_loopback and private.api_key  # so that no other user of the machine can call it


def test_cluster_env_prints_what_a_shell_can_export():
    printed = CliRunner().invoke(app, ["cluster-env"]).stdout
    exported = subprocess.run(["sh", "-c", f"{printed}env"], env={}, capture_output=True, text=True).stdout
    assert {f"{name}={value}" for name, value in CLUSTER_ENV.items()} <= set(exported.splitlines())
