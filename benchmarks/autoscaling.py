"""Load, replicas and waiting time as targets rise, fall to zero and wake: python -m benchmarks.autoscaling CHART.png

It starts a Ray cluster of four nodes on this machine. The same burst is sent three times to one target, and Serve may
scale to one, two and then three. After that the service idles until no target is left, and a few requests wake it.

A small machine cannot run several real targets faster than one. So the target is a tiny model whose forward sleeps, as
though it waited for a GPU of its own. The times show how work is handed out, and say nothing of any model's speed.
"""

import asyncio
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import httpx
import numpy as np
from matplotlib.figure import Figure

from benchmarks.cluster import local_cluster, tiny_pair
from benchmarks.harness import new_parser, run
from deployments.profile.report import markdown_table
from deployments.settings.config import parse_config
from specdec_core.errors import SpecdecError

if TYPE_CHECKING:
    from tests.deployments.cluster.harness import Service

MAX_TARGETS = 3
NUM_SLOTS = 4  # of each target
FORWARD_S = 0.1
BURST_SIZE, NUM_TOKENS = 192, 12  # a burst lasts several times as long as a replica takes to start
SCALING = {"min_replicas": 0, "sequences_per_replica": NUM_SLOTS, "upscale_delay_s": 0.5, "downscale_delay_s": 3}
POLL_S = 0.2  # between readings of Serve's replicas
STEP_S = 0.01  # of the timeline
STAND_IN = f"A tiny model whose forward sleeps for {FORWARD_S:g} s stands in for a GPU. A target has {NUM_SLOTS} slots."
BLUE, ORANGE = "#2a6fb0", "#e08a2e"


@dataclass(frozen=True)
class Timing:
    sent_s: float
    started_s: float  # when it got a slot
    ended_s: float

    @property
    def waited_s(self) -> float:
        return self.started_s - self.sent_s


@dataclass(frozen=True)
class Burst:
    name: str
    timings: list[Timing]

    @property
    def sent_s(self) -> float:
        return min(each.sent_s for each in self.timings)

    @property
    def ended_s(self) -> float:
        return max(each.ended_s for each in self.timings)


@dataclass
class Recording:
    bursts: list[Burst] = field(default_factory=list)
    replicas: list[tuple[float, int, int]] = field(default_factory=list)  # the time, and the targets ready and starting
    texts: set[str] = field(default_factory=set)


class Timeline:
    """Counts at each step. They come from the answers and from Serve, and not from the gateway that is being judged."""

    def __init__(self, recording: Recording) -> None:
        read_s, ready, starting = np.array(recording.replicas).T
        self.times_s = np.arange(read_s[0], read_s[-1], STEP_S)
        latest = np.searchsorted(read_s, self.times_s, side="right") - 1
        self.ready, self.starting = ready[latest].astype(int), starting[latest].astype(int)
        timings = [each for burst in recording.bursts for each in burst.timings]
        self.waiting = sum(self.between(each.sent_s, each.started_s) for each in timings)
        self.running = sum(self.between(each.started_s, each.ended_s) for each in timings)

    def between(self, start_s: float, end_s: float) -> np.ndarray:
        return (start_s <= self.times_s) & (self.times_s < end_s)

    def joins_s(self, burst: Burst) -> np.ndarray:
        """When each target that joined during the burst became ready."""
        num_joined = np.diff(self.ready, prepend=self.ready[0]).clip(min=0)
        return np.repeat(self.times_s, num_joined * self.between(burst.sent_s, burst.ended_s))

    def longest_free_slot_s(self, burst: Burst) -> float:
        """How long a slot stayed free while a sequence waited, if slots are taken in the order that they came free."""
        ready_s = [burst.sent_s] * self.ready[np.searchsorted(self.times_s, burst.sent_s)] + [*self.joins_s(burst)]
        freed_s = sorted(ready_s * NUM_SLOTS + [each.ended_s for each in burst.timings])
        started_s = sorted(each.started_s for each in burst.timings)
        return max(0.0, *(start - free for start, free in zip(started_s, freed_s, strict=False)))


class Recorder:
    def __init__(self, service: "Service", args: dict[str, Any]) -> None:
        self._service, self._args = service, args
        self._recording = Recording()
        self._origin_s = time.monotonic()

    async def record(self) -> Recording:
        async with self._service.http() as http:
            await self._until_one_target(http)
            self._origin_s = time.monotonic()
            watching = asyncio.create_task(self._watch_replicas())
            await asyncio.sleep(1)
            for max_targets in range(1, MAX_TARGETS + 1):
                if max_targets > 1:
                    await self._allow(max_targets)
                    await self._until_one_target(http)
                await self._send(http, f"Up to {max_targets} targets" if max_targets > 1 else "1 target", BURST_SIZE)
            await self._until_asleep()
            await asyncio.sleep(3)
            await self._send(http, "Wake", NUM_SLOTS)
            await asyncio.sleep(1)
            watching.cancel()
        return self._recording

    def _now_s(self) -> float:
        return time.monotonic() - self._origin_s

    async def _send(self, http: httpx.AsyncClient, name: str, num_requests: int) -> None:
        timings = await asyncio.gather(*(self._ask(http) for _ in range(num_requests)))
        self._recording.bursts.append(Burst(name, timings))

    async def _ask(self, http: httpx.AsyncClient) -> Timing:
        body = {"prompt": "Once upon a time", "max_tokens": NUM_TOKENS, "temperature": 0, "ignore_eos": True}
        sent_s = self._now_s()
        answer = (await http.post("/v1/completions", json=body)).raise_for_status().json()
        ended_s, metrics = self._now_s(), answer["metrics"]
        self._recording.texts.add(answer["choices"][0]["text"])
        return Timing(sent_s, ended_s - (metrics["prefill_ms"] + metrics["decode_ms"]) / 1000, ended_s)

    async def _allow(self, max_targets: int) -> None:
        from tests.deployments.cluster import harness

        target = self._args["target"] | {"autoscaling": SCALING | {"max_replicas": max_targets}}
        await asyncio.to_thread(harness.deploy, parse_config(self._args | {"target": target}))
        await harness.until_running()

    async def _until_one_target(self, http: httpx.AsyncClient) -> None:
        from tests.deployments.cluster import harness

        async def is_reached() -> bool:
            await self._ask(http)  # which keeps the last target awake
            return harness.replica_states("Target") == {"RUNNING": 1}

        await harness.until(is_reached, "one target is left")

    async def _until_asleep(self) -> None:
        from tests.deployments.cluster import harness

        async def is_reached() -> bool:
            return not harness.replica_states("Target")

        await harness.until(is_reached, "no target is left")

    async def _watch_replicas(self) -> None:
        from tests.deployments.cluster import harness

        while True:
            states = await asyncio.to_thread(harness.replica_states, "Target")
            num_ready = states.get("RUNNING", 0) + states.get("UPDATING", 0)  # new limits do not interrupt a replica
            self._recording.replicas.append((self._now_s(), num_ready, states.get("STARTING", 0)))
            await asyncio.sleep(POLL_S)


def sleeping_target() -> type:
    """It is slow from its first forward on, since a new replica takes waiting work at once."""
    from deployments.service import serve_replicas

    class Target(serve_replicas.Target):
        async def start(self, launch_rank: Any = None) -> None:
            await super().start(launch_rank)
            runner = self.worker._engine.runner
            forward = runner.forward

            def slow_forward(*args: Any, **kwargs: Any) -> Any:
                time.sleep(FORWARD_S)
                return forward(*args, **kwargs)

            runner.forward = slow_forward

    return Target


def measure() -> Recording:
    with local_cluster() as (nodes, folder):
        from deployments import app
        from tests.deployments.cluster import harness

        nodes.add("target_node", 1)  # the cluster's own has room for two
        sections = {"batch": {"max_sequences": NUM_SLOTS, "max_queued": BURST_SIZE}, "speculation": {"max_depth": 0}}
        args = harness.service_args(tiny_pair(folder)[0], "none", folder, targets=SCALING, **sections)
        with mock.patch.object(app, "Target", sleeping_target()), nodes.serving(args) as service:
            return asyncio.run(Recorder(service, args).record())


def report(recording: Recording, timeline: Timeline) -> str:
    def row(burst: Burst) -> dict[str, Any]:
        during = timeline.between(burst.sent_s, burst.ended_s)
        joined_s = timeline.joins_s(burst) - burst.sent_s
        waits_s = [each.waited_s for each in burst.timings]
        return {
            "Burst": burst.name,
            "Requests": len(burst.timings),
            "Most targets": int(timeline.ready[during].max()),
            "Joined after, s": ", ".join(f"{each:.1f}" for each in joined_s) or "-",
            "Took, s": f"{burst.ended_s - burst.sent_s:.1f}",
            "Mean wait, s": f"{np.mean(waits_s):.1f}",
            "Longest wait, s": f"{max(waits_s):.1f}",
            "Longest free slot, s": f"{timeline.longest_free_slot_s(burst):.2f}",
        }

    return f"{STAND_IN}\n\n{markdown_table(map(row, recording.bursts))}"


def draw(recording: Recording, timeline: Timeline, path: Path) -> None:
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    load, replicas, waits = figure.subplots(3, sharex=True, height_ratios=(3, 2, 2.5))
    figure.suptitle(f"The same burst of {BURST_SIZE} requests as more targets may join, then sleep and a wake")
    load.set_title(STAND_IN, fontsize="small", color="0.35")
    times_s = timeline.times_s
    load.stackplot(times_s, timeline.running, timeline.waiting, labels=("Running", "Waiting"), colors=(BLUE, ORANGE))
    load.set(ylabel="Sequences", ylim=(0, 1.3 * BURST_SIZE), xlim=(0, times_s[-1]))
    replicas.stackplot(times_s, timeline.ready, timeline.starting, labels=("Ready", "Starting"), colors=(BLUE, "0.75"))
    replicas.set(ylabel="Target replicas", yticks=range(MAX_TARGETS + 1), ylim=(0, MAX_TARGETS + 0.4))
    for burst in recording.bursts:
        label = f"{burst.name}\n{burst.ended_s - burst.sent_s:.1f} s"
        load.text((burst.sent_s + burst.ended_s) / 2, 1.04 * BURST_SIZE, label, ha="center", va="bottom")
        starts_s, waits_s = zip(*((each.started_s, each.waited_s) for each in burst.timings), strict=True)
        dots = waits.scatter(starts_s, waits_s, s=10, color=ORANGE)
        for axes in (load, replicas, waits):
            axes.axvspan(burst.sent_s, burst.ended_s, color="0.95", zorder=0)
    dots.set_label("A request, as it gets a slot")
    waits.set(ylabel="Time waited, s", xlabel="Seconds", ylim=(0, None))
    load.legend(loc="center right", reverse=True)
    replicas.legend(loc="upper left", reverse=True)
    waits.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("chart", type=Path, metavar="CHART.png")
    chart = parser.parse_args().chart
    if not chart.parent.is_dir():
        parser.error(f"there is no folder {chart.parent}")
    recording = measure()
    timeline = Timeline(recording)
    print(report(recording, timeline))
    draw(recording, timeline, chart)
    if len(recording.texts) > 1:
        raise SpecdecError(f"the same request got {len(recording.texts)} different texts")


if __name__ == "__main__":
    run(main)
