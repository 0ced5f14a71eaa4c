"""The coordinator as a Ray actor, and the client by which replicas find it or start it."""

import asyncio
import logging
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from deployments.service import versions
from deployments.service.coordinator import ABANDONED_AFTER_S, Coordinator
from deployments.service.replica import Blueprint
from deployments.service.serve_patches import ON_HEAD
from specdec_core.errors import Unavailable

logger = logging.getLogger("ray.serve")


class CoordinatorActor(Coordinator):
    _exit: asyncio.TimerHandle | None = None

    async def keep_alive(self) -> None:
        """Put off the actor's exit. Gateways call this regularly, and once they stop, it ends itself."""
        if self._exit:
            self._exit.cancel()
        itself = ray.get_runtime_context().current_actor
        self._exit = asyncio.get_running_loop().call_later(ABANDONED_AFTER_S, ray.kill, itself)


def actor_address(app_name: str, state_dir: str, code_hash: str | None = None) -> dict[str, str]:
    """The arguments of `ray.get_actor`. The default namespace would be that of whichever job started Serve.

    The actor outlives a redeployment, so its name holds what a running one cannot change: new code gets a new one.
    """
    return {"name": f"{app_name}:coordinator:{code_hash or versions.code_hash()}:{state_dir}", "namespace": "specdec"}


class CoordinatorClient:
    """Finds the coordinator of this replica's application, or starts it. It outlives its starter."""

    def __init__(self, blueprint: Blueprint) -> None:
        config = blueprint.config
        self._address = actor_address(serve.get_replica_context().app_name, config.state_dir, blueprint.code_hash)
        self._arguments = (config.state_dir, blueprint.settings, config.health.silent_after_s)
        self._timeout_s = 2 * config.health.silent_after_s + 1  # beyond the longest wait inside it
        self._actor: Any = None

    async def call(self, method: str, *arguments: Any) -> Any:
        """Raises `Unavailable` while the coordinator is down."""
        try:
            async with asyncio.timeout(self._timeout_s):
                if self._actor is None:
                    await asyncio.to_thread(self.start)
                return await getattr(self._actor, method).remote(*arguments)
        except (TimeoutError, RayError) as error:
            logger.warning("The coordinator did not answer %s: %s", method, error)
            self._actor = None
            raise Unavailable("the coordinator is restarting; generation goes on without it") from None

    def start(self) -> None:
        options = self._address | {"get_if_exists": True, "lifetime": "detached", "num_cpus": 0, "resources": ON_HEAD}
        self._actor = ray.remote(CoordinatorActor).options(**options).remote(*self._arguments)
