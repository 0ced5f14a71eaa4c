"""Keeps a feed open from every target replica that Serve runs, and wakes targets that have scaled to zero."""

import asyncio
import contextlib
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.service.feed.messages import JoinRequest
from deployments.service.gateway.pool import TargetPool
from deployments.service.placement import lacking
from deployments.service.serve_patches import RunningReplicas
from deployments.settings.config import ReplicaConfig

RETRY_S = 1.0
EAGER_RETRY_S = 0.1  # while there is no target, since every request waits for this
ANSWER_TIMEOUT_S = 1.0  # a frozen replica holds up only the answers, and the others join all the same


async def call_all(deployment: DeploymentHandle, method: str, *arguments: Any) -> list[Any]:
    """The answers of the running replicas, or none if one of them is late."""
    try:
        call = deployment.broadcast(method, *arguments)
        answers = await call.results_async(timeout_s=ANSWER_TIMEOUT_S, return_exceptions=True)
    except (TimeoutError, RayError, RayServeException):
        return []
    return [answer for answer in answers if not isinstance(answer, BaseException)]


class TargetDiscovery:
    """Asks new target replicas to join this gateway. Once all have joined, it makes no calls."""

    def __init__(
        self, pool: TargetPool, targets: DeploymentHandle, request: JoinRequest, config: ReplicaConfig
    ) -> None:
        self.request = request
        self.lacking: list[str] = []  # the resources that a target needs and no node has
        self._config = config
        self._pool = pool
        self._targets = targets
        self._replicas = RunningReplicas(targets, on_change=pool.needs_targets.set)
        self._delivered: JoinRequest | None = None  # the last that every replica answered
        self._waking: asyncio.Task[None] | None = None

    @property
    def may_sleep(self) -> bool:
        return self._config.autoscaling.min_replicas == 0

    def configure(self, request: JoinRequest, config: ReplicaConfig) -> None:
        self.request, self._config = request, config
        self._pool.needs_targets.set()

    async def wait_for_compatible_target(self) -> None:
        """Wait while only targets of another model run, so that their own gateways go on serving."""
        while await self._finds_only_incompatible_targets():
            await asyncio.sleep(EAGER_RETRY_S)

    async def step(self) -> None:
        """Do what is due, and then wait until more is. Call this over and over."""
        pool, retry_s = self._pool, None
        pool.needs_targets.clear()
        running = self._replicas.ids
        if running - {target.replica_id for target in pool.joined} or (running and self._delivered != self.request):
            is_outdated = await self._finds_only_incompatible_targets()
            pool.expect_no_target("the service is changing its model; try again" if is_outdated else None)
            retry_s = RETRY_S if pool.targets else EAGER_RETRY_S
        elif not running and (pool.num_waiting or not self.may_sleep):
            pool.expect_no_target(None)
            if self.may_sleep and (self._waking is None or self._waking.done()):
                self._waking = asyncio.create_task(self._wake())
            self.lacking = lacking(self._config.resources, await asyncio.to_thread(ray.cluster_resources))
            retry_s = RETRY_S
        if running:
            self.lacking = []
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(pool.needs_targets.wait(), retry_s)

    async def _wake(self) -> None:
        """Scale up from zero. Serve starts a replica for a call that is queued, which a broadcast never is."""
        with contextlib.suppress(RayError, RayServeException):
            await self._targets.join.remote(self.request)

    async def _finds_only_incompatible_targets(self) -> bool:
        request = self.request
        answers = await call_all(self._targets, "join", request)
        if answers and len(answers) >= len(self._replicas.ids):
            self._delivered = request
        return bool(answers) and not any(answers)
