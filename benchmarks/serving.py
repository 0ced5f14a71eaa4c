"""What serving costs, on a model too small to hide it: python -m benchmarks.serving [CHECKOUT]

The processor time for each streamed token, and then the refusals at ten times capacity.
"""

import argparse
import asyncio
import json
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import httpx
import psutil

from benchmarks.servers import specdec_checkout
from deployments.profile.ratios import paired_ratio
from deployments.settings.config import ServiceConfig, parse_config

THIS_CHECKOUT = Path(__file__).parents[1]
TITLES = {"proxy": "ProxyActor", "gateway": ":Gateway", "target": ":Target"}  # in Ray's names for its processes
OVERLOAD = 10


@dataclass(frozen=True)
class Service:
    name: str
    url: str
    processes: dict[str, psutil.Process]

    def cpu_s(self) -> dict[str, float]:
        return {role: sum(process.cpu_times()[:2]) for role, process in self.processes.items()}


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


async def call(url: str, path: str, body: dict[str, object] | None = None, api_key: str = "") -> Call:
    """Bare HTTP, since a client library would take more of the cores than the service does."""
    address, content = urlsplit(url), json.dumps(body).encode() if body else b""
    head = (
        f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Authorization: Bearer {api_key}\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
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


async def streams(url: str, count: int, max_tokens: int, api_key: str = "", over_s: float = 0.0) -> list[Call]:
    """Plain decoding. They all start at once, or evenly within `over_s`."""

    async def stream(number: int) -> Call:
        await asyncio.sleep(over_s * number / count)
        body = {"prompt": f"Story {number}", "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
        return await call(url, "/v1/completions", body | {"stream": True, "speculation": {"depth": 0}}, api_key)

    return await asyncio.gather(*map(stream, range(count)))


async def measure_cost(service: Service, count: int, max_tokens: int, api_key: str = "") -> Cost:
    before, started_s = service.cpu_s(), time.perf_counter()
    calls = await streams(service.url, count, max_tokens, api_key)
    elapsed_s, after = time.perf_counter() - started_s, service.cpu_s()
    if failed := [each for each in calls if not each.is_finished]:
        raise SystemExit(f"{len(failed)} streams of {service.name} failed, one with {failed[0].reply[-300:]!r}")
    num_chunks = sum(each.reply.count(b"data: {") for each in calls)
    return Cost(count * max_tokens, num_chunks, elapsed_s, {role: after[role] - before[role] for role in after})


async def overload(service: Service, capacity: int, max_tokens: int, api_key: str = "", over_s: float = 0) -> Overload:
    burst = asyncio.create_task(streams(service.url, OVERLOAD * capacity, max_tokens, api_key, over_s))
    health = []
    while not health or not burst.done():
        await asyncio.wait([burst], timeout=0.5)
        health.append(await call(service.url, "/health"))
    return Overload(burst.result(), health, sum(not process.is_running() for process in service.processes.values()))


def find_processes(candidates: list[psutil.Process]) -> dict[str, psutil.Process]:
    found = {}
    for process in candidates:
        with suppress(psutil.NoSuchProcess):
            found |= {role: process for role, title in TITLES.items() if title in " ".join(process.cmdline()[:1])}
    return found


@contextmanager
def serving(name: str, checkout: Path, config: ServiceConfig, folder: Path) -> Iterator[Service]:
    others = set(psutil.Process().children(recursive=True))
    with specdec_checkout(checkout, config, 0, folder / f"{name}.log") as url:
        while not httpx.get(f"{url}/v1/speculation", trust_env=False).json().get("replicas"):
            time.sleep(0.2)
        yield Service(name, url, find_processes([*set(psutil.Process().children(recursive=True)) - others]))


async def compare(services: list[Service], args: argparse.Namespace) -> None:
    for service in services:
        await streams(service.url, 8, 32)
    for count in args.streams:
        max_tokens, num_runs = (1000, 3 * args.runs) if count == 1 else (args.max_tokens, args.runs)
        costs: list[list[Cost]] = [[] for _ in services]
        for run in range(num_runs):
            for index in sorted(range(len(services)), reverse=run % 2 == 1):  # neither always goes first
                costs[index].append(await measure_cost(services[index], count, max_tokens))
                print(f"{count} streams, {services[index].name}: {costs[index][-1]}", flush=True)
        for measure in ("gateway and proxy", "target", "time") if len(services) == 2 else ():
            pairs = [((a.seconds(measure), 1), (b.seconds(measure), 1)) for a, b in zip(*costs, strict=True)]
            print(f"{count} streams, {measure}, this over the other: {paired_ratio(pairs)}")
    for over_s in args.arrive_over:
        for service in services[: None if args.overload_other else 1]:
            result = await overload(service, args.max_sequences + args.max_queued, args.max_tokens, over_s=over_s)
            print(f"{len(result.calls)} requests within {over_s:g} s, {service.name}: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?", help="another checkout, measured in turns with this one")
    parser.add_argument("--model", help="by default, two layers of random weights")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 64, 256])
    parser.add_argument("--max-tokens", type=int, default=200, help="of each of several streams")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--max-sequences", type=int, default=256)
    parser.add_argument("--max-queued", type=int, default=64)
    parser.add_argument("--arrive-over", type=float, nargs="*", default=[0], help="seconds, for each overload")
    parser.add_argument("--overload-other", action="store_true", help="which may take it minutes")
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        batch = {"max_sequences": args.max_sequences, "max_queued": args.max_queued}
        target = {"model": args.model or tiny_model(Path(folder)), "num_threads": 1}
        config = parse_config({"target": target, "draft": {"model": "none"}, "batch": batch})
        checkouts = {"this": THIS_CHECKOUT} | ({"other": args.checkout} if args.checkout else {})
        services = [stack.enter_context(serving(*each, config, Path(folder))) for each in checkouts.items()]
        asyncio.run(compare(services, args))


def tiny_model(folder: Path) -> str:
    from tests import tiny

    return tiny.save(tiny.build(), folder / "model")


if __name__ == "__main__":
    main()
