"""Runs `host_stand_in` in this checkout and in another, which take turns on each case."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks import harness, host_stand_in
from benchmarks.host_stand_in import Case, Figures
from deployments.profile.turns import rotated
from specdec_core.errors import SpecdecError

THIS_CHECKOUT = Path(__file__).parents[1]


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = harness.new_parser(description)
    parser.add_argument("checkout", type=Path, nargs="?", help="another checkout of specdec, to compare with")
    parser.add_argument("--runs", type=harness.positive, default=5)
    args = parser.parse_args()
    if args.checkout and not (args.checkout / "specdec_core").is_dir():
        parser.error(f"{args.checkout} is not a checkout of specdec")
    return args


def take_turns(
    args: argparse.Namespace, cases: Sequence[Case], *flags: str
) -> Iterator[tuple[Case, dict[str, list[Figures]]]]:
    """Yield each case with the figures of its runs, by checkout: "this", and any "other"."""
    checkouts = {"this": THIS_CHECKOUT} | ({"other": args.checkout.resolve()} if args.checkout else {})
    with contextlib.ExitStack() as running:
        processes = {name: running.enter_context(_start(folder, flags)) for name, folder in checkouts.items()}
        for case in cases:
            runs: dict[str, list[Figures]] = {name: [] for name in processes}
            for number in range(1 + args.runs):
                for name in rotated(list(processes), number):
                    runs[name].append(_measure(processes[name], case))
            yield case, {name: each[1:] for name, each in runs.items()}  # the first run warms up


def _start(checkout: Path, flags: Sequence[str]) -> subprocess.Popen[str]:
    command = [sys.executable, "-P", host_stand_in.__file__, *flags]
    environment = os.environ | {"PYTHONPATH": str(checkout), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _measure(process: subprocess.Popen[str], case: Case) -> Figures:
    print(json.dumps(asdict(case)), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise SpecdecError("the stand-in has ended. Its error is above.")
    return Figures(**json.loads(line))
