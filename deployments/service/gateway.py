"""The Gateway deployment: both APIs, in front of the target replicas."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.api.backend import Backend, FinishedRequest
from deployments.api.grpc import GrpcApi
from deployments.api.http import create_app
from deployments.api.service import Service
from deployments.service.failover import RETRY_PAUSE_S, Failover, abandon
from deployments.service.metrics import Metrics
from deployments.service.replica import Blueprint, lasting_objects
from specdec_core.errors import Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate

NUM_PROBES, PROBE_TIMEOUT_S = 3, 1.5  # in all, under the 5 s at which load balancers give up on a health check
SCRAPE_TIMEOUT_S = 5.0  # Prometheus gives up at 10, and would lose the counters along with the gauges


@serve.ingress()
class Gateway(GrpcApi):
    def __init__(self, blueprint: Blueprint, target: DeploymentHandle) -> None:
        config = blueprint.config
        backend = RayBackend(blueprint, target)
        model = config.target.settings()
        with lasting_objects():
            self.service = Service(model, backend, config.api)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self.service)


class RayBackend(Backend):
    """The APIs' `Backend`, over the Target deployment and the coordinator."""

    def __init__(self, blueprint: Blueprint, target: DeploymentHandle) -> None:
        health = blueprint.config.health
        self._target = target
        self._coordinator = blueprint.coordinator()
        self._coordinator.start()
        self._metrics = Metrics()
        self._failover = Failover(
            open_stream=target.options(method_name="generate", stream=True).remote,
            on_resume=self._metrics.record_resume,
            silent_after_s=health.silent_after_s,
            wait_for_target_s=health.wait_for_target_s,
        )

    async def generate(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        async with contextlib.aclosing(self._failover.generate(request)) as updates:
            async for update in updates:
                if update.round is not None:
                    self._metrics.record_round(update.round)
                yield update

    async def is_ready(self) -> bool:
        """Ask a target itself, since the service is ready without its coordinator or its draft."""
        # More than once, so that one frozen replica or a burst in the router's queue does not condemn the service.
        for _ in range(NUM_PROBES):
            response = self._target.is_healthy.remote()
            try:
                if await asyncio.wait_for(response, PROBE_TIMEOUT_S):
                    return True
            except TimeoutError:
                abandon(response)
            except (RayError, RayServeException):
                await asyncio.sleep(RETRY_PAUSE_S)
        return False

    async def speculation_status(self) -> dict[str, Any]:
        settings, pairs, replicas = await self._coordinator.call("status")
        drafters = dict.fromkeys(name for replica in replicas for name in replica.get("drafters", ()))
        return {"settings": dataclasses.asdict(settings), "drafters": [*drafters], "pairs": pairs, "replicas": replicas}

    async def update_speculation(self, changes: dict[str, Any]) -> dict[str, Any]:
        if refusal := await self._coordinator.call("change_settings", changes):
            raise refusal
        return await self.speculation_status()

    async def render_metrics(self) -> bytes:
        try:
            return self._metrics.render(await asyncio.wait_for(self.speculation_status(), SCRAPE_TIMEOUT_S))
        except (TimeoutError, Unavailable):
            return self._metrics.render(None)

    def record(self, finished: FinishedRequest) -> None:
        self._metrics.record_request(finished)
