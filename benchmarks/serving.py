"""What serving costs, on a model too small to hide it: python -m benchmarks.serving [CHECKOUT]

The processor time for each streamed token, and then the refusals at ten times capacity.
"""

import argparse
import asyncio
import json
import resource
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psutil

from benchmarks import harness
from benchmarks.servers import THIS_CHECKOUT, ServerProcess, Servers
from deployments.profile.ratios import paired_ratio
from deployments.profile.turns import rotated

TITLES = {"proxy": "ProxyActor", "gateway": ":Gateway", "target": ":Target"}  # in Ray's names for its processes
OVERLOAD = 10


@dataclass(frozen=True)
class Call:
    status: int
    elapsed_s: float
    reply: bytes

    @property
    def is_finished(self) -> bool:
        return self.status == 200 and b'"finish_reason":"length"' in self.reply and b"data: [DONE]" in self.reply


@dataclass(frozen=True)
class Cost:
    num_tokens: int
    num_chunks: int
    elapsed_s: float
    cpu_s: dict[str, float]

    def seconds(self, measure: str) -> float:
        return self.elapsed_s if measure == "time" else sum(self.cpu_s[role] for role in measure.split(" and "))

    def __str__(self) -> str:
        costs = ", ".join(f"{role} {1e3 * cpu_s / self.num_tokens:.3f}" for role, cpu_s in self.cpu_s.items())
        speed = (
            f"{self.num_tokens / self.elapsed_s:.0f} tokens a second, {self.num_tokens / self.num_chunks:.1f} a chunk"
        )
        return f"{speed}; ms for each: {costs}"


@dataclass(frozen=True)
class Overload:
    calls: list[Call]
    health: list[Call]
    num_restarts: int

    def __str__(self) -> str:
        waits_s = [call.elapsed_s for call in self.calls if call.status == 429] or [float("nan")]
        num_refused = sum(call.status == 429 for call in self.calls)
        num_finished = sum(call.is_finished for call in self.calls)
        return (
            f"{num_refused} refused (median {median(waits_s):.2f} s, slowest {max(waits_s):.2f} s), "
            f"{num_finished} finished, {len(self.calls) - num_refused - num_finished} failed, "
            f"{self.num_restarts} restarts; /health failed {sum(call.status != 200 for call in self.health)} "
            f"of {len(self.health)} times, and took up to {max(call.elapsed_s for call in self.health):.2f} s"
        )


async def call(url: str, path: str, body: dict[str, object] | None = None) -> Call:
    """Bare HTTP, since a client library would take more of the cores than the service does."""
    address, content = urlsplit(url), json.dumps(body).encode() if body else b""
    head = (
        f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    started_s, reply = time.perf_counter(), b""
    with suppress(OSError):
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            writer.write(head.encode() + content)
            reply = await reader.read()
        finally:
            writer.close()
    return Call(int(reply[9:12] or 0), time.perf_counter() - started_s, reply)


async def streams(url: str, count: int, max_tokens: int, over_s: float = 0.0) -> list[Call]:
    """Plain decoding. They all start at once, or evenly within `over_s`."""

    async def stream(number: int) -> Call:
        await asyncio.sleep(over_s * number / count)
        body = {"prompt": f"Story {number}", "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
        return await call(url, "/v1/completions", body | {"stream": True, "speculation": {"depth": 0}})

    return await asyncio.gather(*map(stream, range(count)))


async def measure_cost(server: ServerProcess, count: int, max_tokens: int) -> Cost:
    processes = find_processes(server)
    before, started_s = cpu_s(processes), time.perf_counter()
    calls = await streams(server.url, count, max_tokens)
    elapsed_s, after = time.perf_counter() - started_s, cpu_s(processes)
    if failed := [each for each in calls if not each.is_finished]:
        raise SystemExit(f"{len(failed)} streams failed, one with {failed[0].reply[-300:]!r}")
    num_chunks = sum(each.reply.count(b"data: {") for each in calls)
    return Cost(count * max_tokens, num_chunks, elapsed_s, {role: after[role] - before[role] for role in after})


async def overload(server: ServerProcess, capacity: int, max_tokens: int, over_s: float = 0) -> Overload:
    processes = find_processes(server)
    burst = asyncio.create_task(streams(server.url, OVERLOAD * capacity, max_tokens, over_s))
    health = []
    while not health or not burst.done():
        await asyncio.wait([burst], timeout=0.5)
        health.append(await call(server.url, "/health"))
    return Overload(burst.result(), health, sum(not process.is_running() for process in processes.values()))


def find_processes(server: ServerProcess) -> dict[str, psutil.Process]:
    found = {}
    for process in server.tree():
        with suppress(psutil.NoSuchProcess):
            found |= {role: process for role, title in TITLES.items() if title in " ".join(process.cmdline()[:1])}
    return found


def cpu_s(processes: dict[str, psutil.Process]) -> dict[str, float]:
    return {role: sum(process.cpu_times()[:2]) for role, process in processes.items()}


async def compare(servers: Servers, services: dict[str, ServerProcess], args: argparse.Namespace) -> None:
    for server in services.values():
        servers.run_only(server)
        await streams(server.url, 8, 32)
    for count in args.streams:
        max_tokens, num_runs = (1000, 3 * args.runs) if count == 1 else (args.max_tokens, args.runs)
        costs: dict[str, list[Cost]] = {name: [] for name in services}
        for run in range(num_runs):
            for name in rotated(list(services), run):
                servers.run_only(services[name])
                costs[name].append(await measure_cost(services[name], count, max_tokens))
                print(f"{count} streams, {name}: {costs[name][-1]}", flush=True)
        for measure in ("gateway and proxy", "target", "time") if args.checkout else ():
            pairs = [((a.seconds(measure), 1), (b.seconds(measure), 1)) for a, b in zip(*costs.values(), strict=True)]
            print(f"{count} streams, {measure}, this over the other: {paired_ratio(pairs)}")
    servers.run_only(services["this"])
    for over_s in args.arrive_over:
        result = await overload(services["this"], args.max_sequences + args.max_queued, args.max_tokens, over_s)
        print(f"{len(result.calls)} requests within {over_s:g} s: {result}", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?", help="another checkout, measured in turns with this one")
    parser.add_argument("--model", help="by default, two layers of random weights")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 64, 256])
    parser.add_argument("--max-tokens", type=int, default=200, help="of each of several streams")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--max-sequences", type=int, default=256)
    parser.add_argument("--max-queued", type=int, default=64)
    parser.add_argument("--arrive-over", type=float, nargs="*", default=[0], help="seconds, for each overload")
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    with tempfile.TemporaryDirectory() as folder, Servers() as servers:
        batch = {"max_sequences": args.max_sequences, "max_queued": args.max_queued}
        target = {"model": args.model or tiny_model(Path(folder)), "num_threads": 1}
        config = {"target": target, "draft": {"model": "none"}, "batch": batch}
        checkouts = {"this": THIS_CHECKOUT} | ({"other": args.checkout} if args.checkout else {})
        services = {name: servers.specdec(config, checkout) for name, checkout in checkouts.items()}
        await compare(servers, services, args)


def tiny_model(folder: Path) -> str:
    from tests import tiny

    return tiny.save(tiny.build(), folder / "model")


if __name__ == "__main__":
    harness.run(main)
