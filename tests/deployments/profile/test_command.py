"""`specdec profile` as a user runs it."""

import json

import pytest
from typer.testing import CliRunner

from deployments.cli import app
from specdec_core.errors import ConfigError, SpecdecError
from tests.deployments.cli.process import run
from tests.deployments.profile.scripted import scripted


@pytest.mark.ray
def test_a_matrix_runs_through_the_real_service_and_its_counts_add_up(tmp_path, tiny_target, tiny_draft):
    models = ["--target", tiny_target, "--draft", tiny_draft]
    factors = ["--delays", "0,20", "--streams", "3", "--contexts", "300"]
    size = ["--num-prompts", "2", "--num-batches", "1", "--max-tokens", "16", "--warm-up", "0"]
    done = run("profile", *models, *factors, *size, "--out", str(tmp_path), "--min-speedup", "1000")
    assert done.stdout.startswith("Speculation ") and "Failures" not in done.stdout, done.stdout + done.stderr
    assert done.returncode == 1 and "under 1000" in done.stderr

    results = json.loads((tmp_path / "results.json").read_text())
    base, delayed, _, long = results["series"]
    assert {"auto:model", "auto:ngram"} < {setting["name"] for setting in base["settings"]}
    assert {replica["role"] for replica in base["status"]["replicas"] if replica["revision"]} == {"target", "draft"}
    for series, summary in zip(results["series"], results["summary"], strict=True):
        for name, cell in summary["cells"].items():
            answers = [answer for turn in series["turns"] for answer in turn["trials"][name]["answers"]]
            drafting = cell["drafting"]
            assert cell["num_equal"] == len(answers) > 0 and cell["num_cached_tokens"] == 0
            assert cell["num_tokens"] == sum(len(answer["token_ids"]) for answer in answers)
            # Prefill gives one token, and each round gives one more than it accepts.
            assert cell["num_tokens"] == len(answers) + drafting["num_rounds"] + drafting["num_accepted"]
            assert cell["peak_host_bytes"] > 0
        assert summary["cells"]["plain"]["drafting"]["num_drafted"] == 0
    fixed = results["summary"][0]["cells"]["fixed:4"]["drafting"]
    assert 0 < fixed["num_accepted"] < fixed["num_drafted"] and fixed["max_depth"] == 4
    assert delayed["turns"][0]["trials"]["fixed:4"]["answers"][0]["speculation"]["link_ms"] >= 20
    assert long["turns"][0]["trials"]["plain"]["answers"][0]["num_prompt_tokens"] == pytest.approx(300, abs=5)
    assert {"speed.png", "link-delay.png", "cost-by-width.png", "depth-over-time.png"} < {
        path.name for path in tmp_path.iterdir()
    }


def profile(folder, *flags):
    return CliRunner().invoke(app, ["profile", "--out", str(folder), "--warm-up", "0", *flags], catch_exceptions=False)


def test_a_running_service_and_two_peers_are_profiled_and_no_key_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECDEC_API_KEY", "secret-0")
    monkeypatch.setenv("SPECDEC_PEER_API_KEY", "secret-1")
    with scripted() as service, scripted() as first, scripted() as second:
        peers = ["--peer", f"a={first.url}", "--peer", f"b={second.url}", "--peer-key", "b=secret=2"]
        done = profile(tmp_path, "--server", service.url, "--settings", "auto", *peers, "--peer-body", 'a={"top_k": 1}')
    assert done.exit_code == 0
    keys = [server.requests[-1]["key"] for server in (service, first, second)]
    assert keys == ["Bearer secret-0", "Bearer secret-1", "Bearer secret=2"]
    assert first.requests[-1]["top_k"] == 1 and "top_k" not in second.requests[-1]
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.glob("re*"))


def test_a_run_that_measured_nothing_fails_with_the_cause(tmp_path):
    with scripted(lambda body: "no chat template") as service, pytest.raises(SpecdecError, match="no chat template"):
        profile(tmp_path, "--server", service.url)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--settings", "fixed"], "'fixed' is not plain, fixed:N"),
        (["--delays", "0,nan"], "--delays: 'nan'"),
        (["--streams", "0"], "--streams: '0'"),
        (["--kv-dtypes", "int3"], "one of auto, float32"),
        (["--num-prompts", "99"], "only 20 prompts"),
        (["--peer", "http://127.0.0.1:1"], "should be NAME=URL"),
        (["--peer", "auto=http://127.0.0.1:1"], "not a setting's"),
        (["--peer", "a=ftp://127.0.0.1"], "not a URL"),
        (["--peer", "a=127.0.0.1:1", "--peer-key", "b=k"], "the name of a --peer"),
        (["--server", "127.0.0.1:1", "--kv-dtypes", "int8"], "--server"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_starts(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        profile(tmp_path, *flags)
    assert not list(tmp_path.iterdir())
