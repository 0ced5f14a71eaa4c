"""The Target and Draft deployments: the replicas, with the hooks that Serve calls and the leases that pair them."""

import os
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.service import lease
from deployments.service.autoscaling import LOAD_METRIC
from deployments.service.coordinator_actor import CoordinatorClient
from deployments.service.draft import DraftReplica
from deployments.service.ranks import RankActor
from deployments.service.replica import Blueprint, ReplicaContext
from deployments.service.target import TargetReplica
from specdec_core.settings import ModelSettings


class Target(TargetReplica):
    async def __init__(self, blueprint: Blueprint, draft: DeploymentHandle | None) -> None:  # type: ignore[misc]
        config = blueprint.config
        super().__init__(blueprint, replica_context(blueprint))
        _use_all_cores(config.target)
        await self.start(launch_rank=partial(RankActor, config.target, ray.util.get_current_placement_group()))
        if draft is not None:
            open_lease = draft.options(method_name="lease", stream=True).remote
            holder = lease.LeaseHolder(self.worker, open_lease, self.wants_draft, config.health.silent_after_s)
            self._tasks.repeat(holder.renew, pause_s=0)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD_METRIC: self.feeds.take_peak_demand()}

    async def __del__(self) -> None:
        """Serve calls this to stop the replica, and gives it `health.drain_s`."""
        await self.stop()


class Draft(DraftReplica):
    async def __init__(self, blueprint: Blueprint) -> None:  # type: ignore[misc]
        super().__init__(blueprint, replica_context(blueprint))
        _use_all_cores(blueprint.config.draft)
        await self.start()
        self._grantor = lease.Grantor(self.address, self.token)

    async def lease(self) -> AsyncGenerator[lease.Grant, None]:
        return self._grantor.grant()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD_METRIC: self.server.snapshot().num_sequences}

    async def __del__(self) -> None:
        """Serve calls this once the leases have ended."""
        await self.stop()

    def status(self) -> dict[str, Any]:
        return super().status() | {"num_leases": self._grantor.num_leases}


def replica_context(blueprint: Blueprint) -> ReplicaContext:
    replica_id = str(serve.get_replica_context().replica_id.unique_id)
    return ReplicaContext(replica_id, ray.util.get_node_ip_address(), CoordinatorClient(blueprint))


def _use_all_cores(model: ModelSettings) -> None:
    """Set OpenMP's threads, before torch is imported. Ray would allow one for each CPU reserved, and at least one."""
    os.environ["OMP_NUM_THREADS"] = str(model.num_threads or psutil.cpu_count(logical=False) or 1)
