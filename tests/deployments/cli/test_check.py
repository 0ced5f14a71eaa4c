import re
import sys

import huggingface_hub
import pytest

from deployments import cli
from deployments.profile import candidates, check
from deployments.profile.ranking import RankedDrafter, verdict
from deployments.profile.ratios import Ratio
from specdec_core.control.estimates import Estimates
from specdec_core.control.interface import DraftOutcome, DraftTiming, Measurement
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings
from tests import heads, tiny


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """`specdec check` on one short prompt: the exit status, stdout and stderr."""
    (tmp_path / "prompts.txt").write_text("Count to ten.\n")
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def run(target, draft, *flags):
        arguments = ["--target", target, "--draft", draft, "--prompts", tmp_path / "prompts.txt", *flags]
        monkeypatch.setattr(sys, "argv", ["specdec", "check", "--max-tokens", "24", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run


def test_a_working_pair_gets_a_full_report(run, tiny_target, tmp_path):
    draft = tiny.build()
    draft.resize_token_embeddings(tiny.VOCAB_SIZE + 128, mean_resizing=False)
    draft.config.max_position_embeddings = 512

    status, report, _ = run(tiny_target, tiny.save(draft, tmp_path / "[bold]draft"))

    assert status == 0
    for line in [
        r"Draft +.*/\[bold\]draft \(llama, ",
        r"Tokenizers +agree \(259 tokens\)",
        r"Padding +target 0 rows, draft 128 rows",
        r"Context +target 1024, draft 512; past 512",
        r"Self-test +target passed, draft passed",
        r"Memory, target +weights 0\.4 MiB as stored, up to [\d.]+ MiB to load; .* KiB a token",
        r"Cost by width +1: [\d.]+ ms, 2: ",
        r"Acceptance +by position \d+% \(\d+/\d+\)",
        r"Speed-up +\d+\.\d\d predicted",
        r"\d+\.\d\d measured, in turns",
        r"Ranking\n(  \d\. +\d+\.\d\d times plain, with .* more memory: .*\n)+",
        r"more memory: N-gram lookup alone",
        r"\nspecdec serve --target \S+ --draft .+\n$",
    ]:
        assert re.search(line, report), line


def test_a_head_is_measured_without_a_draft_model(run, tmp_path):
    status, report, _ = run(heads.save(*heads.build("qwen3_5"), tmp_path / "target"), "none")
    assert status == 0
    assert re.search(r"MTP head\n +Acceptance +by position \d+%", report)
    assert "Draft model" not in report


@pytest.mark.slow
def test_several_drafts_are_ranked_and_one_that_cannot_work_is_left_out(run, tiny_target, tiny_draft, tmp_path):
    other = tiny.save(tiny.build(seed=5), tmp_path / "other")
    status, report, _ = run(tiny_target, tiny_draft, "--draft", other, "--draft", tmp_path / "absent")
    ranking = re.findall(r"\d\. +([\d.]+) times plain, .* memory: (.*)", report)
    assert status == 0 and ranking == sorted(ranking, key=lambda row: -float(row[0]))
    assert {tiny_draft, other, "N-gram lookup alone"} <= {title for _, title in ranking}
    assert re.search(r"Left out +\S+absent: ", report)


def test_the_drafts_on_this_disk_are_those_that_are_whole_and_small_enough(tiny_target, tmp_path, monkeypatch):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    for name, model in {"small": tiny.build(**small), "partial": tiny.build(**small), "large": tiny.build()}.items():
        repo = tmp_path / f"models--owner--{name}"
        tiny.save(model, repo / "snapshots" / ("0" * 40))
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text("0" * 40)
    next(tmp_path.glob("*partial/snapshots/*/model.safetensors")).unlink()
    monkeypatch.setattr(candidates, "scan_cache_dir", lambda: huggingface_hub.scan_cache_dir(tmp_path))
    assert candidates.drafts_on_disk(fetch(ModelSettings(model=tiny_target))) == ["owner/small"]


def test_a_draft_that_fails_its_self_test_exits_with_the_reason(run, tiny_target, tmp_path):
    draft = tiny.build()
    draft.model.norm.weight.data.fill_(float("nan"))
    status, _, errors = run(tiny_target, tiny.save(draft, tmp_path / "draft"))
    assert status == 1
    assert "failed its self-test" in errors


def test_a_prompt_that_leaves_no_room_is_refused(run, tiny_target):
    status, _, errors = run(tiny_target, "none", "--max-tokens", "1020")
    assert status == 1
    assert "do not fit in the target's context" in errors


@pytest.mark.parametrize(
    ("ratio", "plain_s", "wide_s", "words"),
    [
        (Ratio(value=2, low=1.7, high=2.3), [0.1, 0.11], 0.12, "Expect 1.7 to 2.3 times plain decoding (95% interval)"),
        (Ratio(value=1.2, low=0.9, high=1.6), [0.1, 0.11], 0.12, "more --prompts would narrow it"),
        (Ratio(value=0.7, low=0.6, high=0.8), [0.1, 0.11], 0.12, "No drafter showed a gain"),
        (Ratio(value=2), [0.1, 0.11], 0.12, "more would give an interval"),
        (Ratio(value=1, low=0.04, high=21.9), [0.1, 0.11], 0.12, "too noisy for a figure"),
        (Ratio(value=2, low=1.7, high=2.3), [0.1, 0.2] * 9, 0.12, "too noisy to tell the speed: the same forward took"),
        (Ratio(value=2, low=1.7, high=2.3), [0.1, 0.11], 0.08, "too noisy to tell the speed: a forward of 4 tokens"),
    ],
)
def test_the_verdict_is_an_interval_or_says_why_there_is_none(ratio, plain_s, wide_s, words):
    noise = check.PairTrial(models=[], verify_s={1: 0.1, 4: wide_s}, plain_s=plain_s, drafters={}).noise
    slower = RankedDrafter(title="N-gram lookup alone", draft="none", speedup=Ratio(value=0.5), num_bytes=0)
    entry = RankedDrafter(title="my draft", draft="my draft", speedup=ratio, num_bytes=1, noise=noise)
    text, command = verdict([slower, entry], ["--target", "t"]).splitlines()
    assert words in text
    assert command == "specdec serve --target t --draft " + ("none" if "No drafter" in words else "'my draft'")


def estimates_of(step_s):
    """A target that takes 100 ms at any width, and a draft that is right half the time."""
    estimates = Estimates()
    for index in range(400):
        num_accepted = [0, 1, 0, 2, 0, 1, 0, 3, 0, 1, 0, 2, 0, 1, 0, 4][index % 16]
        timing = DraftTiming(drafter="model", num_sequences=1, num_steps=4, draft_s=4 * step_s)
        outcome = DraftOutcome(sequence_id="", drafter="model", num_checked=4, num_accepted=num_accepted)
        width = 1 + index % 17
        estimates.add_costs(Measurement(width=width, num_sequences=1, verify_s=0.1, timings=[timing]), is_ahead=False)
        estimates.add_outcomes([outcome], [timing])
    estimates.refit(0.0)
    return estimates


def test_the_break_even_round_trip_is_what_the_best_depth_saves():
    # Depth 3 saves 0.875 forwards for three steps of 10 ms: 57.5 ms, less the controller's margin of 5%.
    assert check.break_even_s(estimates_of(0.01), 0) == pytest.approx(0.0486, abs=0.004)
    assert check.break_even_s(estimates_of(0.06), 0) is None
