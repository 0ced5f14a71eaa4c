"""The time to a first answer with warm caches, and the cost of a service at rest: python -m benchmarks.startup

Each start of `specdec serve` has a new state folder. The clock stops when a short chat has been answered, with both
models loaded.
"""

import argparse
import time
from pathlib import Path
from statistics import fmean

from benchmarks import harness
from benchmarks.servers import THIS_CHECKOUT, ServerProcess, Servers, pair_config
from deployments.profile.client import Json
from deployments.profile.prompts import Prompt
from deployments.profile.ratios import paired_ratio
from deployments.profile.turns import rotated

CHECKOUT = "checkout"
SETTLE_S = 5  # between the answer and the time at rest


async def time_start(name: str, checkout: Path, config: Json, rest_s: float) -> float:
    with Servers() as servers:
        started_s = time.perf_counter()
        server = servers.specdec(config, checkout)
        trial = await servers.chats(server, {"max_tokens": 8})(Prompt.of("Say hello."))
        elapsed_s, cpu_s = time.perf_counter() - started_s, sum(server.cpu_s().values())
        if trial.error:
            raise SystemExit(f"{name} did not answer: {trial.error}")
        peaks = ", ".join(f"{r['role']} {r['peak_host_bytes'] / 1e9:.2f} GB" for r in server.status()["replicas"])
        print(f"{name}: {elapsed_s:.1f} s, with {cpu_s:.1f} s of processor time; peak memory: {peaks}", flush=True)
        if rest_s:
            print_rest(server, rest_s)
    return elapsed_s


def print_rest(server: ServerProcess, seconds: float) -> None:
    time.sleep(SETTLE_S)
    before = server.cpu_s()
    time.sleep(seconds)
    shares = {name: (used_s - before.get(name, 0)) / seconds for name, used_s in server.cpu_s().items()}
    each = ", ".join(f"{name} {share:.1%}" for name, share in shares.items() if share)
    print(f"  At rest: {sum(shares.values()):.1%} of a core in {len(shares)} processes. {each}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = harness.new_parser(__doc__)
    parser.add_argument("checkout", type=Path, nargs="?", help="another checkout, started in turns with this one")
    harness.add_models(parser)
    parser.add_argument("--runtimes", nargs="+", choices=["ray", "embedded"], default=["ray", "embedded"])
    parser.add_argument("--runs", type=harness.positive, default=4)
    parser.add_argument("--warm-ups", type=int, default=1, help="starts of each that fill the caches, and do not count")
    parser.add_argument("--rest", type=float, default=20, metavar="SECONDS", help="at rest, after each last start")
    return parser.parse_args()


async def main() -> None:
    args = parse_arguments()
    config = pair_config(args.target, args.draft, args.quantization)
    starts = {runtime: (THIS_CHECKOUT, config | {"runtime": runtime}) for runtime in args.runtimes}
    if args.checkout:
        starts[CHECKOUT] = args.checkout, config
    times_s: dict[str, list[float]] = {name: [] for name in starts}
    for run in range(-args.warm_ups, args.runs):
        for name in rotated(list(starts), run):
            rest_s = args.rest if run == args.runs - 1 else 0
            times_s[name].append(await time_start(name, *starts[name], rest_s))
    counted = {name: each[args.warm_ups :] for name, each in times_s.items()}
    for name, ours in counted.items():
        print(f"{name}: {fmean(ours):.1f} s on average")
        if args.checkout and name != CHECKOUT:
            pairs = [((our_s, 1), (their_s, 1)) for our_s, their_s in zip(ours, counted[CHECKOUT], strict=True)]
            print(f"  Over the checkout's time, with its 95% interval: {paired_ratio(pairs)}")


if __name__ == "__main__":
    harness.run(main)
