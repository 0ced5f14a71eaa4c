"""The benchmark's own logic, with scripted servers in place of the real ones."""

import json
import sys

import psutil
import pytest

from benchmarks import harness, llama_cpp
from benchmarks.servers import ServerProcess, Servers
from deployments.profile.results import Answer, Trial
from specdec_core.errors import ConfigError, SpecdecError, Unavailable
from tests.deployments.profile.scripted import scripted, words

# A server with a child, as Ray's processes are children of `specdec serve`.
PEER = """
import http.server, subprocess, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


async def test_ratios_are_over_the_peers_fastest_setting_and_over_our_plain():
    speeds = {"plain": 10, "auto": 30, "llama.cpp plain": 12, "llama.cpp depth 2": 15, "llama.cpp depth 4": 8}
    order = []

    def contender(name):
        async def answer(_):
            order.append(name)
            times = {"first_chunk_s": 1, "last_chunk_s": 1 + 60 / speeds[name], "total_s": 1 + 60 / speeds[name]}
            return Trial(answers=[Answer(**times, num_tokens=61, num_first_chunk_tokens=1, text="a")], wall_s=9)

        return answer

    outcome = await harness.take_turns({name: contender(name) for name in speeds}, ["one", "two"])
    rows = [line.strip("| ").split(" | ") for line in outcome.ratios(llama_cpp.compared(outcome)).splitlines()[2:]]
    assert [(ours, other, decode[:4], request[:4]) for ours, other, decode, _, _, request in rows] == [
        ("auto", "llama.cpp depth 2", "2.00", "0.60"),
        ("auto", "plain", "3.00", "0.43"),
        ("plain", "llama.cpp depth 2", "0.67", "1.40"),
    ]
    assert (order[0], order[len(speeds)]) == ("plain", "auto")


def test_every_process_of_a_server_is_paused_while_another_is_timed():
    def wait_until_paused(server, is_paused):
        while {process.status() == psutil.STATUS_STOPPED for process in server.tree()} != {is_paused}:
            pass

    with Servers() as servers:
        first, second = (servers.llama_cpp([sys.executable, "-c", PEER], "m.gguf", None, 0) for _ in range(2))
        assert len(first.tree()) == 2
        for timed, other in ((second, first), (first, second)):
            servers.run_only(timed)
            wait_until_paused(other, True)
            wait_until_paused(timed, False)
    assert not first.process.is_running() and not second.process.is_running()


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    """Runs the command on three prompts, against the given peer."""
    (tmp_path / "m.gguf").touch()
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    common = ["m.gguf", "--llama-server", sys.executable, "--prompts", "prompts.txt", "--warm-up", "0", "--out", "out"]
    monkeypatch.chdir(tmp_path)

    async def run(peer, *flags):
        with scripted() as service:
            if peer:
                monkeypatch.setattr(Servers, "run_only", lambda *_: None)
                monkeypatch.setattr(Servers, "specdec", lambda *_: ServerProcess(service.url, None))
                monkeypatch.setattr(Servers, "llama_cpp", lambda *_: ServerProcess(peer.url, None))
            monkeypatch.setattr(sys, "argv", ["llama_cpp", *common, *flags])
            await llama_cpp.main()

    return run


async def test_the_peer_gets_the_standard_run_and_the_figures_are_saved(benchmark, tmp_path, capsys):
    with scripted() as peer:
        await benchmark(peer, "--num-prompts", "2", "--repeats", "2")
    warm_up, *timed = peer.requests
    assert [each["messages"][0]["content"] for each in timed] == ["one", "two", "one", "two"]
    assert warm_up["messages"] not in [each["messages"] for each in timed]
    assert {(each["max_tokens"], each["temperature"], each["cache_prompt"]) for each in timed} == {(96, 0, False)}
    saved = json.loads((tmp_path / "out/benchmark.json").read_text())["m.gguf"]
    assert saved["cells"]["auto"]["num_equal"] == 4 and saved["replicas"][0]["peak_host_bytes"] == 2**30
    assert "| auto | llama.cpp plain |" in (tmp_path / "out/benchmark.md").read_text()
    assert capsys.readouterr().out.strip() == (tmp_path / "out/benchmark.md").read_text().strip()


def from_a_cache(body):
    return [*words(body), {"usage": {"completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 4}}}]


@pytest.mark.parametrize(
    ("reply", "message"),
    [(lambda body: "too long", "plain failed: HTTP 400: too long"), (from_a_cache, "used a prompt cache")],
)
async def test_a_peer_that_fails_or_caches_makes_the_run_fail(benchmark, reply, message):
    with scripted(reply) as peer, pytest.raises(SpecdecError, match=message):
        await benchmark(peer)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--llama-draft", "absent.gguf"], "absent.gguf: no such file"),
        (["--llama-server", "./absent"], "absent was not found"),
        (["--llama-depths", "3"], "--llama-draft"),
        (["--checkout", "."], "not a checkout"),
    ],
)
async def test_a_slip_is_refused_before_anything_starts(benchmark, flags, message):
    with pytest.raises(ConfigError, match=message):
        await benchmark(None, *flags)


def test_a_peer_that_dies_is_reported_with_its_last_line():
    with Servers() as servers, pytest.raises(Unavailable, match="cannot load the model"):
        servers.llama_cpp([sys.executable, "-c", "raise SystemExit('cannot load the model')"], "m.gguf", None, 0)
