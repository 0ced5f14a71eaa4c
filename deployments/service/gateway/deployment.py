"""The Gateway deployment: both APIs, in front of the target replicas."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.common.backend import Backend, FinishedRequest
from deployments.api.common.service import Service
from deployments.api.grpc.methods import GrpcApi
from deployments.api.http import create_app
from deployments.service import replica
from deployments.service.coordinator import ABANDONED_AFTER_S, LiveSettings
from deployments.service.gateway.fleet import Fleet, FleetLimits
from deployments.service.gateway.invitations import Invitation, Inviter, ask_all
from deployments.service.gateway.load_shedding import CapacityReporter
from deployments.service.gateway.metrics import Metrics
from deployments.service.gateway.tally import Counts
from deployments.service.placement import LOAD_SHEDDER_ENV
from deployments.settings.config import ServiceConfig, parse_config
from specdec_core.errors import Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate

SCRAPE_TIMEOUT_S = 5.0  # Prometheus gives up at 10, and would lose the counters along with the gauges
TALLY_PERIOD_S = 5.0  # a gateway that is killed takes the counts of this long with it


@serve.ingress()
class Gateway(GrpcApi):
    _is_started = False

    async def __init__(self, blueprint: replica.Blueprint, target: DeploymentHandle) -> None:  # type: ignore[misc]
        config = blueprint.config
        self._backend = RayBackend(blueprint)
        with replica.lasting_objects():
            self.service = Service(config.target.settings(), self._backend, config.api)
        await self._backend.start(target)
        self._is_started = True

    def __serve_build_asgi_app__(self) -> FastAPI:
        app, backend = create_app(self.service), self._backend
        if LOAD_SHEDDER_ENV.items() <= os.environ.items():  # this process has the environment of the proxy's node
            app.add_middleware(CapacityReporter, lambda: backend.fleet.capacity, backend.metrics.record_refusals)
        return app

    async def reconfigure(self, user_config: Mapping[str, Any]) -> None:
        """Serve calls this when the replica starts, and after each deployment that leaves it running."""
        config = parse_config(user_config["config"])
        self._backend.configure(config, LiveSettings(user_config["revision"], config.speculation))
        self.service.pacer.chunks_per_s = config.gateway.max_chunks_per_s

    async def trade_counts(self, ledger: dict[str, Counts]) -> dict[str, Counts]:
        tally = self._backend.metrics.tally
        tally.merge(ledger)
        tally.count()
        return tally.ledger

    async def check_health(self) -> None:
        self._backend.tasks.check()

    async def __del__(self) -> None:
        """Serve calls this once the requests have ended."""
        if self._is_started:
            self._is_started = False
            await self._backend.stop()
            await self.service.calls.close()


class RayBackend(Backend):
    """The APIs' `Backend`, over the target replicas, the other gateways and the coordinator."""

    def __init__(self, blueprint: replica.Blueprint) -> None:
        self.metrics = Metrics(replica.replica_id())
        self.tasks = replica.BackgroundTasks()
        self._blueprint = blueprint
        self._coordinator = blueprint.coordinator()
        self._coordinator.start()
        self.fleet = Fleet(_limits(blueprint.config), self.metrics.record_resume)

    async def start(self, target: DeploymentHandle) -> None:
        blueprint, context = self._blueprint, serve.get_replica_context()
        address = await self.fleet.listen(ray.util.get_node_ip_address())
        invitation = Invitation(address, blueprint.compatibility_hash, blueprint.settings)
        self._inviter = Inviter(self.fleet, target, invitation, blueprint.config.target.resources)
        self._gateways = serve.get_deployment_handle(context.deployment, context.app_name)
        await self._inviter.wait_for_compatible_target()
        self.tasks.repeat(self._inviter.invite, pause_s=0)
        self.tasks.repeat(self._share_new_counts, pause_s=TALLY_PERIOD_S)
        self.tasks.repeat(lambda: self._coordinator.call("stay"), pause_s=ABANDONED_AFTER_S / 6)

    def configure(self, config: ServiceConfig, settings: LiveSettings) -> None:
        self.fleet.limits = _limits(config)
        self._inviter.needs = config.target.resources
        self._inviter.invitation = dataclasses.replace(self._inviter.invitation, settings=settings)

    async def stop(self) -> None:
        self.tasks.stop()
        await self.fleet.close()
        await self._trade_counts()

    def admit(self) -> contextlib.AbstractContextManager[None]:
        return self.fleet.admit()

    async def generate(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        async with contextlib.aclosing(self.fleet.generate(request)) as updates:
            async for update in updates:
                if update.round is not None:
                    self.metrics.record_round(update.round)
                yield update

    async def is_ready(self) -> bool:
        """From the feeds' heartbeats, so it waits for nobody. It needs neither the coordinator nor a draft."""
        return bool(self.fleet.targets)

    def explain_wait(self) -> str:
        return self._inviter.explain_wait()

    async def speculation_status(self) -> dict[str, Any]:
        settings, pairs, replicas = await self._coordinator.call("status")
        drafters = dict.fromkeys(name for each in replicas for name in each.get("drafters", ()))
        return {"settings": dataclasses.asdict(settings), "drafters": [*drafters], "pairs": pairs, "replicas": replicas}

    async def update_speculation(self, changes: dict[str, Any]) -> dict[str, Any]:
        if refusal := await self._coordinator.call("change_settings", changes):
            raise refusal
        return await self.speculation_status()

    async def render_metrics(self) -> bytes:
        status = None
        await self._trade_counts()
        with contextlib.suppress(TimeoutError, Unavailable):
            status = await asyncio.wait_for(self.speculation_status(), SCRAPE_TIMEOUT_S)
        return self.metrics.render(status)

    def record(self, finished: FinishedRequest) -> None:
        self.metrics.record_request(finished)

    async def _share_new_counts(self) -> None:
        if self.metrics.tally.count():
            await self._trade_counts()

    async def _trade_counts(self) -> None:
        tally = self.metrics.tally
        tally.count()
        for ledger in await ask_all(self._gateways, "trade_counts", tally.ledger):
            tally.merge(ledger)


def _limits(config: ServiceConfig) -> FleetLimits:
    return FleetLimits(
        max_sequences=config.batch.max_sequences,
        max_queued=config.batch.max_queued,
        silent_after_s=config.health.silent_after_s,
        wait_for_target_s=config.health.wait_for_target_s,
    )
