"""From trials to figures: one cell for each setting in each scenario."""

from collections.abc import Callable, Sequence
from statistics import fmean

from pydantic import BaseModel

from deployments.profile.matrix import Scenario, Setting
from deployments.profile.ratios import Ratio, Sample, paired_ratio, rate
from deployments.profile.results import Results, Series, SpeculationCounts, Trial, TrialGroup


class Comparison(BaseModel):
    """One setting over another, on the turns that both completed."""

    speed: Ratio | None  # `decode` with one stream; with several, `throughput`
    decode: Ratio | None
    throughput: Ratio | None
    first_token: Ratio | None  # of times, so lower is better
    request: Ratio | None  # of the whole requests' times


class DraftingSummary(BaseModel):
    num_rounds: int
    num_drafted: int
    num_accepted: int
    mean_depth: float
    max_depth: int
    depth_over_time: list[float]  # the mean in each slice of a request
    probe_share: float  # of the time in rounds
    wait_share: float  # of the time in rounds: waiting for drafts, the link included


class Cell(BaseModel):
    setting: Setting
    num_answers: int
    num_tokens: int
    speed: float | None  # tokens a second: `decode_speed` with one stream; with several, `throughput`
    decode_speed: float | None  # all tokens after the first chunk over all time after it, per stream
    throughput: float | None  # all tokens of all streams over the whole time, prefill included
    first_token_s: float | None
    request_s: float | None
    num_compared: int  # answers that plain decoding gave too
    num_equal: int
    num_cached_tokens: int
    drafting: DraftingSummary | None
    peak_host_bytes: int | None
    peak_gpu_bytes: int | None
    over: dict[str, Comparison]  # by the other setting's name
    errors: list[str]

    def speedup(self, other: str = "plain") -> Ratio | None:
        return self.over[other].speed if other in self.over else None


class Summary(BaseModel):
    scenario: Scenario
    cells: dict[str, Cell]
    by_category: dict[str, dict[str, Cell]]  # one stream only: a batch mixes categories
    best_fixed: str | None
    error: str | None


def summarise(results: Results) -> list[Summary]:
    return [summarise_series(series) for series in results.series]


def summarise_series(series: Series) -> Summary:
    def cells(turns: Sequence[TrialGroup]) -> dict[str, Cell]:
        return {setting.name: _cell(series, setting, turns) for setting in series.settings}

    overall = cells(series.turns)
    categories = dict.fromkeys(turn.categories[0] for turn in series.turns if series.scenario.num_streams == 1)
    best_fixed = fastest([cell for cell in overall.values() if cell.setting.policy == "fixed"])
    return Summary(
        scenario=series.scenario,
        cells=overall,
        by_category={name: cells([t for t in series.turns if t.categories[0] == name]) for name in categories},
        best_fixed=best_fixed.setting.name if best_fixed else None,
        error=series.error,
    )


def fastest(cells: Sequence[Cell]) -> Cell | None:
    """The cell with the best speed-up over plain decoding, which stays fair where a setting missed some prompts."""
    scored = [(ratio.value, cell) for cell in cells if (ratio := cell.speedup())]
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def _cell(series: Series, setting: Setting, turns: Sequence[TrialGroup]) -> Cell:
    attempts = [turn.trials[setting.name] for turn in turns if setting.name in turn.trials]
    trials = [trial for trial in attempts if trial.error is None]
    answers = [answer for trial in trials for answer in trial.answers]
    pairs = {other.name: _pairs(turns, setting, other) for other in series.settings}
    with_plain = pairs[series.settings[0].name]
    equal = [a.equals(b) for ours, plain in with_plain for a, b in zip(ours.answers, plain.answers, strict=True)]
    is_batch = series.scenario.num_streams > 1
    decode_speed, throughput = rate([_decode(t) for t in trials]), rate([_throughput(t) for t in trials])
    return Cell(
        setting=setting,
        num_answers=len(answers),
        num_tokens=sum(answer.num_tokens for answer in answers),
        speed=throughput if is_batch else decode_speed,
        decode_speed=decode_speed,
        throughput=throughput,
        first_token_s=fmean(answer.first_chunk_s for answer in answers) if answers else None,
        request_s=fmean(answer.total_s for answer in answers) if answers else None,
        num_compared=len(equal),
        num_equal=sum(equal),
        num_cached_tokens=sum(answer.num_cached_tokens for answer in answers),
        drafting=_drafting([answer.speculation for answer in answers if answer.speculation]),
        peak_host_bytes=max((trial.peak_host_bytes or 0 for trial in trials), default=0) or None,
        peak_gpu_bytes=max((trial.peak_gpu_bytes or 0 for trial in trials), default=0) or None,
        over={name: _compare(both, is_batch) for name, both in pairs.items() if both and name != setting.name},
        errors=[trial.error for trial in attempts if trial.error is not None],
    )


def _pairs(turns: Sequence[TrialGroup], ours: Setting, other: Setting) -> list[tuple[Trial, Trial]]:
    pairs = [(turn.trials.get(ours.name), turn.trials.get(other.name)) for turn in turns]
    return [(a, b) for a, b in pairs if a and b and a.error is None and b.error is None]


def _compare(pairs: Sequence[tuple[Trial, Trial]], is_batch: bool) -> Comparison:
    def ratio(sample: Callable[[Trial], Sample]) -> Ratio | None:
        return paired_ratio([(sample(ours), sample(other)) for ours, other in pairs])

    decode, throughput = ratio(_decode), ratio(_throughput)
    return Comparison(
        speed=throughput if is_batch else decode,
        decode=decode,
        throughput=throughput,
        first_token=ratio(_first_token),
        request=ratio(_request),
    )


def _decode(trial: Trial) -> Sample:
    return (
        sum(answer.num_tokens - answer.num_first_chunk_tokens for answer in trial.answers),
        sum(answer.last_chunk_s - answer.first_chunk_s for answer in trial.answers),
    )


def _throughput(trial: Trial) -> Sample:
    return sum(answer.num_tokens for answer in trial.answers), trial.wall_s


def _first_token(trial: Trial) -> Sample:
    return sum(answer.first_chunk_s for answer in trial.answers), len(trial.answers)  # seconds per request


def _request(trial: Trial) -> Sample:
    return sum(answer.total_s for answer in trial.answers), len(trial.answers)


def _drafting(accounts: Sequence[SpeculationCounts]) -> DraftingSummary | None:
    num_rounds = sum(each.num_rounds for each in accounts)
    if not num_rounds:
        return None
    num_drafted = sum(each.num_draft_tokens for each in accounts)
    wait_ms = sum(each.draft_ms + each.link_ms for each in accounts)
    total_ms = wait_ms + sum(each.verify_ms for each in accounts)
    num_slices = max(len(each.depth_over_time) for each in accounts)
    slices = [each.depth_over_time for each in accounts if len(each.depth_over_time) == num_slices]
    return DraftingSummary(
        num_rounds=num_rounds,
        num_drafted=num_drafted,
        num_accepted=sum(each.num_accepted_draft_tokens for each in accounts),
        mean_depth=num_drafted / num_rounds,
        max_depth=max(each.max_depth for each in accounts),
        depth_over_time=[fmean(part["mean"] for part in column) for column in zip(*slices, strict=True)],
        probe_share=sum(each.probe_ms for each in accounts) / total_ms if total_ms else 0.0,
        wait_share=wait_ms / total_ms if total_ms else 0.0,
    )
