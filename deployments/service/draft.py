"""A draft replica: a draft server that tells the coordinator its status. It needs no Ray."""

import secrets
from typing import Any

from deployments.service.replica import Replica, gc_paused
from deployments.settings.config import host_and_port


class DraftReplica(Replica):
    @property
    def address(self) -> str:
        return host_and_port(self._context.node_ip, self.server.port)

    async def start(self) -> None:
        with gc_paused():
            from specdec_core.draft_server.server import DraftServer

        blueprint = self._blueprint
        self.token = blueprint.link_token or secrets.token_urlsafe(32)
        self.server = DraftServer(
            blueprint.model(is_draft=True), token=self.token, host=self._context.node_ip, tls=blueprint.link_tls()
        )
        await self.server.start()
        self._start_check_ins()

    async def stop(self) -> None:
        if self._is_running:
            await self._check_out()
            if self.find_fault() is None:  # a stuck model would never stop
                await self.server.stop()

    def find_fault(self) -> str | None:
        return self._fault_in(self.server.snapshot())

    def status(self) -> dict[str, Any]:
        now = self.server.snapshot()
        return self._describe(
            "draft", self.server.info, now.kv, address=self.address, num_sequences=now.num_sequences, num_queued=0
        )
