"""Mixed requests through a rolling update, kills of every part and a scale to zero: python -m benchmarks.soak

It starts a Ray cluster of five nodes on this machine, with two targets, a draft, and a gateway on each of two worker
nodes. It kills a target, the draft, the coordinator, a proxy, a gateway's whole node and a gateway. Then the service
idles until its models have stopped, and the load wakes them.

It fails unless no text changes, memory and KV pages come back, and the only calls cut are the HTTP calls of the killed
proxy, node or gateway. The Python client has both addresses, and must resume. HTTP calls go to either address, and as
behind a load balancer, one that refuses a connection is left out until it is healthy again.
"""

import asyncio
import itertools
import json
import random
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
import psutil

from benchmarks.cluster import local_cluster, tiny_pair
from benchmarks.harness import new_parser, positive, run
from deployments.settings.config import parse_config
from specdec_core.client import AsyncClient
from specdec_core.errors import SpecdecError

if TYPE_CHECKING:
    from tests.deployments.cluster.harness import GatewayNode, Service

NUM_REPLICAS = {"Gateway": 2, "Target": 2, "Draft": 1}
TITLES = {name: f":{name}" for name in NUM_REPLICAS} | {"Coordinator": "::Coordinator", "Proxy": "::ProxyActor"}
# Load is sampled often only where the size may change. It never calls for more than the minimum.
SCALING = {"max_replicas": 3, "sequences_per_replica": 10_000, "upscale_delay_s": 2, "downscale_delay_s": 1}
PATIENCE_S = 200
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


@dataclass(frozen=True)
class Cut:
    """An HTTP call that failed."""

    request_id: str
    node: "GatewayNode"
    started_s: float
    ended_s: float
    error: str


@dataclass(frozen=True)
class Kill:
    proxy_of: "GatewayNode | None"
    takes_gateway: bool
    at_s: float = field(default_factory=time.monotonic)


@dataclass
class Report:
    num_same: int = 0
    num_left: int = 0  # by their client, on purpose
    num_cut: int = 0  # with the proxy, node or gateway that was killed
    longest_s: float = 0.0
    problems: list[str] = field(default_factory=list)
    memory_mb: dict[str, tuple[int, int]] = field(default_factory=dict)  # the largest of each role, before and after

    def __str__(self) -> str:
        memory = ", ".join(f"{role} {before} to {after}" for role, (before, after) in self.memory_mb.items())
        return (
            f"{self.num_same} answers unchanged, {self.num_left} left by their clients, {self.num_cut} cut with their "
            f"proxy, node or gateway; the longest took {self.longest_s:.1f} s\nMemory in MB: {memory}\n"
        ) + ("\n".join(self.problems) or "No problems, and no KV page is held")


def processes(role: str) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (TITLES[role] in " ".join(process.cmdline()[:1]))
    return found


async def until(condition: Callable[[], Awaitable[bool]], what: str) -> None:
    try:
        async with asyncio.timeout(PATIENCE_S):
            while not await condition():
                await asyncio.sleep(0.5)
    except TimeoutError:
        raise SpecdecError(f"gave up waiting until {what}") from None


def service_args(target: str, draft: str, state_dir: Path) -> dict[str, Any]:
    """The service that `Soak` expects, for a cluster with two `GatewayNode`s."""
    from tests.deployments.cluster import harness

    gateway = {"resources": {"custom": {"gateway_node": 1}}, "autoscaling": {"min_replicas": 2, "max_replicas": 2}}
    targets, drafts = (SCALING | {"min_replicas": NUM_REPLICAS[role]} for role in ("Target", "Draft"))
    return harness.service_args(target, draft, state_dir, targets=targets, drafts=drafts, gateway=gateway)


class Soak:
    """The load goes to `nodes`, and the status is read at the head. `args` is the config that is deployed."""

    def __init__(self, head: "Service", nodes: Sequence["GatewayNode"], args: dict[str, Any]) -> None:
        self._head, self._nodes, self._args = head, nodes, args
        self._random = random.Random(0)
        self._report = Report()
        self._expected: dict[Case, Any] = {}
        self._refusing: set[GatewayNode] = set()
        self._cuts: list[Cut] = []
        self._kills: list[Kill] = []
        self._began_s = time.monotonic()

    async def run(self, num_requests: int, concurrency: int, pause_s: float = 0.0) -> Report:
        """The load goes on past `num_requests` until the last fault is over."""
        async with AsyncExitStack() as stack:
            self._http = {each: await stack.enter_async_context(each.http()) for each in (self._head, *self._nodes)}
            self._grpc = await stack.enter_async_context(self._client(self._nodes))
            await self._until_whole("the start")
            for api, options, _ in itertools.product(("whole", "stream", "grpc"), range(len(OPTIONS)), range(2)):
                case = Case(api, "word " * self._random.randint(1, 30), self._random.randint(2, 48), options)
                self._expected[case] = await self._ask(case, 0, uuid.uuid4().hex, self._choose_node())
            await self._load(concurrency, 0.0, lambda number: number < 4 * concurrency)
            before, self._report = _memory_mb(), Report(problems=self._report.problems)

            faults = asyncio.create_task(self._cause_faults())
            await self._load(concurrency, pause_s, lambda number: number < num_requests or not faults.done())
            await faults
            await until(lambda: self._is_empty(NUM_REPLICAS["Target"] + NUM_REPLICAS["Draft"]), "nothing is held")
            self._judge_memory(before)
            await self._sleep_and_wake(concurrency, pause_s)
        self._judge_cuts()
        return self._report

    def _client(self, nodes: Sequence["GatewayNode"]) -> AsyncClient:
        return AsyncClient([node.grpc_address for node in nodes], api_key=self._args["admin_key"])

    def _choose_node(self) -> "GatewayNode":
        return self._random.choice([node for node in self._nodes if node not in self._refusing] or self._nodes)

    def _note(self, event: str) -> None:
        print(f"{time.monotonic() - self._began_s:4.0f} s: {event}", file=sys.stderr, flush=True)

    async def _load(self, concurrency: int, pause_s: float, goes_on: Callable[[int], bool]) -> None:
        numbers = itertools.count()

        async def client() -> None:
            while goes_on(number := next(numbers)):
                await (self._leave_early(number) if number % 10 == 0 else self._check_one())
                await asyncio.sleep(pause_s)

        await asyncio.gather(*(client() for _ in range(concurrency)))

    async def _deploy(self, **sections: Any) -> None:
        from tests.deployments.cluster import harness

        self._args = self._args | sections
        await asyncio.to_thread(harness.deploy, parse_config(self._args))

    async def _cause_faults(self) -> None:
        """The update comes first, so that the replicas whose memory is measured have served most of the load."""
        old = [process for role in NUM_REPLICAS for process in processes(role)]

        async def have_stopped() -> bool:
            return not any(process.is_running() for process in old)

        # Every replica reads this key at its start, and it changes no answer.
        await self._deploy(health={"silent_after_s": self._args["health"]["silent_after_s"] + 1})
        await until(have_stopped, "the update has replaced every replica")
        await self._until_whole("a rolling update")
        for role in ("Target", "Draft", "Coordinator"):
            await self._kill_one(role)

        first, second = self._nodes
        proxy = psutil.Process(await asyncio.to_thread(first.proxy_pid))
        await self._kill_in_mid_stream(proxy.kill, first, second, takes_gateway=False)
        await self._until_whole("the kill of a proxy")
        await self._kill_in_mid_stream(second.kill, second, first, takes_gateway=True)
        second.start()  # Ray starts a node only from the main thread
        await self._until_whole("the kill of a node")
        await self._kill_one("Gateway")

    async def _kill_one(self, role: str) -> None:
        await asyncio.sleep(1)  # for the load to reach the newest replica
        processes(role)[0].kill()
        if role == "Gateway":
            self._kills.append(Kill(None, takes_gateway=True))
        await asyncio.sleep(1)
        await self._until_whole(f"the kill of a {role.lower()}")

    async def _kill_in_mid_stream(
        self, kill: Callable[[], None], doomed: "GatewayNode", other: "GatewayNode", *, takes_gateway: bool
    ) -> None:
        """The load's answers are short, so a long one makes sure that the Python client has something to resume."""
        options = {"max_tokens": 200, "ignore_eos": True}
        async with self._client([doomed, other]) as client:
            expected = await client.generate("word", **options)
            replies = client.stream("word", **options)
            token_ids = list((await anext(replies)).token_ids)
            self._kills.append(Kill(doomed, takes_gateway))
            await asyncio.to_thread(kill)
            token_ids += [token_id async for reply in replies for token_id in reply.token_ids]
        if token_ids != list(expected.token_ids):
            self._report.problems.append(f"a resumed stream gave {token_ids}, not {expected.token_ids}")

    async def _sleep_and_wake(self, concurrency: int, pause_s: float) -> None:
        async def is_asleep() -> bool:
            return not (processes("Target") or processes("Draft"))

        async def is_awake() -> bool:
            return self._report.num_same > num_same + concurrency and await self._num_linked_targets() == 1

        await self._deploy(target=self._args["target"] | {"autoscaling": SCALING | {"min_replicas": 0}})
        await until(is_asleep, "the targets and the draft have scaled to zero")
        self._note("scaled to zero")
        num_same = self._report.num_same
        waking = asyncio.create_task(until(is_awake, "a target and the draft are awake"))
        await self._load(concurrency, pause_s, lambda _: not waking.done())
        await waking
        self._note("awake")
        await until(lambda: self._is_empty(2), "nothing is held")

    async def _check_one(self) -> None:
        case, depth = self._random.choice(list(self._expected)), self._random.choice(["auto", 0, 3])
        request_id, started_s, node = uuid.uuid4().hex, time.monotonic(), self._choose_node()
        try:
            try:
                answer = await self._ask(case, depth, request_id, node)
            except httpx.ConnectError:  # nothing was sent
                self._refusing.add(node)
                node = self._choose_node()
                answer = await self._ask(case, depth, request_id, node)
        except (httpx.HTTPError, EOFError) as error:
            self._cuts.append(Cut(request_id, node, started_s, time.monotonic(), repr(error)))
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
                    await self._http[self._choose_node()].post("/v1/completions", json=long | {"prompt": "word"})
        self._report.num_left += 1

    async def _ask(
        self, case: Case, depth: object, request_id: str, node: "GatewayNode"
    ) -> dict[int, tuple[str, list[int]]]:
        """The text and the token ids of each choice. `node` is for HTTP, since the Python client chooses its own."""
        options = OPTIONS[case.options] | {"max_tokens": case.max_tokens}
        if case.api == "grpc":
            if options.pop("response_format", None):
                options["json_schema"] = SCHEMA
            replies = self._grpc.stream(case.prompt, depth=depth, **options)
            pieces = [(each.choice_index, each.text, list(each.token_ids)) async for each in replies]
        else:
            body = {"prompt": case.prompt, "return_token_ids": True, "speculation": {"depth": depth}} | options
            choices = await self._post(body | {"stream": case.api == "stream"}, request_id, node)
            pieces = [(choice["index"], choice["text"], choice["token_ids"]) for choice in choices]
        answer: dict[int, tuple[str, list[int]]] = {}
        for index, text, ids in pieces:
            earlier_text, earlier_ids = answer.get(index, ("", []))
            answer[index] = earlier_text + text, earlier_ids + ids
        return answer

    async def _post(self, body: dict[str, Any], request_id: str, node: "GatewayNode") -> list[dict[str, Any]]:
        response = await self._http[node].post("/v1/completions", json=body, headers={"x-request-id": request_id})
        if not body["stream"]:
            return list(response.raise_for_status().json()["choices"])
        *events, last = response.raise_for_status().text.strip().split("\n\n")
        if last != "data: [DONE]":
            raise EOFError(last)
        chunks = [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]
        return [choice for chunk in chunks for choice in chunk["choices"]]

    def _judge_memory(self, before: dict[str, int]) -> None:
        for role, after in _memory_mb().items():
            self._report.memory_mb[role] = before[role], after
            if after > before[role] + MAX_GROWTH_MB:
                self._report.problems.append(f"{role} has grown by {after - before[role]} MB")

    def _judge_cuts(self) -> None:
        """A call that a living gateway ended badly has a line in its log. A killed one wrote none for its own."""
        log_dir = Path(self._head.nodes.ray.head_node.get_logs_dir_path())
        logs = "".join(path.read_text(errors="replace") for path in log_dir.glob("serve/*Gateway*"))
        failed = {line.partition('"id": "')[2][:32] for line in logs.splitlines() if '"outcome": "ok"' not in line}
        for cut in self._cuts:
            kills = [kill for kill in self._kills if cut.started_s - 1 <= kill.at_s <= cut.ended_s]
            lost_proxy = any(kill.proxy_of is cut.node for kill in kills)
            lost_gateway = any(kill.takes_gateway for kill in kills) and cut.request_id not in failed
            if lost_proxy or lost_gateway:
                self._report.num_cut += 1
            else:
                self._report.problems.append(
                    f"request {cut.request_id} failed after {cut.ended_s - self._began_s:.0f} s of the run, "
                    f"and not with its proxy or gateway: {cut.error}"
                )

    async def _replicas(self) -> list[dict[str, Any]]:
        with suppress(httpx.HTTPError):
            replicas = (await self._http[self._head].get("/v1/speculation")).raise_for_status().json()["replicas"]
            return [each for each in replicas if psutil.pid_exists(each["pid"])]
        return []

    async def _num_linked_targets(self) -> int:
        return sum(
            each["link"]["state"] in ("up", "late") for each in await self._replicas() if each["role"] == "target"
        )

    async def _until_whole(self, event: str) -> None:
        await until(self._is_whole, f"the service is whole after {event}")
        self._refusing.clear()
        self._note(f"whole after {event}")

    async def _is_whole(self) -> bool:
        from ray import serve

        (application,) = (await asyncio.to_thread(serve.status)).applications.values()
        states = {name: dict(each.replica_states) for name, each in application.deployments.items()}
        return (
            states == {name: {"RUNNING": count} for name, count in NUM_REPLICAS.items()}
            and all(len(processes(name)) == count for name, count in NUM_REPLICAS.items())
            and await self._num_linked_targets() == NUM_REPLICAS["Target"]
            and all([await node.is_healthy() for node in self._nodes])
        )

    async def _is_empty(self, num_replicas: int) -> bool:
        held = [r["num_sequences"] + r["num_queued"] + r["kv"]["num_live_pages"] for r in await self._replicas()]
        return held == [0] * num_replicas


def _memory_mb() -> dict[str, int]:
    return {role: max(process.memory_info().rss for process in processes(role)) // 2**20 for role in TITLES}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--models", nargs=2, metavar=("TARGET", "DRAFT"), help="by default, two layers of random weights"
    )
    parser.add_argument("--requests", type=positive, default=2000)
    parser.add_argument("--concurrency", type=positive, default=32)
    parser.add_argument("--pause", type=float, default=1.0, help="seconds between a client's requests")
    args = parser.parse_args()
    with local_cluster("EveryNode") as (cluster, folder):
        from tests.deployments.cluster.harness import GatewayNode

        nodes = [GatewayNode(cluster) for _ in range(2)]
        config = service_args(*args.models or tiny_pair(folder), folder)
        with cluster.serving(config) as head:
            report = asyncio.run(Soak(head, nodes, config).run(args.requests, args.concurrency, args.pause))
    print(report)
    raise SystemExit(bool(report.problems))


if __name__ == "__main__":
    run(main)
