"""What target and draft replicas share on either runtime: their settings, their health, and their check-ins."""

import asyncio
import contextlib
import dataclasses
import gc
import os
import resource
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from deployments.service.coordinator import CHECK_IN_PERIOD_S, CoordinatorCalls, LiveSettings
from deployments.settings.config import ServiceConfig
from specdec_core.errors import Unavailable
from specdec_core.settings import ModelSettings

if TYPE_CHECKING:
    from specdec_core.draft_server.server import DraftSnapshot
    from specdec_core.engine.snapshot import TargetSnapshot
    from specdec_core.link.transport import LinkTls
    from specdec_core.runner.interface import KvUsage, RunnerInfo

MAX_HEARTBEAT_S = 10.0  # well within the silence after which the coordinator drops a target's report


@dataclass(frozen=True)
class Blueprint:
    """The settings that every replica of one application is built from."""

    config: ServiceConfig
    settings: LiveSettings
    compatibility_hash: str
    code_hash: str
    link_token: str | None = field(repr=False)  # None: each draft replica draws its own
    card_share: float | None = None  # of the one GPU that the two divide by their needs

    def model(self, *, is_draft: bool) -> ModelSettings:
        target, draft = self.config.target.settings(), self.config.draft.settings()
        if self.card_share:
            from specdec_core.loading.fit import split_gpu_memory

            target, draft = split_gpu_memory(dataclasses.replace(target, gpu_memory_share=self.card_share), draft)
        return draft if is_draft else target

    def link_tls(self) -> "LinkTls | None":
        from specdec_core.link.transport import LinkTls

        files = self.config.link.model_dump()
        return LinkTls(**files) if any(files.values()) else None


@dataclass(frozen=True)
class ReplicaContext:
    """What the runtime gives one replica."""

    replica_id: str
    node_ip: str
    coordinator: CoordinatorCalls


class Replica:
    """Keeps the coordinator's copy of its status current. At rest it only sends a heartbeat."""

    _is_running = False  # Serve also stops a replica whose start failed

    def __init__(self, blueprint: Blueprint, context: ReplicaContext) -> None:
        self._blueprint = blueprint
        self._context = context
        self._tasks = BackgroundTasks()
        self._heartbeat_s = min(blueprint.config.health.silent_after_s / 2, MAX_HEARTBEAT_S)
        self._sent_status: dict[str, Any] | None = None

    def find_fault(self) -> str | None:
        """Why this replica must be replaced, if it must."""
        raise NotImplementedError

    def status(self) -> dict[str, Any]:
        """Its entry of `replicas` in GET /v1/speculation."""
        raise NotImplementedError

    async def check_health(self) -> None:
        self._tasks.check()
        if fault := self.find_fault():
            raise Unavailable(fault)

    def _start_check_ins(self) -> None:
        self._tasks.repeat(lambda: self._check_in(self._heartbeat_s), pause_s=0)
        self._tasks.repeat(self._check_in_if_changed, pause_s=CHECK_IN_PERIOD_S)
        self._is_running = True

    async def _check_in(self, wait_s: float) -> None:
        await self._send_status(None, wait_s)

    async def _check_in_if_changed(self) -> None:
        if self.status() != self._sent_status:
            await self._check_in(wait_s=0)

    async def _send_status(self, held: LiveSettings | None, wait_s: float) -> LiveSettings:
        self._sent_status = self.status()
        return await self._context.coordinator.call("check_in", self._sent_status, held, wait_s)

    async def _check_out(self) -> None:
        self._is_running = False
        self._tasks.stop()
        with contextlib.suppress(Unavailable):
            await self._context.coordinator.call("check_out", self._context.replica_id)

    def _fault_in(self, snapshot: "TargetSnapshot | DraftSnapshot") -> str | None:
        if not snapshot.is_alive:
            return "the model's thread has ended"
        if snapshot.fault:
            return snapshot.fault
        if snapshot.stalled_s > self._blueprint.config.health.stuck_after_s:
            return f"one round has run for {snapshot.stalled_s:.0f} s, past health.stuck_after_s"
        return None

    def _describe(self, role: str, info: "RunnerInfo", kv: "KvUsage", **counts: Any) -> dict[str, Any]:
        import torch

        peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "role": role,
            "id": self._context.replica_id,
            "node": self._context.node_ip,
            "pid": os.getpid(),
            **dataclasses.asdict(info),
            **counts,
            "kv": dataclasses.asdict(kv),
            "peak_host_bytes": peak_rss if sys.platform == "darwin" else peak_rss * 1024,
            "peak_gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0,
        }


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Turn off garbage collection for a large import. It makes no garbage, and collecting takes a third of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class BackgroundTasks:
    """Loops that last as long as the replica. One that has ended makes the replica unhealthy."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []

    def repeat(self, step: Callable[[], Awaitable[None]], *, pause_s: float) -> None:
        async def loop() -> None:
            while True:
                try:
                    await step()
                except Unavailable:  # the coordinator, which will be back
                    await asyncio.sleep(CHECK_IN_PERIOD_S)
                await asyncio.sleep(pause_s)

        self._tasks.append(asyncio.create_task(loop()))

    def check(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    def stop(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()
