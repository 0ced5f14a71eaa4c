"""The host's time for a round, with no arithmetic: python -m benchmarks.host_round [CHECKOUT]

The real engine, controller, link and draft batcher run, and a table look-up stands in for each forward. The figures are
processor time in milliseconds a round: of the target's thread, of the draft's, and of the whole process, which adds
the event loop and the delivery of tokens. No kernel launch is counted.
"""

from collections.abc import Callable

from benchmarks import harness, host_turns
from benchmarks.host_stand_in import Case, Figures
from deployments.profile.ratios import paired_ratio
from deployments.profile.report import markdown_table

CASES = [Case(1, 0, 200), Case(1, 4, 100), Case(64, 0, 50), Case(64, 4, 25)]
PARTS: dict[str, Callable[[Figures], float]] = {
    "Target": lambda run: run.target_s,
    "Draft": lambda run: run.draft_s,
    "Both": lambda run: run.target_s + run.draft_s,
    "Process": lambda run: run.process_s,
}


def main() -> None:
    times, ratios = [], []
    for case, by_checkout in host_turns.take_turns(host_turns.parse_arguments(__doc__), CASES):
        title = {"Streams": case.num_streams, "Depth": case.depth}
        for name, runs in by_checkout.items():
            num_rounds = sum(run.num_rounds for run in runs)
            row = {"Checkout": name, "Mean depth": f"{sum(run.num_drafted for run in runs) / num_rounds:.1f}"}
            row |= {part: f"{1000 * sum(map(seconds, runs)) / num_rounds:.2f}" for part, seconds in PARTS.items()}
            times.append(title | row)
        if "other" in by_checkout:
            ratios.append(title | {part: _ratio(by_checkout, PARTS[part]) for part in ("Both", "Process")})
    print(f"Milliseconds a round\n\n{markdown_table(times)}")
    if ratios:
        print(f"\nThis checkout's time over the other's, with its 95% interval\n\n{markdown_table(ratios)}")


def _ratio(by_checkout: dict[str, list[Figures]], seconds: Callable[[Figures], float]) -> str:
    this, other = ([(seconds(run), run.num_rounds) for run in by_checkout[name]] for name in ("this", "other"))
    return str(paired_ratio(list(zip(this, other, strict=True))))


if __name__ == "__main__":
    harness.run(main)
