"""The Draft deployment: a draft server, which targets find through leases."""

import contextlib
import secrets
from collections.abc import AsyncGenerator
from typing import Any

import ray

from deployments.service import lease, replica
from deployments.service.autoscaling import LOAD_METRIC
from deployments.service.coordinator import CHECK_IN_PERIOD_S
from specdec_core.errors import Unavailable


class Draft:
    _is_started = False

    async def __init__(self, blueprint: replica.Blueprint) -> None:  # type: ignore[misc]
        replica.claim_cores(blueprint.config.draft)
        with replica.lasting_objects():
            from specdec_core.draft_server.server import DraftServer

        host = ray.util.get_node_ip_address()
        token = blueprint.link_token or secrets.token_urlsafe(32)
        self._blueprint = blueprint
        self._coordinator = blueprint.coordinator()
        self._server = DraftServer(blueprint.model(is_draft=True), token=token, host=host, tls=blueprint.link_tls())
        await self._server.start()
        self._grantor = lease.Grantor(host, self._server.port, token)
        self._tasks = replica.BackgroundTasks()
        self._tasks.repeat(self._check_in, pause_s=0)
        self._is_started = True

    async def lease(self) -> AsyncGenerator[lease.Grant, None]:
        return self._grantor.grant()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD_METRIC: self._server.snapshot().num_sequences}

    async def check_health(self) -> None:
        self._tasks.check()
        if fault := self._blueprint.find_fault(self._server.snapshot()):
            raise Unavailable(fault)

    async def __del__(self) -> None:
        """Serve calls this once the leases have ended."""
        if self._is_started:
            self._is_started = False
            self._tasks.stop()
            with contextlib.suppress(Unavailable):
                await self._coordinator.call("check_out", replica.replica_id())
            await self._server.stop()

    async def _check_in(self) -> None:
        await self._coordinator.call("check_in", self._status(), None, CHECK_IN_PERIOD_S)

    def _status(self) -> dict[str, Any]:
        now = self._server.snapshot()
        counts = {"num_sequences": now.num_sequences, "num_queued": 0, "num_leases": self._grantor.num_leases}
        return replica.describe("draft", self._server.info, now.kv, address=self._grantor.address, **counts)
