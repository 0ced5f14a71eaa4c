"""The method of a run, seen from the server's side."""

import contextlib

import pytest

from deployments.cli import profile as cli
from deployments.profile.client import Endpoint
from deployments.profile.matrix import ProfileMatrix, Setting, parse_setting, vary
from deployments.profile.options import parse_scenarios
from deployments.profile.progress import estimate
from deployments.profile.prompts import BUILT_IN, Prompt, read_prompts
from deployments.profile.report import write_report
from deployments.profile.results import open_results
from deployments.profile.run import ProfileRun, run_matrix
from specdec_core.errors import ConfigError, ModelError
from tests.deployments.profile.scripted import SETTINGS, scripted, words

PROMPTS = [Prompt.of(f"prompt {number}") for number in range(3)]
MAX_TOKENS = 77  # tells measured requests from those of the warm-up


def matrix(**changes):
    fields = {"settings": ("fixed:3", "ladder", "auto:ngram"), "num_prompts": 3, "max_tokens": MAX_TOKENS}
    return ProfileMatrix(service={"url": ""}, prompts_sha256="", **fields | changes)


def profile(folder, service, matrix, **changes):
    fields = {"start_service": lambda kv_dtype: contextlib.nullcontext(Endpoint(service.url)), "warm_up_s": 0}
    results = open_results(folder / "results.json", matrix)
    run_matrix(
        ProfileRun(results=results, path=folder / "results.json", prompts=PROMPTS, timeout_s=30, **fields | changes)
    )
    return results


def measured(server):
    return [request for request in server.requests if request["max_tokens"] == MAX_TOKENS]


def text_of(request):
    return request["messages"][0]["content"]


def test_settings_take_turns_on_each_prompt_after_a_warm_up_on_others(tmp_path):
    with scripted() as service:
        profile(tmp_path, service, matrix(), warm_up_s=0.01)
    requests = measured(service)
    warm_up = service.requests[: -len(requests)]
    assert len(warm_up) >= 4 and not any(text_of(request).startswith("prompt") for request in warm_up)
    assert [text_of(request) for request in requests] == [f"prompt {number}" for number in range(3) for _ in range(4)]
    asked = [(request["live"]["policy"], request["speculation"]) for request in requests]
    assert asked[:4] == [
        ("auto", {"depth": 0}),
        ("auto", {"depth": 3, "drafters": ["model"]}),
        ("ladder", {"drafters": ["model"]}),
        ("auto", {"drafters": ["ngram"]}),
    ]
    assert asked[4:8] == asked[1:4] + asked[:1]
    assert len({request["cache_salt"] for request in service.requests}) == len(service.requests)
    assert SETTINGS.items() <= service.settings.items()


def test_one_factor_varies_at_a_time_and_peers_meet_only_those_that_reach_them(tmp_path):
    scenarios = vary(delays_ms=[20], streams=[4], contexts=[200])
    with scripted() as service, scripted() as peer:
        chosen = matrix(settings=("plain",), scenarios=scenarios, peers={"other": ""}, num_prompts=1, num_batches=2)
        results = profile(tmp_path, service, chosen, peers={"other": Endpoint(peer.url)})
    assert [request["live"]["added_link_delay_ms"] for request in measured(service)] == [20] + [0] * 9
    assert [turn.prompt_indices for turn in results.series[1].turns] == [[0, 1, 2, 0], [1, 2, 0, 1]]
    long = text_of(measured(service)[-1])
    assert long.endswith("prompt 0") and len(long.split()) == pytest.approx(200, abs=6)
    assert len(measured(peer)) == 9 and text_of(measured(peer)[-1]) == long
    assert not any("speculation" in request for request in peer.requests)


def test_a_varied_link_delay_is_charted_with_ahead_on_and_off(tmp_path):
    with scripted() as service:
        results = profile(tmp_path, service, matrix(settings=None, scenarios=vary(delays_ms=[0, 50]), num_prompts=1))
    for delay_ms in (0, 50):
        asked = [each["speculation"] for each in measured(service) if each["live"]["added_link_delay_ms"] == delay_ms]
        assert {"ahead": "on"} in asked and {"ahead": "off"} in asked
    for summary in write_report(results, tmp_path):
        assert summary.cells["auto+ahead"].speedup("auto+turns")
    assert "(link-delay.png)" in (tmp_path / "report.md").read_text()
    assert parse_setting("fixed:3:model+turns") == Setting(
        name="fixed:3:model+turns", policy="fixed", depth=3, drafter="model", ahead="off"
    )


@pytest.mark.parametrize("drafter", ["model", "ngram", "mtp", "head"])
def test_a_setting_can_name_each_drafter(drafter):
    assert parse_setting(f"auto:{drafter}").drafter == parse_setting(f"fixed:2:{drafter}+turns").drafter == drafter


def test_a_resumed_run_keeps_the_settings_that_it_began_with(tmp_path, monkeypatch):
    chosen = matrix(settings=None, scenarios=vary(delays_ms=[50]))
    with scripted() as service:
        with monkeypatch.context() as earlier, pytest.raises(KeyboardInterrupt):
            earlier.setattr("deployments.profile.matrix._DEFAULT_SETTINGS_UNDER_DELAY", ("auto:ngram",))
            profile(tmp_path, service, chosen, progress=Interrupt())
        (series,) = profile(tmp_path, service, chosen).series
    assert [set(turn.trials) for turn in series.turns] == [{"plain", "auto:ngram"}] * 3


def test_a_cell_with_no_first_token_and_a_failed_start_are_reported_and_the_rest_go_on(tmp_path):
    def start_service(kv_dtype):
        if kv_dtype == "int4":
            raise ModelError("no room for the cache")
        return contextlib.nullcontext(Endpoint(service.url))

    with scripted(lambda body: [] if body["speculation"].get("depth") == 3 else words(body)) as service:
        scenarios = vary(kv_dtypes=["auto", "int4", "int8"])
        results = profile(tmp_path, service, matrix(scenarios=scenarios), start_service=start_service)
    base, int4, int8 = write_report(results, tmp_path)
    assert [cell.num_answers for cell in base.cells.values()] == [3, 0, 3, 3]
    assert (int4.error, int8.error, int8.cells["ladder"].num_answers) == ("no room for the cache", None, 3)
    report = (tmp_path / "report.md").read_text()
    assert "**fixed:3 failed:** the stream ended with no first token" in report
    assert "**Failed:** no room for the cache" in report


def test_no_setting_is_measured_with_another_drafter_than_its_own(tmp_path):
    with scripted() as service:
        service.link_states = iter(["connecting"])
        (series,) = profile(tmp_path, service, matrix(settings=("fixed:2", "auto:mtp"))).series
    assert series.settings[1].drafter == "model"
    assert series.turns[0].trials["auto:mtp"].error == "the service has no mtp drafter"


class Interrupt:
    def step(self, message):
        if message.endswith("turn 2, auto:ngram"):
            raise KeyboardInterrupt


def test_an_interrupted_run_keeps_its_whole_turns_and_repeats_the_broken_one(tmp_path):
    with scripted() as service:
        with pytest.raises(KeyboardInterrupt):
            profile(tmp_path, service, matrix(), progress=Interrupt())
        assert SETTINGS.items() <= service.settings.items()
        kept = open_results(tmp_path / "results.json", matrix()).series[0].turns
        assert [len(turn.trials) for turn in kept] == [4, 2]
        service.requests.clear()
        results = profile(tmp_path, service, matrix())
    assert [text_of(request) for request in measured(service)] == ["prompt 1"] * 4 + ["prompt 2"] * 4
    assert results.series[0].turns[0] == kept[0]
    assert profile(tmp_path, service, matrix(), start_service=None) == results  # nothing is left to start it for


def test_results_of_another_run_are_neither_mixed_in_nor_overwritten(tmp_path):
    path = tmp_path / "results.json"
    with scripted() as service:
        with pytest.raises(KeyboardInterrupt):
            profile(tmp_path, service, matrix(), progress=Interrupt())
        service.revision = "r2"
        assert "another model or revision" in profile(tmp_path, service, matrix()).series[0].error
    with pytest.raises(ConfigError, match="differs in: max_tokens"):
        open_results(path, matrix(max_tokens=5))
    for content, cause in [('{"version": 2}', "version 2"), ("[1", "cannot be read")]:
        path.write_text(content)
        with pytest.raises(ConfigError, match=cause):
            open_results(path, matrix())
    assert not open_results(path, matrix(), fresh=True).series[0].turns


def test_the_default_matrix_is_estimated_at_under_ten_minutes(tmp_path):
    default = matrix(
        settings=None,
        scenarios=parse_scenarios(cli.DEFAULT_DELAYS, cli.DEFAULT_STREAMS, None, None),
        num_prompts=cli.DEFAULT_NUM_PROMPTS,
        max_tokens=cli.DEFAULT_MAX_TOKENS,
    )
    results = open_results(tmp_path / "results.json", default)
    assert 300 < estimate(results, read_prompts(BUILT_IN), cli.DEFAULT_WARM_UP_S).remaining_s < 600
