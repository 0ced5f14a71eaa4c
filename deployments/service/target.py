"""The Target deployment: the engine, bound to a draft and in touch with the coordinator."""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.service import lease, replica
from deployments.service.autoscaling import LOAD_METRIC
from deployments.service.coordinator import CHECK_IN_PERIOD_S, LiveSettings
from deployments.service.feed.target_end import Feeds
from deployments.service.gateway.invitations import Invitation
from deployments.service.ranks import RankActor
from deployments.settings.config import ReplicaConfig, change_speculation
from specdec_core.control.messages import PairKey
from specdec_core.errors import ConfigError, InvalidRequest, Unavailable

if TYPE_CHECKING:
    from specdec_core.runner.interface import RunnerInfo

logger = logging.getLogger("ray.serve")

REPORT_PERIOD_S = 1.0  # soon enough for the policy to follow a link within a request, and rare enough to cost nothing


class Target:
    _is_started = False

    async def __init__(self, blueprint: replica.Blueprint, draft: DeploymentHandle | None) -> None:  # type: ignore[misc]
        config = blueprint.config
        replica.claim_cores(config.target)
        with replica.lasting_objects():
            from specdec_core.engine.worker import TargetWorker

        self._blueprint = blueprint
        self._coordinator = blueprint.coordinator()
        self._settings = self._deployed = blueprint.settings
        self._user_config: Mapping[str, Any] | None = None
        self._draft_info: RunnerInfo | None = None
        self._worker = TargetWorker(
            blueprint.model(is_draft=False),
            dataclasses.replace(config.batch, max_queued=sys.maxsize),  # gateways decide what is admitted
            config.speculation,
            link_token=blueprint.link_token or "",
            link_tls=blueprint.link_tls(),
            release_draft_after_s=max(config.draft.autoscaling.downscale_delay_s, lease.LEASE_S),
            launch_rank=partial(RankActor, config.target, ray.util.get_current_placement_group()),
        )
        await self._worker.start()
        kv = self._worker.snapshot().kv
        self._feeds = Feeds(
            replica.replica_id(),
            self._worker.generate,
            self._find_fault,
            prefix_cache_tokens=kv.num_pages * kv.page_size if config.target.prefix_cache else 0,
            silent_after_s=config.health.silent_after_s,
        )
        self._tasks = replica.BackgroundTasks()
        self._bind(draft)
        with contextlib.suppress(Unavailable):
            await self._check_in(wait_s=0)  # the first request must find the settings that the other replicas have
        self._tasks.repeat(self._check_in, pause_s=0)
        self._tasks.repeat(self._report, pause_s=REPORT_PERIOD_S)
        self._is_started = True

    async def join(self, invitation: Invitation) -> bool:
        """Open a feed to this gateway. False if its compatibility hash differs."""
        if invitation.compatibility_hash != self._blueprint.compatibility_hash:
            return False
        self._feeds.join(invitation.address)
        if invitation.settings.revision > self._deployed.revision:
            self._deployed = invitation.settings
            await self._redeploy()
        return True

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD_METRIC: self._feeds.num_sequences}

    async def check_health(self) -> None:
        self._tasks.check()
        if fault := self._find_fault():
            raise Unavailable(fault)

    async def reconfigure(self, user_config: Mapping[str, Any]) -> None:
        """Serve calls this when the replica starts, and whenever `user_config` changes."""
        is_change, self._user_config = self._user_config is not None, user_config
        if is_change:
            await self._redeploy()
        elif user_config:
            try:
                speculation = change_speculation(self._deployed.speculation, user_config)
            except InvalidRequest as error:
                raise ConfigError(f"user_config: {error}") from None
            if self._settings.revision == self._deployed.revision:
                await self._apply(LiveSettings(self._deployed.revision + 1, speculation))  # below every live change

    async def _redeploy(self) -> None:
        try:
            speculation = change_speculation(self._deployed.speculation, self._user_config or {})
        except InvalidRequest as error:
            logger.error("Keeping the settings in force, because of a fault in user_config: %s", error)
            return  # raising would make Serve stop a replica that works
        await self._apply(self._settings.followed_by(speculation))

    async def __del__(self) -> None:
        """Serve calls this to stop the replica, and gives it `health.drain_s`."""
        if self._is_started:
            self._is_started = False
            await self._feeds.drain()
            self._tasks.stop()
            with contextlib.suppress(Unavailable):
                await self._coordinator.call("check_out", replica.replica_id())
            if self._find_fault() is None:  # a stuck engine would never stop
                await self._worker.stop()

    def _find_fault(self) -> str | None:
        return self._blueprint.find_fault(self._worker.snapshot())

    def _bind(self, draft: DeploymentHandle | None) -> None:
        config = self._blueprint.config
        if config.draft.address:
            self._worker.connect_draft(config.draft.address)
        elif draft is not None:
            open_lease = draft.options(method_name="lease", stream=True).remote
            binding = lease.Binding(self._worker, open_lease, self._wants_draft, config.health.silent_after_s)
            self._tasks.repeat(binding.renew, pause_s=0)

    async def _wants_draft(self) -> bool:
        if self._blueprint.config.draft.autoscaling.min_replicas > 0:
            return True  # letting go would save nothing
        return await self._worker.call(lambda engine: engine.controller.wants_draft(time.monotonic()))

    async def _check_in(self, wait_s: float = CHECK_IN_PERIOD_S) -> None:
        held = self._settings
        settings = await self._coordinator.call("check_in", self._status(), held, wait_s)
        if settings != held and self._settings is held:  # unless `reconfigure` came in between
            await self._apply(settings)

    async def _apply(self, settings: LiveSettings) -> None:
        await self._worker.call(lambda engine: engine.configure(settings.speculation))
        self._settings = settings

    async def _report(self) -> None:
        report = await self._worker.call(lambda engine: engine.controller.take_report())
        policy = await self._coordinator.call("report", replica.replica_id(), self._pair_key(), report)
        await self._worker.call(lambda engine: engine.controller.apply(policy))

    def _pair_key(self) -> PairKey:
        """An unbound target keeps its last draft's name, under which the coordinator knows whether to wake it."""
        target = self._worker.info
        draft = self._draft_info = self._worker.snapshot().link.draft or self._draft_info
        return PairKey(
            target_model=target.model,
            target_revision=target.revision,
            draft_model=draft.model if draft else None,
            draft_revision=draft.revision if draft else None,
            draft_hardware=_hardware(draft) if draft else None,
            device=target.device,
            dtype=target.dtype,
            quantization=target.quantization,
            kernel=target.kernel + _variant(target, self._blueprint.config.target),
            num_threads=target.num_threads,
        )

    def _status(self) -> dict[str, Any]:
        now = self._worker.snapshot()
        return replica.describe(
            "target",
            self._worker.info,
            now.kv,
            num_sequences=now.num_running,
            num_queued=now.num_queued,
            experts=now.experts and dataclasses.asdict(now.experts),
            drafters=list(self._worker.drafters),
            link={"state": now.link.state, "address": now.link.address, "detail": now.link.detail},
        )


def _hardware(info: "RunnerInfo") -> str:
    return f"{info.device}, {info.dtype}, {info.quantization}, {info.kernel}, {info.num_threads} threads"


def _variant(info: "RunnerInfo", config: ReplicaConfig) -> str:
    """Whatever else changes the cost of width, or what `head` stands for."""
    parts = {"ranks": info.num_ranks > 1 and info.num_ranks, "MB of experts": config.expert_cache_mb, "head": info.head}
    return "".join(f", {value} {name}" for name, value in parts.items() if value)
