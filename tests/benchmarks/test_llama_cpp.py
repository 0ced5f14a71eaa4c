"""The benchmark's own logic, with scripted servers in place of the real ones."""

import contextlib
import json
import sys

import pytest

from benchmarks import llama_cpp, servers
from deployments.profile.client import Endpoint
from deployments.profile.matrix import ProfileMatrix, Scenario, Setting
from deployments.profile.results import Answer, Results, Series, Trial, Turn
from deployments.profile.summary import summarise
from specdec_core.errors import ConfigError, SpecdecError, Unavailable
from tests.deployments.profile.scripted import scripted


def test_ratios_are_over_the_peers_fastest_setting_and_over_our_plain():
    speeds = {"plain": 10, "auto": 30, "llama.cpp plain": 12, "llama.cpp depth 2": 15, "llama.cpp depth 4": 8}

    def trial(speed):
        times = {"first_chunk_s": 1, "last_chunk_s": 1 + 60 / speed, "total_s": 1 + 60 / speed}
        return Trial(answers=[Answer(**times, num_tokens=61, num_first_chunk_tokens=1, text="a")], wall_s=9)

    turn = Turn(prompt_indices=[0], categories=["a"], trials={name: trial(speed) for name, speed in speeds.items()})
    settings = [Setting(name=name, policy=name if name in ("plain", "auto") else "peer") for name in speeds]
    matrix = ProfileMatrix(service={}, prompts_sha256="", num_prompts=2, max_tokens=61)
    results = Results(matrix=matrix, series=[Series(scenario=Scenario(), settings=settings, turns=[turn, turn])])
    ratios = llama_cpp.figures(results, *summarise(results))["ratios"]
    assert {(r["setting"], r["over"]): (r["decode"]["value"], r["request"]["value"]) for r in ratios} == {
        ("plain", "llama.cpp depth 2"): pytest.approx((10 / 15, 7 / 5)),
        ("auto", "llama.cpp depth 2"): pytest.approx((2, 3 / 5)),
        ("auto", "plain"): pytest.approx((3, 3 / 7)),
    }


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    """Runs the command on three prompts, against the given peer."""
    (tmp_path / "m.gguf").touch()
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    words = ["m.gguf", "--llama-server", sys.executable, "--prompts", "prompts.txt", "--warm-up", "0", "--out", "out"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(servers, "idle_cores", lambda: 0.0)

    def run(peer, *flags):
        with scripted() as service:
            monkeypatch.setattr(llama_cpp, "own_service", lambda *_: contextlib.nullcontext(Endpoint(service.url)))
            monkeypatch.setattr(servers, "llama_server", lambda *_: contextlib.nullcontext(peer.url))
            monkeypatch.setattr(sys, "argv", ["llama_cpp", *words, *flags])
            llama_cpp.main()

    return run


def test_the_peer_gets_the_standard_run_and_the_figures_are_saved(benchmark, tmp_path, capsys):
    with scripted() as peer:
        benchmark(peer, "--num-prompts", "2", "--repeats", "2")
    warm_up, *timed = peer.requests
    assert [each["messages"][0]["content"] for each in timed] == ["one", "two", "one", "two"]
    assert warm_up["messages"] not in [each["messages"] for each in timed]
    assert {(each["max_tokens"], each["temperature"], each["cache_prompt"]) for each in timed} == {(96, 0, False)}
    (saved,) = json.loads((tmp_path / "out/benchmark.json").read_text())["targets"]
    assert saved["settings"]["auto"]["num_equal"] == 4 and saved["replicas"]["target"]["peak_host_bytes"] == 2**30
    assert "| auto | llama.cpp plain (its best) |" in (tmp_path / "out/benchmark.md").read_text()
    assert capsys.readouterr().out.strip() == (tmp_path / "out/benchmark.md").read_text().strip()


def test_a_peer_that_fails_makes_the_run_fail(benchmark, capsys):
    with scripted(lambda body: "too long") as peer, pytest.raises(SpecdecError, match="incomplete"):
        benchmark(peer)
    assert "llama.cpp plain failed: HTTP 400: too long" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--llama-draft", "absent.gguf"], "absent.gguf: no such file"),
        (["--llama-server", "./absent"], "absent was not found"),
        (["--llama-depths", "3"], "--llama-draft"),
        (["--checkout", "."], "not a checkout"),
    ],
)
def test_a_slip_is_refused_before_anything_starts(benchmark, flags, message):
    with pytest.raises(ConfigError, match=message):
        benchmark(None, *flags)


def test_a_peer_that_dies_is_reported_with_its_last_line(tmp_path):
    command = [sys.executable, "-c", "raise SystemExit('cannot load the model')"]
    server = servers.llama_server(command, "m.gguf", None, 0, tmp_path / "log")
    with pytest.raises(Unavailable, match="cannot load the model"), server:
        pass
