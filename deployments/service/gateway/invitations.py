"""How a gateway finds its targets: it asks every replica that Serve runs to join it, over and over."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.service.coordinator import LiveSettings
from deployments.service.feed.channel import Address
from deployments.service.gateway.fleet import Fleet
from deployments.service.placement import lacking
from deployments.settings.config import Resources

PERIOD_S = 1.0
EAGER_PERIOD_S = 0.1  # while there is no target, since every request waits for this
ANSWER_TIMEOUT_S = 1.0  # a frozen replica holds up only the answers, and the others join all the same


@dataclass(frozen=True, slots=True)
class Invitation:
    address: Address
    compatibility_hash: str
    settings: LiveSettings  # as last deployed, which a target that kept running learns this way


async def ask_all(deployment: DeploymentHandle, method: str, *arguments: Any) -> list[Any]:
    """The answers of the running replicas, or none if one of them is late."""
    try:
        call = deployment.broadcast(method, *arguments)
        answers = await call.results_async(timeout_s=ANSWER_TIMEOUT_S, return_exceptions=True)
    except (TimeoutError, RayError, RayServeException):
        return []
    return [answer for answer in answers if not isinstance(answer, BaseException)]


class Inviter:
    def __init__(self, fleet: Fleet, targets: DeploymentHandle, invitation: Invitation, needs: Resources) -> None:
        self.invitation = invitation
        self.needs = needs
        self._fleet = fleet
        self._targets = targets
        self._lacking: list[str] = []

    async def wait_for_compatible_target(self) -> None:
        """While only another model runs, the gateways that belong to it go on serving."""
        while await self._finds_only_incompatible_targets():
            await asyncio.sleep(EAGER_PERIOD_S)

    async def invite(self) -> None:
        """Call this over and over."""
        is_outdated = await self._finds_only_incompatible_targets()
        self._fleet.expect_no_target("the service is changing its model; try again" if is_outdated else None)
        if self._fleet.targets:
            await asyncio.sleep(PERIOD_S)
        else:
            self._lacking = lacking(self.needs, await asyncio.to_thread(ray.cluster_resources))
            await asyncio.sleep(EAGER_PERIOD_S)

    def explain_wait(self) -> str:
        if self._lacking:
            return f"no target replica is ready: waiting for a node with {' and '.join(self._lacking)}"
        loss = f" (the last was lost: {self._fleet.last_loss})" if self._fleet.last_loss else ""
        return f"no target replica is ready: waiting for one to be placed and to load its model{loss}"

    async def _finds_only_incompatible_targets(self) -> bool:
        answers = await ask_all(self._targets, "join", self.invitation)
        return bool(answers) and not any(answers)
