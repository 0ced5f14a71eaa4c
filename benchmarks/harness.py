"""What the benchmarks share: settings take turns on each case, and the profiler's own code makes the figures."""

import argparse
import asyncio
import inspect
import itertools
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

from benchmarks import DRAFT, TARGET
from deployments.profile.matrix import Scenario, Setting
from deployments.profile.prompts import BUILT_IN, WARM_UP_PROMPTS, Prompt, read_prompts
from deployments.profile.report import format_number, markdown_table
from deployments.profile.results import Answer, Series, Trial, TrialGroup
from deployments.profile.summary import Cell, summarise_series
from deployments.profile.turns import rotated
from specdec_core.errors import SpecdecError
from specdec_core.settings import Quantization

Case = TypeVar("Case")
Contender = Callable[[Case], Awaitable[Trial]]  # one setting: it answers a case, and says how long that took


@dataclass(frozen=True)
class TimedRun:
    """The first setting is the baseline, whose answers the others' are compared with."""

    series: Series
    cells: dict[str, Cell]

    def answers(self, name: str) -> list[Answer]:
        return [answer for turn in self.series.turns for answer in turn.trials[name].answers]

    def speeds(self) -> str:
        return markdown_table(
            {
                "Setting": name,
                "Decode, tokens/s": format_number(cell.decode_speed, ".1f"),
                "In all, tokens/s": format_number(cell.throughput, ".1f"),
                "First token, s": format_number(cell.first_token_s, ".2f"),
                "Whole request, s": format_number(cell.request_s, ".2f"),
                "Tokens": cell.num_tokens,
                "Mean depth": format_number(cell.drafting and cell.drafting.mean_depth, ".1f"),
                "Equal to the first": f"{cell.num_equal} of {cell.num_compared}",
            }
            for name, cell in self.cells.items()
        )

    def ratios(self, pairs: Iterable[tuple[str, str]]) -> str:
        """Each has its 95% interval. For the two times, lower is better."""
        return markdown_table(
            {
                "Setting": ours,
                "Over": other,
                "Decode speed": comparison.decode,
                "Speed in all": comparison.throughput,
                "Time to first token": comparison.first_token,
                "Time of a request": comparison.request,
            }
            for ours, other in pairs
            if (comparison := self.cells[ours].over.get(other))
        )

    def report(self) -> str:
        baseline, *others = self.cells
        return f"{self.speeds()}\n\n{self.ratios((name, baseline) for name in others)}\n"


async def take_turns(contenders: Mapping[str, Contender[Case]], cases: Sequence[Case]) -> TimedRun:
    """Raises `SpecdecError` at the first request that fails, since a figure without it would be unfair."""
    series = Series(scenario=Scenario(), settings=[Setting(name=name, policy="peer") for name in contenders])
    for number, case in enumerate(cases):
        turn = TrialGroup(prompt_indices=[number], categories=["all"])
        series.turns.append(turn)
        for name in rotated(list(contenders), number):
            trial = turn.trials[name] = await contenders[name](case)
            if trial.error:
                raise SpecdecError(f"{name} failed: {trial.error}")
            print(f"Turn {number + 1} of {len(cases)}, {name}: {trial.wall_s:.2f} s", file=sys.stderr, flush=True)
    return TimedRun(series, summarise_series(series).cells)


async def warm_up(contender: Contender[Prompt], seconds: float) -> None:
    """Unmeasured traffic on prompts of its own: at least one request, and more until `seconds` have passed."""
    end_s = time.monotonic() + seconds
    for prompt in itertools.cycle(WARM_UP_PROMPTS):
        if (await contender(prompt)).error or time.monotonic() >= end_s:
            return  # the measured turns will meet the same fault, and report it


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1 up, not {text!r}")
    return int(text)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_models(parser: argparse.ArgumentParser, target: str = TARGET) -> None:
    parser.add_argument("--target", default=target)
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--quantization", choices=get_args(Quantization), default="auto", help="of the target")


def add_prompts(parser: argparse.ArgumentParser, num_prompts: int | None, max_tokens: int) -> None:
    parser.add_argument("--prompts", type=Path, default=BUILT_IN, metavar="FILE", help="as for `specdec profile`")
    parser.add_argument("--num-prompts", type=positive, default=num_prompts, metavar="N", help="only the first N")
    parser.add_argument("--max-tokens", type=positive, default=max_tokens, metavar="N", help=f"({max_tokens})")


def chosen_prompts(args: argparse.Namespace) -> list[Prompt]:
    return read_prompts(args.prompts)[: args.num_prompts]


def run(main: Callable[[], Any]) -> None:
    """Run a benchmark as a command: a fault is one line, and SIGTERM ends the servers that it started."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        if inspect.iscoroutinefunction(main):
            asyncio.run(main())
        else:
            main()
    except (SpecdecError, OSError) as error:
        sys.exit(f"Error: {error}")
