"""Mixed requests through a rolling update and kills of every part: python -m benchmarks.soak

It starts a Ray of its own, with two gateways, two targets and a draft, and fails unless no text changes, only the
killed gateway's HTTP calls are cut, and memory and KV pages come back.
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil

from deployments.settings.config import ServiceConfig, parse_config
from specdec_core.client import AsyncClient
from specdec_core.errors import SpecdecError

NUM_REPLICAS = {"Gateway": 2, "Target": 2, "Draft": 1}
TITLES = {name: f":{name}" for name in NUM_REPLICAS} | {"Coordinator": "::Coordinator", "Proxy": "::ProxyActor"}
PATIENCE_S = 600
MAX_GROWTH_MB = 40
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 30}
OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95, "seed": 7},
    {"temperature": 0, "frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.2},
    {"temperature": 0, "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": SCHEMA}}},
    {"temperature": 0.8, "seed": 11, "n": 2},
]


@dataclass(frozen=True)
class Case:
    api: str  # "whole" or "stream" for HTTP, or "grpc"
    prompt: str
    max_tokens: int
    options: int


@dataclass
class Report:
    num_same: int = 0
    num_left: int = 0  # by their client, on purpose
    num_cut: int = 0  # with the gateway that was killed
    longest_s: float = 0.0
    problems: list[str] = field(default_factory=list)
    memory_mb: dict[str, tuple[int, int]] = field(default_factory=dict)  # the largest of each role, before and after

    def __str__(self) -> str:
        memory = ", ".join(f"{role} {before} to {after}" for role, (before, after) in self.memory_mb.items())
        return (
            f"{self.num_same} answers unchanged, {self.num_left} left by their clients, {self.num_cut} cut with their "
            f"gateway; the longest took {self.longest_s:.1f} s\nMemory in MB: {memory}\n"
        ) + ("\n".join(self.problems) or "No problems, and no KV page is held")


def processes(role: str) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (TITLES[role] in " ".join(process.cmdline()[:1]))
    return found


async def until(condition: Callable[[], Awaitable[bool]]) -> None:
    async with asyncio.timeout(PATIENCE_S):
        while not await condition():
            await asyncio.sleep(0.5)


class Soak:
    """The service runs on a Ray that this process started. `update` deploys a config that restarts every replica."""

    def __init__(self, http: httpx.AsyncClient, grpc: AsyncClient, update: Callable[[], None], log_dir: str) -> None:
        self._http, self._grpc, self._update, self._log_dir = http, grpc, update, Path(log_dir)
        self._random = random.Random(0)
        self._report = Report()
        self._expected: dict[Case, Any] = {}
        self._cut: dict[str, tuple[float, float, str]] = {}  # by request id: its start, its end and its error
        self._gateway_killed_s = float("inf")

    async def run(self, num_requests: int, concurrency: int, pause_s: float = 0.0) -> Report:
        """The load goes on past `num_requests` until the last fault is over."""
        await until(self._is_whole)
        for api, options, _ in itertools.product(("whole", "stream", "grpc"), range(len(OPTIONS)), range(2)):
            case = Case(api, "word " * self._random.randint(1, 30), self._random.randint(2, 48), options)
            self._expected[case] = await self._ask(case, 0, uuid.uuid4().hex)
        await self._load(concurrency, 0.0, lambda number: number < 4 * concurrency)
        before, self._report = _memory_mb(), Report(problems=self._report.problems)

        faults = asyncio.create_task(self._cause_faults())
        await self._load(concurrency, pause_s, lambda number: number < num_requests or not faults.done())
        await faults
        await until(self._is_empty)
        self._judge_cuts()
        for role, after in _memory_mb().items():
            self._report.memory_mb[role] = before[role], after
            if after > before[role] + MAX_GROWTH_MB:
                self._report.problems.append(f"{role} has grown by {after - before[role]} MB")
        return self._report

    async def _load(self, concurrency: int, pause_s: float, goes_on: Callable[[int], bool]) -> None:
        numbers = itertools.count()

        async def client() -> None:
            while goes_on(number := next(numbers)):
                await (self._leave_early(number) if number % 10 == 0 else self._check_one())
                await asyncio.sleep(pause_s)

        await asyncio.gather(*(client() for _ in range(concurrency)))

    async def _cause_faults(self) -> None:
        """The update comes first, so that the replicas whose memory is measured have served most of the load."""
        old = [process for role in NUM_REPLICAS for process in processes(role)]
        await asyncio.to_thread(self._update)

        async def is_updated() -> bool:
            return not any(process.is_running() for process in old) and await self._is_whole()

        await until(is_updated)
        for role in ("Target", "Draft", "Coordinator", "Gateway"):
            await asyncio.sleep(1)  # for the load to reach the newest replica
            processes(role)[0].kill()
            if role == "Gateway":
                self._gateway_killed_s = time.monotonic()
            await asyncio.sleep(1)
            await until(self._is_whole)

    async def _check_one(self) -> None:
        case, depth = self._random.choice(list(self._expected)), self._random.choice(["auto", 0, 3])
        request_id, started_s = uuid.uuid4().hex, time.monotonic()
        try:
            answer = await self._ask(case, depth, request_id)
        except (httpx.HTTPError, EOFError) as error:
            self._cut[request_id] = started_s, time.monotonic(), repr(error)
        except SpecdecError as error:
            self._report.problems.append(f"{case} failed: {error!r}")
        else:
            self._report.longest_s = max(self._report.longest_s, time.monotonic() - started_s)
            if answer == self._expected[case]:
                self._report.num_same += 1
            else:
                self._report.problems.append(f"{case} at depth {depth} gave {answer}, not {self._expected[case]}")

    async def _leave_early(self, number: int) -> None:
        long = {"max_tokens": 900, "ignore_eos": True}
        if number % 20:
            async with aclosing(self._grpc.stream("word", **long)) as replies:
                await anext(replies)
        else:
            with suppress(TimeoutError, httpx.HTTPError):
                async with asyncio.timeout(self._random.uniform(0, 0.2)):
                    await self._http.post("/v1/completions", json=long | {"prompt": "word"})
        self._report.num_left += 1

    async def _ask(self, case: Case, depth: object, request_id: str) -> dict[int, tuple[str, list[int]]]:
        """The text and the token ids of each choice."""
        options = OPTIONS[case.options] | {"max_tokens": case.max_tokens}
        if case.api == "grpc":
            if options.pop("response_format", None):
                options["json_schema"] = SCHEMA
            replies = self._grpc.stream(case.prompt, depth=depth, **options)
            pieces = [(each.choice_index, each.text, list(each.token_ids)) async for each in replies]
        else:
            body = {"prompt": case.prompt, "return_token_ids": True, "speculation": {"depth": depth}} | options
            choices = await self._post(body | {"stream": case.api == "stream"}, request_id)
            pieces = [(choice["index"], choice["text"], choice["token_ids"]) for choice in choices]
        answer: dict[int, tuple[str, list[int]]] = {}
        for index, text, ids in pieces:
            earlier_text, earlier_ids = answer.get(index, ("", []))
            answer[index] = earlier_text + text, earlier_ids + ids
        return answer

    async def _post(self, body: dict[str, Any], request_id: str) -> list[dict[str, Any]]:
        response = await self._http.post("/v1/completions", json=body, headers={"x-request-id": request_id})
        if not body["stream"]:
            return list(response.raise_for_status().json()["choices"])
        *events, last = response.raise_for_status().text.strip().split("\n\n")
        if last != "data: [DONE]":
            raise EOFError(last)
        return [choice for event in events for choice in json.loads(event.removeprefix("data: "))["choices"]]

    def _judge_cuts(self) -> None:
        """A call that a living gateway ended badly has a line in its log. The killed one wrote none for its own."""
        logs = "".join(path.read_text(errors="replace") for path in self._log_dir.glob("serve/*Gateway*"))
        failed = {line.partition('"id": "')[2][:32] for line in logs.splitlines() if '"outcome": "ok"' not in line}
        for request_id, (started_s, ended_s, error) in self._cut.items():
            if request_id not in failed and started_s - 1 <= self._gateway_killed_s <= ended_s:
                self._report.num_cut += 1
            else:
                self._report.problems.append(f"request {request_id} failed, and not with its gateway: {error}")

    async def _replicas(self) -> list[dict[str, Any]]:
        with suppress(httpx.HTTPError):
            replicas = (await self._http.get("/v1/speculation")).raise_for_status().json()["replicas"]
            return [each for each in replicas if psutil.pid_exists(each["pid"])]
        return []

    async def _is_whole(self) -> bool:
        from ray import serve

        (application,) = (await asyncio.to_thread(serve.status)).applications.values()
        states = {name: dict(each.replica_states) for name, each in application.deployments.items()}
        links = [each["link"]["state"] for each in await self._replicas() if each["role"] == "target"]
        return (
            states == {name: {"RUNNING": count} for name, count in NUM_REPLICAS.items()}
            and all(len(processes(name)) == count for name, count in NUM_REPLICAS.items())
            and len(links) == NUM_REPLICAS["Target"]
            and set(links) <= {"up", "late"}
        )

    async def _is_empty(self) -> bool:
        held = [r["num_sequences"] + r["num_queued"] + r["kv"]["num_live_pages"] for r in await self._replicas()]
        return held == [0] * (NUM_REPLICAS["Target"] + NUM_REPLICAS["Draft"])


def _memory_mb() -> dict[str, int]:
    return {role: max(process.memory_info().rss for process in processes(role)) // 2**20 for role in TITLES}


def restarting_all(config: ServiceConfig) -> ServiceConfig:
    """Every replica reads this key at its start, and it changes no answer."""
    health = config.health.model_copy(update={"silent_after_s": config.health.silent_after_s + 1})
    return config.model_copy(update={"health": health})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs=2, metavar=("TARGET", "DRAFT"), help="by default, two layers of random weights"
    )
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--pause", type=float, default=1.0, help="seconds between a client's requests")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, draft = args.models or tiny_pair(Path(folder))
        two = {"autoscaling": {"min_replicas": 2, "max_replicas": 2}}
        models = {"target": {"model": target, "num_threads": 1} | two, "draft": {"model": draft, "num_threads": 1}}
        report = run(parse_config(models | {"gateway": two, "http_port": 0, "grpc_port": 0, "state_dir": folder}), args)
    print(report)
    raise SystemExit(bool(report.problems))


def run(config: ServiceConfig, args: argparse.Namespace) -> Report:
    from deployments.local.run import run_service

    with run_service(config) as service:
        from ray import serve

        from deployments import app

        def update() -> None:
            application = app.build_from(restarting_all(service.config))
            serve.run_many([serve.RunTarget(application, name=app.APP_NAME)], wait_for_applications_running=False)

        async def soak() -> Report:
            key = service.config.client_key
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            http = httpx.AsyncClient(base_url=service.http_url, headers=headers, timeout=PATIENCE_S, trust_env=False)
            async with http, AsyncClient(service.grpc_address, api_key=key) as grpc:
                return await Soak(http, grpc, update, service.log_dir).run(args.requests, args.concurrency, args.pause)

        return asyncio.run(soak())


def tiny_pair(folder: Path) -> tuple[str, str]:
    from tests import tiny

    return tiny.save(tiny.build(), folder / "target"), tiny.save(tiny.disturbed(tiny.build()), folder / "draft")


if __name__ == "__main__":
    main()
