"""From made-up timings to the report, where every figure can be worked out by hand."""

import json

import pytest

from deployments.profile.matrix import ProfileMatrix, Scenario, Setting, parse_setting
from deployments.profile.report import write_report
from deployments.profile.results import Answer, Results, Series, SpeculationCounts, Trial, TrialGroup
from deployments.profile.summary import summarise
from deployments.profile.verdict import missed_gate, recommend, verdict

BASE, DELAYED = Scenario(), Scenario(factor="delay", link_delay_ms=100)
COUNTS = SpeculationCounts(
    num_rounds=10,
    num_draft_tokens=30,
    num_accepted_draft_tokens=21,
    max_depth=5,
    depth_over_time=[{"mean": 2, "max": 3}, {"mean": 4, "max": 5}],
    draft_ms=200,
    link_ms=50,
    verify_ms=750,
    probe_ms=20,
)


def series(speeds, scenario=BASE, categories=("code", "chat", "code")):
    """`speeds` has each setting's decode speed in each turn. An answer is 2 tokens after 1 s, then 60 more."""

    def trial(name, speed):
        end_s = 1 + 60 / speed
        answer = Answer(
            first_chunk_s=1,
            last_chunk_s=end_s,
            total_s=end_s,
            num_tokens=62,
            num_first_chunk_tokens=2,
            text=f"differs {name}" if name.startswith("peer") else "same",
            speculation=None if name.startswith("peer") else COUNTS,
        )
        return Trial(answers=[answer] * scenario.num_streams, wall_s=end_s, peak_host_bytes=2**31)

    turns = [
        TrialGroup(
            prompt_indices=[i], categories=[category], trials={name: trial(name, speeds[name][i]) for name in speeds}
        )
        for i, category in enumerate(categories)
    ]
    settings = [Setting(name=n, policy="peer") if n.startswith("peer") else parse_setting(n, ["model"]) for n in speeds]
    pair = {
        "target_id": "t",
        "reason": "It pays.",
        "cost_by_width": [{"width": w, "verify_ms": 90 + w} for w in (1, 4)],
    }
    return Series(scenario=scenario, settings=settings, turns=turns, status={"pairs": [pair]})


def results(*all_series):
    matrix = ProfileMatrix(service={}, prompts_sha256="", num_prompts=3, max_tokens=62)
    return Results(matrix=matrix, series=list(all_series))


def test_the_reports_figures_are_those_of_the_trials(tmp_path):
    speeds = {"plain": [10, 5, 10], "fixed:2": [12, 6, 12], "fixed:4": [16, 8, 16], "auto": [20, 10, 20]}
    run = results(series(speeds | {"peer": [8, 4, 8]}), series(speeds, DELAYED))
    write_report(run, tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert report.split("\n\n")[1] == (
        "**Speculation pays with one stream, no added delay: auto runs at 2.00 (2.00 to 2.00) times plain decoding, "
        "15.0 tokens a second against 7.5.**"
    )
    for expected in [
        "speculation:\n  policy: auto\n",
        "| auto | 15.00 | 12.40 | 2.00 (2.00 to 2.00) | 1.00 | 5.00 | 186 | 3 of 3 |",
        "| peer | 6.00 | 5.64 | 0.80 (0.80 to 0.80) | 1.00 | 11.00 | 186 | 0 of 3 |",
        "| auto | any | 30 | 90 | 63 | 70% | 3.00 | 5 | 2.0% | 25.0% | 2.00 GiB | - |",
        "| fixed:4 (best fixed depth) | 1.25 (1.25 to 1.25) |",
        "| chat | 5.0 | 6.0 (1.20) | 8.0 (1.60) | 10.0 (2.00) | 4.0 (0.80) |",
    ]:
        assert expected in report
    for chart in ("speed.png", "link-delay.png", "cost-by-width.png", "depth-over-time.png"):
        assert f"]({chart})" in report and (tmp_path / chart).read_bytes().startswith(b"\x89PNG")
    stored = json.loads((tmp_path / "results.json").read_text())
    assert Results.model_validate(stored) == run and stored["summary"][0]["cells"]["auto"]["speed"] == 15


def test_several_streams_are_judged_by_total_throughput():
    batch = Scenario(factor="streams", num_streams=4)
    (summary,) = summarise(results(series({"plain": [10] * 3, "auto": [20] * 3}, batch)))
    assert summary.cells["auto"].speed == 4 * 62 / 4
    assert summary.cells["auto"].speedup().value == pytest.approx(7 / 4)


def test_a_failed_trial_drops_its_partner_from_the_ratio():
    measured = series({"plain": [10, 1, 10], "auto": [20, 2, 20]})
    measured.turns[1].trials["auto"] = Trial(error="lost")
    summaries = summarise(results(measured))
    assert summaries[0].cells["auto"].speedup().value == pytest.approx(2)
    assert "could not be measured in full" in missed_gate(summaries, 1.5)


@pytest.mark.parametrize(
    ("speeds", "chosen", "opening"),
    [
        ({"auto": [15, 15, 15], "fixed:2": [13, 19, 15]}, "auto", "Speculation pays"),
        ({"auto": [15, 15, 15], "fixed:2": [18, 19, 18]}, "fixed:2", "Speculation pays"),
        ({"auto": [9, 13, 10]}, "auto", "Speculation shows no gain beyond the noise"),
        ({"auto": [7, 7, 7]}, "plain", "Speculation does not pay"),
        ({"fixed:2": [7, 9, 7]}, "plain", "Speculation does not pay"),
    ],
)
def test_the_verdict_claims_only_what_is_beyond_the_noise(speeds, chosen, opening):
    summaries = summarise(results(series({"plain": [10] * 3} | speeds)))
    assert recommend(summaries[0]).setting.name == chosen
    assert verdict(summaries)[0].startswith(opening)


@pytest.mark.parametrize(
    ("delayed", "min_speedup", "is_met"),
    [([5, 5, 5], 1.4, True), ([20] * 3, 1.6, False), ([9, 10, 9.5], 0.97, True), ([9, 9.1, 9], 0.97, False)],
)
def test_a_goal_is_for_the_ratio_and_a_floor_for_every_interval(delayed, min_speedup, is_met):
    plain = {"plain": [10] * 3}
    run = results(series(plain | {"auto": [12, 20, 15]}), series(plain | {"auto": delayed}, DELAYED))
    assert (missed_gate(summarise(run), min_speedup) is None) == is_met


def test_categories_and_errors_stay_text(tmp_path):
    measured = series({"plain": [10] * 3, "auto": [20] * 3}, categories=("a|<b>", r"$\frac$ 김치", "c"))
    measured.turns[2].trials["auto"] = Trial(error="<html>\n# [x](y)")
    write_report(results(measured), tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert r"| a\|\<b\> |" in report and r"\<html\> # \[x\](y)" in report


def test_plain_decoding_alone_is_compared_with_a_peer():
    assert verdict(summarise(results(series({"plain": [10] * 3, "peer": [8] * 3})))) == [
        "Plain decoding runs at 10.0 tokens a second with one stream, no added delay.",
        "Against peer, plain runs at 1.25 (1.25 to 1.25) times its speed.",
    ]
