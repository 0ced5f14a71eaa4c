"""What a forward costs by its width, with no service around it: python -m benchmarks.widths MODEL

Each forward verifies guesses for one sequence, so it gives logits for every token. The widths take turns.
"""

import time
from statistics import median

from benchmarks import TARGET, harness, long_text
from deployments.profile.ratios import paired_ratio
from deployments.profile.report import markdown_table
from deployments.profile.turns import rotated
from specdec_core.loading.load import load_runner
from specdec_core.models.checkpoint import fetch
from specdec_core.runner.interface import ForwardInput
from specdec_core.settings import ModelSettings


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=TARGET)
    parser.add_argument("--as-draft", action="store_true", help="load it as a draft is, quantised")
    parser.add_argument("--widths", type=harness.positive, nargs="+", default=[1, 2, 3, 4, 6, 8, 16, 48])
    parser.add_argument("--context", type=harness.positive, default=128, help="tokens that are already cached")
    parser.add_argument("--runs", type=harness.positive, default=15)
    args = parser.parse_args()
    settings = ModelSettings(model=args.model)
    token_ids, runner = fetch(settings).tokenizer.encode(long_text()), load_runner(settings, is_draft=args.as_draft)
    runner.open("text")
    runner.forward([ForwardInput("text", token_ids[: args.context])])
    times_s: dict[int, list[float]] = {width: [] for width in args.widths}
    for run in range(args.runs):
        for width in rotated(args.widths, run):
            guesses = ForwardInput("text", token_ids[args.context :][:width], num_logits=width, num_guesses=width)
            started_s = time.perf_counter()
            runner.forward([guesses])
            times_s[width].append(time.perf_counter() - started_s)
            runner.truncate("text", args.context)
    first = times_s[args.widths[0]]
    rows = [
        {
            "Width": width,
            "Median, ms": f"{1e3 * median(each):.1f}",
            "Over the first": paired_ratio([((a, 1), (b, 1)) for a, b in zip(each, first, strict=True)]),
        }
        for width, each in times_s.items()
    ]
    print(f"{runner.info.kernel}, {runner.info.num_threads} threads\n\n{markdown_table(rows)}")


if __name__ == "__main__":
    harness.run(main)
