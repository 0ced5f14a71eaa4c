"""How far a run has got, and how long the rest will take."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from deployments.profile.matrix import Scenario
from deployments.profile.prompts import Prompt
from deployments.profile.results import Results

# The default pair on two cores. These weigh one trial against another; measured trials then set the scale.
_DECODE_TOKENS_PER_S = 8
_PREFILL_TOKENS_PER_S = 50
_COST_OF_ANOTHER_STREAM = 0.12  # as a share of one stream's round
_START_S = 40
_TEMPLATE_TOKENS = 30
_CHARS_PER_TOKEN = 4


@dataclass(frozen=True)
class Estimate:
    share_done: float
    remaining_s: float


def estimate(results: Results, prompts: Sequence[Prompt], warm_up_s: float) -> Estimate:
    matrix = results.matrix
    done = pending = measured_s = overhead_s = 0.0
    for series in results.series:
        settings = series.settings or matrix.settings_for(series.scenario, ("model", "ngram"))
        for number, indices in enumerate(matrix.prompts_by_turn(series.scenario, len(prompts))):
            cost = _nominal_s(series.scenario, [prompts[index] for index in indices], matrix.max_tokens)
            trials = list(series.turns[number].trials.values()) if number < len(series.turns) else []
            done += cost * sum(trial.error is None for trial in trials)
            pending += 0 if series.error else cost * (len(settings) - len(trials))
            measured_s += sum(trial.wall_s for trial in trials)
        if not series.turns and not series.error:
            starts_service = series is results.series[0] or series.scenario.factor == "kv"
            overhead_s += 2 * warm_up_s + _START_S * starts_service
    return Estimate(done / ((done + pending) or 1), pending * (measured_s / done if done else 1) + overhead_s)


def _nominal_s(scenario: Scenario, prompts: Sequence[Prompt], max_tokens: int) -> float:
    lengths = [sum(len(message["content"]) for message in prompt.messages) / _CHARS_PER_TOKEN for prompt in prompts]
    num_prompt_tokens = sum(max(scenario.context_tokens, length + _TEMPLATE_TOKENS) for length in lengths)
    round_s = (1 + _COST_OF_ANOTHER_STREAM * (len(prompts) - 1)) / _DECODE_TOKENS_PER_S
    return num_prompt_tokens / _PREFILL_TOKENS_PER_S + max_tokens * round_s


class ProgressBar:
    """A bar on a terminal, and a line for each step elsewhere. It is drawn only between trials, so as to cost none."""

    def __init__(self, console: Console, results: Results, prompts: Sequence[Prompt], warm_up_s: float) -> None:
        self._console = console
        self._step = ""
        self._estimate = lambda: estimate(results, prompts, warm_up_s)
        columns = (
            BarColumn(24),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> "ProgressBar":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def note(self, message: str) -> None:
        self._console.print(message)

    def step(self, message: str) -> None:
        if message == self._step:
            return
        self._step, now = message, self._estimate()
        message = f"about {max(1, round(now.remaining_s / 60))} min left; {message}"
        if self._console.is_terminal:
            self._bar.update(self._task, completed=now.share_done, description=message, refresh=True)
        else:
            self._console.print(f"{now.share_done:4.0%} {message}")
