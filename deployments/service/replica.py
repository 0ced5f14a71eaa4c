"""What Target and Draft replicas have in common: their threads, their identity, their health and their status."""

import asyncio
import dataclasses
import gc
import os
import resource
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import psutil
import ray
from ray import serve

from deployments.service.coordinator import CHECK_IN_PERIOD_S, CoordinatorClient, LiveSettings, actor_address
from deployments.settings.config import ServiceConfig
from specdec_core.errors import Unavailable
from specdec_core.settings import ModelSettings

if TYPE_CHECKING:
    from specdec_core.draft_server.server import DraftSnapshot
    from specdec_core.engine.snapshot import TargetSnapshot
    from specdec_core.link.transport import LinkTls
    from specdec_core.runner.interface import KvUsage, RunnerInfo


@dataclass(frozen=True)
class Blueprint:
    """What the builder gives every deployment."""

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

    def coordinator(self) -> CoordinatorClient:
        app_name = serve.get_replica_context().app_name
        address = actor_address(app_name, self.config.state_dir, self.code_hash)
        return CoordinatorClient(address, self.config.state_dir, self.settings, self.config.health.silent_after_s)

    def link_tls(self) -> "LinkTls | None":
        from specdec_core.link.transport import LinkTls

        files = self.config.link.model_dump()
        return LinkTls(**files) if any(files.values()) else None

    def find_fault(self, snapshot: "TargetSnapshot | DraftSnapshot") -> str | None:
        if not snapshot.is_alive:
            return "the model's thread has ended"
        if snapshot.fault:
            return snapshot.fault
        if snapshot.stalled_s > self.config.health.stuck_after_s:
            return f"one round has run for {snapshot.stalled_s:.0f} s, past health.stuck_after_s"
        return None


def claim_cores(model: ModelSettings) -> None:
    """Call before torch is imported. Ray allows a process as many threads as it reserved CPUs, and at least one."""
    os.environ["OMP_NUM_THREADS"] = str(model.num_threads or psutil.cpu_count(logical=False) or 1)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For large imports. What they make is never garbage, and looking through it takes a third of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def replica_id() -> str:
    return str(serve.get_replica_context().replica_id.unique_id)


def describe(role: str, info: "RunnerInfo", kv: "KvUsage", **counts: Any) -> dict[str, Any]:
    """One entry of `replicas` in GET /v1/speculation."""
    import torch

    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "role": role,
        "id": replica_id(),
        "node": ray.util.get_node_ip_address(),
        "pid": os.getpid(),
        **dataclasses.asdict(info),
        **counts,
        "kv": dataclasses.asdict(kv),
        "peak_host_bytes": peak_rss if sys.platform == "darwin" else peak_rss * 1024,
        "peak_gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0,
    }


class BackgroundTasks:
    """Loops that last as long as the replica. One that has ended makes the replica unhealthy."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []

    def repeat(self, chore: Callable[[], Awaitable[None]], *, pause_s: float) -> None:
        async def loop() -> None:
            while True:
                try:
                    await chore()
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
