"""The APIs' `Backend`, over a pool of targets and the coordinator. It needs no Ray."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from deployments.api.common.backend import Backend, FinishedRequest
from deployments.api.common.calls import current_call
from deployments.api.common.service import Service
from deployments.service.coordinator import CoordinatorCalls
from deployments.service.gateway.metrics import Metrics
from deployments.service.gateway.pool import TargetPool
from deployments.service.gateway.status import redact
from deployments.settings.config import ServiceConfig
from specdec_core.errors import Unavailable
from specdec_core.request import SequenceRequest, SequenceUpdate

SCRAPE_TIMEOUT_S = 5.0  # Prometheus gives up at 10, and would lose the counters along with the gauges


class PoolBackend(Backend):
    def __init__(self, config: ServiceConfig, coordinator: CoordinatorCalls, gateway_id: str = "") -> None:
        self.metrics = Metrics(gateway_id)
        self.pool = TargetPool(config.batch, config.health, self.metrics.record_resume)
        self._coordinator = coordinator
        self._has_several_callers = len(config.api_key) > 1

    def create_service(self, config: ServiceConfig) -> Service:
        """Build the APIs' service on this back end. It blocks while the model's config and tokenizer load."""
        service = Service(config.target.settings(), self, config.api)
        service.pacer.chunks_per_s = config.gateway.max_chunks_per_s

        def advertise(max_length: int) -> None:
            service.model.context_length = max_length

        self.pool.on_max_length = advertise
        return service

    def admit(self) -> contextlib.AbstractContextManager[None]:
        return self.pool.admit()

    async def generate(self, request: SequenceRequest) -> AsyncGenerator[SequenceUpdate, None]:
        async with contextlib.aclosing(self.pool.generate(request)) as updates:
            async for update in updates:
                if update.round is not None:
                    self.metrics.record_round(update.round)
                yield update

    async def is_ready(self) -> bool:
        """Whether a target takes work, by its heartbeats. This waits for nobody, and needs no coordinator or draft."""
        return bool(self.pool.targets)

    def explain_wait(self) -> str:
        message = "no target replica is ready: waiting for one to be placed and to load its model"
        if self.pool.last_loss and current_call().is_operator:
            return f"{message} (the last was lost: {self.pool.last_loss})"
        return message

    async def speculation_status(self) -> dict[str, Any]:
        is_operator = current_call().is_operator
        status = await self._read_status() | {"is_operator": is_operator}
        return status if is_operator else redact(status, has_other_callers=self._has_several_callers)

    async def update_speculation(self, changes: dict[str, Any]) -> dict[str, Any]:
        if refusal := await self._coordinator.call("change_settings", changes):
            raise refusal
        return await self.speculation_status()

    async def render_metrics(self) -> bytes:
        status = None
        with contextlib.suppress(TimeoutError, Unavailable):
            status = await asyncio.wait_for(self._read_status(), SCRAPE_TIMEOUT_S)
        return self.metrics.render(status)

    def record(self, finished: FinishedRequest) -> None:
        self.metrics.record_request(finished)

    async def _read_status(self) -> dict[str, Any]:
        settings, pairs, replicas = await self._coordinator.call("status")
        drafters = dict.fromkeys(name for each in replicas for name in each.get("drafters", ()))
        return {"settings": dataclasses.asdict(settings), "drafters": [*drafters], "pairs": pairs, "replicas": replicas}
