"""The time from `specdec serve` to its first answer, with warm caches: python -m benchmarks.startup [CHECKOUT]"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import httpx
import psutil

from benchmarks import DRAFT, TARGET
from deployments.profile.ratios import paired_ratio

THIS_CHECKOUT = Path(__file__).parents[1]
REQUEST = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8, "temperature": 0}
POLL_S = 0.05


@dataclass(frozen=True)
class Start:
    elapsed_s: float
    cpu_s: dict[str, float]  # by process, up to the answer
    peak_bytes: dict[str, int]  # by replica

    def __str__(self) -> str:
        peaks = ", ".join(f"{role} {peak / 1e9:.2f} GB" for role, peak in self.peak_bytes.items())
        return f"{self.elapsed_s:.1f} s, with {sum(self.cpu_s.values()):.1f} s of CPU; peak memory: {peaks}"


def time_start(checkout: Path, models: list[str]) -> Start:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=None) as client:
        started_s = time.perf_counter()
        with serving(checkout, [*models, "--http-port", str(port), "--grpc-port", "0"]) as server:
            client.post("/v1/chat/completions", json=REQUEST).raise_for_status()
            elapsed_s, cpu_s = time.perf_counter() - started_s, cpu_by_process(server)
            while len(replicas := client.get("/v1/speculation").json()["replicas"]) < 1 + ("none" not in models):
                time.sleep(POLL_S)  # each reports within a second
    return Start(elapsed_s, cpu_s, {each["role"]: each["peak_host_bytes"] for each in replicas})


@contextmanager
def serving(checkout: Path, flags: list[str]) -> Iterator[psutil.Popen]:
    """Entered when the command says that it serves, with both models loaded. Each start has a new state folder."""
    with tempfile.TemporaryDirectory() as state_dir:
        command = [sys.executable, "-c", "from deployments.cli import main; main()", "serve", "--state-dir", state_dir]
        env = os.environ | {"PYTHONPATH": str(checkout)}
        with psutil.Popen([*command, *flags], cwd=checkout, env=env, stderr=subprocess.PIPE, text=True) as server:
            try:
                lines = []
                while not (line := server.stderr.readline()).startswith("Serving"):
                    if not line:
                        raise SystemExit(f"{checkout} did not start:\n{''.join(lines)}")
                    lines.append(line)
                yield server
            finally:
                with suppress(psutil.NoSuchProcess):
                    server.terminate()
                server.communicate()


def cpu_by_process(server: psutil.Process) -> dict[str, float]:
    cpu_s = {}
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            words = process.cmdline() or [process.name()]
            name = Path(next((word for word in words if word.endswith(".py")), words[0])).name
            cpu_s[f"{name} ({process.pid})"] = sum(process.cpu_times()[:4])  # with its children that have ended
    return cpu_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?", help="another checkout, started in turns with this one")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--warm-ups", type=int, default=1, help="starts of each that fill the caches, and do not count")
    parser.add_argument("--processes", action="store_true", help="show each process's CPU time")
    args = parser.parse_args()
    checkouts = [THIS_CHECKOUT, *([args.checkout.resolve()] if args.checkout else [])]
    times_s: list[list[float]] = [[] for _ in checkouts]
    for run in range(-args.warm_ups, args.runs):
        for index in sorted(range(len(checkouts)), reverse=run % 2 == 1):  # neither always goes first
            start = time_start(checkouts[index], ["--target", args.target, "--draft", args.draft])
            print(f"{'Warm-up' if run < 0 else f'Run {run + 1}'}, {checkouts[index]}: {start}", flush=True)
            for name, cpu_s in start.cpu_s.items() if args.processes else ():
                print(f"  {cpu_s:5.1f} s  {name}")
            if run >= 0:
                times_s[index].append(start.elapsed_s)
    for checkout, each in zip(checkouts, times_s, strict=True):
        print(f"{checkout}: {fmean(each):.1f} s on average")
    if args.checkout:
        ratio = paired_ratio([((1, theirs), (1, ours)) for ours, theirs in zip(*times_s, strict=True)])
        print(f"This checkout's time over the other's, with its 95% interval: {ratio}")


if __name__ == "__main__":
    main()
