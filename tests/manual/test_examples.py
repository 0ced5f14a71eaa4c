"""The examples of today's manual and of each release's still work.

Python, `curl` and `grpcurl` examples run against a real service, with a tiny model in place of the one they name. Other
commands are parsed by the program that they call, and config examples are validated.
"""

import argparse
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from deployments.cli import app
from deployments.settings.config import ServiceConfig, parse_config
from tests import tiny
from tests.deployments.cli.process import running
from tests.manual.examples import Example, commands, read_examples

ROOT = Path(__file__).parents[2]
MODEL_NAME = re.compile(r"HuggingFaceTB/[\w.-]+")
MAX_TOKENS = 1024  # a random model seldom ends an answer, so its context does


def all_examples():
    examples = read_examples(ROOT)
    for file in sorted((ROOT / "tests/release").glob("*/examples.json")):
        examples += [Example(**fields) for fields in json.loads(file.read_text())]
    return list(dict.fromkeys(examples))


def blocks(language):
    return [pytest.param(each.text, id=each.page) for each in all_examples() if each.language == language]


def calls(*programs):
    shell = [each for each in all_examples() if each.language in ("sh", "bash")]
    found = {tuple(words): each.page for each in shell for words in commands(each) if words[0] in programs}
    return [pytest.param(list(words), id=f"{page}-{' '.join(words[:3])}") for words, page in found.items()]


@pytest.fixture(scope="module")
def localise(tmp_path_factory):
    """Starts the service, and gives the function that points an example at it."""
    folder = tmp_path_factory.mktemp("manual")
    model = tiny.save(tiny.build(max_position_embeddings=MAX_TOKENS), folder / "model")
    flags = ["--target", model, "--draft", model, "--served-model-name", "local", "--served-model-name", model]
    flags += ["--runtime", "embedded", "--http-port", "0", "--grpc-port", "0", "--state-dir", str(folder)]
    with running(folder, "serve", *flags) as service:
        http = service.wait_for(r"http://(127\.0\.0\.1:\d+)")[1]
        grpc = service.wait_for(r"gRPC\D+(127\.0\.0\.1:\d+)")[1]

        def localise(text):
            text = re.sub(r"(127\.0\.0\.1|localhost):8000", http, text)
            text = re.sub(r"(127\.0\.0\.1|localhost):9000", grpc, text).replace("Client()", f"Client({grpc!r})")
            return MODEL_NAME.sub(model, text).replace('draft="auto"', f"draft={model!r}")

        yield localise


@pytest.mark.slow
@pytest.mark.parametrize("text", blocks("python"))
def test_a_python_example_runs(text, localise, capsys):
    if "from agents import" in text:
        pytest.importorskip("agents", reason="openai-agents is not among the test dependencies")
    earlier = "from specdec_core.client import Client\n"  # a page imports it once
    exec(earlier + localise(text), {"__name__": "__main__"})
    assert bool(capsys.readouterr().out) == ("print(" in text)


@pytest.mark.slow
@pytest.mark.parametrize("words", calls("curl", "grpcurl"))
def test_a_request_from_the_shell_is_answered(words, localise):
    if not shutil.which(words[0]):
        pytest.skip(f"{words[0]} is not installed")
    strict = ["--fail-with-body", "--noproxy", "*"] if words[0] == "curl" else []
    done = subprocess.run([*map(localise, words), *strict], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("words", calls("specdec"))
def test_specdec_takes_the_command(words):
    group = typer.main.get_command(app)
    assert words[1] in group.commands
    if not {"--help", "-h"} & set(words):
        assert not group.commands[words[1]].make_context(words[1], words[2:]).args


@pytest.mark.parametrize("words", calls("make"))
def test_make_has_the_target(words):
    assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("words", [each for each in calls("python") if "benchmarks." in " ".join(each.values[0])])
def test_a_benchmark_takes_the_command(words, monkeypatch):
    class Parsed(BaseException):
        pass

    def parse_and_stop(parser, *_):
        assert not parser.parse_known_args(words[3:])[1]
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", words[2:])
    with pytest.raises(Parsed):
        runpy.run_module(words[2], run_name="__main__")


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_config_example_is_valid(text, monkeypatch):
    monkeypatch.setitem(os.environ, "SPECDEC_API_KEY", "an-example")
    document = yaml.safe_load(text)
    if not document.keys() & ServiceConfig.model_fields.keys():
        pytest.skip("it is part of a Serve or Kubernetes manifest")
    assert parse_config(document).model_fields_set == document.keys()
