"""Flags reach the config keys that the manual gives them."""

import pytest
from typer.testing import CliRunner

from deployments.cli import app
from deployments.settings import config

COMMANDS = [["serve"], ["generate", "Hello"], ["check"], ["profile"], ["draft"]]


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
