"""The Gateway deployment: both APIs, in front of the target replicas."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.grpc.methods import GrpcApi
from deployments.api.http import create_app
from deployments.service import replica, serve_patches
from deployments.service.coordinator import ABANDONED_AFTER_S, LiveSettings
from deployments.service.coordinator_actor import CoordinatorClient
from deployments.service.feed.messages import JoinRequest
from deployments.service.gateway.backend import PoolBackend
from deployments.service.gateway.discovery import TargetDiscovery, call_all
from deployments.service.gateway.load_shedding import CapacityReporter
from deployments.service.gateway.totals import Counts
from deployments.settings.config import ServiceConfig, parse_config

EXCHANGE_PERIOD_S = 5.0  # a gateway that is killed takes the counts of this long with it


@serve.ingress()
class Gateway(GrpcApi):
    _is_started = False

    async def __init__(self, blueprint: replica.Blueprint, target: DeploymentHandle) -> None:  # type: ignore[misc]
        serve_patches.check_node()
        self._backend = RayBackend(blueprint)
        with replica.gc_paused():
            self.service = self._backend.create_service(blueprint.config)
        await self._backend.start(target)
        self._is_started = True

    def __serve_build_asgi_app__(self) -> FastAPI:
        app, backend = create_app(self.service), self._backend
        app.add_middleware(CapacityReporter, lambda: backend.pool.capacity, backend.metrics.record_refusals)
        return app

    async def reconfigure(self, user_config: Mapping[str, Any]) -> None:
        """Serve calls this when the replica starts, and after each deployment that leaves it running."""
        config = parse_config(user_config["config"])
        self._backend.configure(config, LiveSettings(user_config["revision"], config.speculation))
        self.service.pacer.chunks_per_s = config.gateway.max_chunks_per_s

    async def exchange_counts(self, by_gateway: dict[str, Counts]) -> dict[str, Counts]:
        totals = self._backend.metrics.totals
        totals.merge(by_gateway)
        totals.refresh()
        return totals.by_gateway

    async def check_health(self) -> None:
        self._backend.tasks.check()

    async def __del__(self) -> None:
        """Serve calls this once the requests have ended."""
        if self._is_started:
            self._is_started = False
            await self._backend.stop()
            await self.service.calls.close()


class RayBackend(PoolBackend):
    """Adds what only a cluster has: targets that come and go, and other gateways."""

    def __init__(self, blueprint: replica.Blueprint) -> None:
        coordinator = CoordinatorClient(blueprint)
        coordinator.start()
        self._id = str(serve.get_replica_context().replica_id.unique_id)
        super().__init__(blueprint.config, coordinator, self._id)
        self.tasks = replica.BackgroundTasks()
        self._blueprint = blueprint

    async def start(self, target: DeploymentHandle) -> None:
        blueprint, context = self._blueprint, serve.get_replica_context()
        address = await self.pool.listen(ray.util.get_node_ip_address())
        request = JoinRequest(address, blueprint.compatibility_hash, blueprint.settings)
        self._discovery = TargetDiscovery(self.pool, target, request, blueprint.config.target)
        self._gateways = serve.get_deployment_handle(context.deployment, context.app_name)
        self._gateway_replicas = serve_patches.RunningReplicas(self._gateways)
        await self._discovery.wait_for_compatible_target()
        self.tasks.repeat(self._discovery.step, pause_s=0)
        self.tasks.repeat(self._share_new_counts, pause_s=EXCHANGE_PERIOD_S)
        self.tasks.repeat(lambda: self._coordinator.call("keep_alive"), pause_s=ABANDONED_AFTER_S / 6)

    def configure(self, config: ServiceConfig, settings: LiveSettings) -> None:
        self.pool.batch, self.pool.health = config.batch, config.health
        self._discovery.configure(dataclasses.replace(self._discovery.request, settings=settings), config.target)

    async def stop(self) -> None:
        self.tasks.stop()
        await self.pool.close()
        await self._exchange_counts()

    async def is_ready(self) -> bool:
        """Targets that sleep or wake are healthy. Work that waits after a crash is not."""
        is_failing = self.pool.last_loss is not None and self.pool.num_waiting > 0
        return await super().is_ready() or (self._discovery.may_sleep and not is_failing)

    def explain_wait(self) -> str:
        if lacking := self._discovery.lacking:
            return f"no target replica is ready: waiting for a node with {' and '.join(lacking)}"
        return super().explain_wait()

    async def render_metrics(self) -> bytes:
        await self._exchange_counts()
        return await super().render_metrics()

    async def _share_new_counts(self) -> None:
        if self.metrics.totals.refresh():
            await self._exchange_counts()

    async def _exchange_counts(self) -> None:
        if self._gateway_replicas.ids - {self._id}:
            totals = self.metrics.totals
            totals.refresh()
            for by_gateway in await call_all(self._gateways, "exchange_counts", totals.by_gateway):
                totals.merge(by_gateway)
