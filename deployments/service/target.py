"""A target replica: the engine, with its feeds to the gateways and its reports to the coordinator. It needs no Ray."""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from deployments.service.coordinator import LiveSettings
from deployments.service.feed.target_end import Feeds
from deployments.service.replica import Blueprint, Replica, ReplicaContext, gc_paused
from deployments.settings.config import ReplicaConfig, change_speculation
from specdec_core.control.messages import PairKey
from specdec_core.errors import ConfigError, InvalidRequest, Unavailable

if TYPE_CHECKING:
    from deployments.service.feed.messages import JoinRequest
    from specdec_core.loading.parallel.leader import Launch
    from specdec_core.runner.interface import RunnerInfo

logger = logging.getLogger("ray.serve")

REPORT_PERIOD_S = 1.0  # soon enough for the policy to follow a link within a request, and rare enough to cost nothing
IDLE_AFTER_S = 5.0  # with no forward and no change, after which it reports only as often as its heartbeat
MIN_DRAFT_HOLD_S = 5.0  # as long as a lease, so that a draft is not let go between two renewals


class TargetReplica(Replica):
    def __init__(self, blueprint: Blueprint, context: ReplicaContext) -> None:
        super().__init__(blueprint, context)
        self._settings = self._deployed = blueprint.settings
        self._overrides: Mapping[str, Any] | None = None
        self._draft_info: RunnerInfo | None = None
        self._activity: object = None
        self._active_s = self._reported_s = 0.0

    async def start(self, launch_rank: "Launch | None" = None) -> None:
        with gc_paused():
            from specdec_core.engine.worker import TargetWorker

        blueprint, config = self._blueprint, self._blueprint.config
        self.worker = TargetWorker(
            blueprint.model(is_draft=False),
            dataclasses.replace(config.batch, max_queued=sys.maxsize),  # gateways decide what is admitted
            config.speculation,
            link_token=blueprint.link_token or "",
            link_tls=blueprint.link_tls(),
            release_draft_after_s=max(config.draft.autoscaling.downscale_delay_s, MIN_DRAFT_HOLD_S),
            launch_rank=launch_rank,
        )
        await self.worker.start()
        kv = self.worker.snapshot().kv
        self.feeds = Feeds(
            self._context.replica_id,
            self.worker.generate,
            self.find_fault,
            max_length=self.worker.max_length,
            prefix_cache_tokens=kv.num_pages * kv.page_size if config.target.prefix_cache else 0,
            silent_after_s=config.health.silent_after_s,
        )
        if config.draft.address:
            self.worker.connect_draft(config.draft.address)
        with contextlib.suppress(Unavailable):
            await self._check_in(wait_s=0)  # the first request must find the settings that the other replicas have
        self._start_check_ins()
        self._tasks.repeat(self._report_if_due, pause_s=REPORT_PERIOD_S)

    async def stop(self) -> None:
        """Return once the gateways' sequences here have ended."""
        if self._is_running:
            await self.feeds.drain()
            await self._check_out()
            if self.find_fault() is None:  # a stuck engine would never stop
                await self.worker.stop()

    def find_fault(self) -> str | None:
        return self._fault_in(self.worker.snapshot())

    async def join(self, request: "JoinRequest") -> bool:
        """Open a feed to this gateway. False if its compatibility hash differs."""
        if request.compatibility_hash != self._blueprint.compatibility_hash:
            return False
        self.feeds.join(request.address)
        if request.settings.revision > self._deployed.revision:
            self._deployed = request.settings
            await self._redeploy()
        return True

    async def wants_draft(self) -> bool:
        if self._blueprint.config.draft.autoscaling.min_replicas > 0:
            return True  # letting go would save nothing
        return await self.worker.call(lambda engine: engine.controller.wants_draft(time.monotonic()))

    async def reconfigure(self, overrides: Mapping[str, Any]) -> None:
        """Apply `user_config` on top of `speculation`. Serve calls this at the start, and whenever it changes."""
        is_first, self._overrides = self._overrides is None, overrides
        if not is_first:
            await self._redeploy()
        elif overrides:
            try:
                speculation = change_speculation(self._deployed.speculation, overrides)
            except InvalidRequest as error:
                raise ConfigError(f"user_config: {error}") from None
            if self._settings.revision == self._deployed.revision:
                await self._apply(LiveSettings(self._deployed.revision + 1, speculation))  # below every live change

    async def _redeploy(self) -> None:
        try:
            speculation = change_speculation(self._deployed.speculation, self._overrides or {})
        except InvalidRequest as error:
            logger.error("Keeping the settings in force, because of a fault in user_config: %s", error)
            return  # raising would make Serve stop a replica that works
        await self._apply(self._settings.followed_by(speculation))

    async def _check_in(self, wait_s: float) -> None:
        held = self._settings
        settings = await self._send_status(held, wait_s)
        if settings != held and self._settings is held:  # unless they were changed in between
            await self._apply(settings)

    async def _apply(self, settings: LiveSettings) -> None:
        await self.worker.call(lambda engine: engine.configure(settings.speculation))
        self._settings = settings

    async def _report_if_due(self) -> None:
        now_s, snapshot = time.monotonic(), self.worker.snapshot()
        activity = (snapshot.num_forwards, snapshot.link.state, self._settings.revision)
        if activity != self._activity:
            self._activity, self._active_s = activity, now_s
        if now_s - self._active_s < IDLE_AFTER_S or now_s - self._reported_s >= self._heartbeat_s:
            await self.report()
            self._reported_s = now_s

    async def report(self) -> None:
        report = await self.worker.call(lambda engine: engine.controller.take_report())
        policy = await self._context.coordinator.call("report", self._context.replica_id, self._pair_key(), report)
        await self.worker.call(lambda engine: engine.controller.apply(policy))

    def _pair_key(self) -> PairKey:
        """Name the pair. An unbound target keeps its last draft's name, by which the coordinator may wake it."""
        target = self.worker.info
        draft = self._draft_info = self.worker.snapshot().link.draft or self._draft_info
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

    def status(self) -> dict[str, Any]:
        now = self.worker.snapshot()
        return self._describe(
            "target",
            self.worker.info,
            now.kv,
            num_sequences=now.num_running,
            num_queued=now.num_queued + self.feeds.num_waiting,
            experts=now.experts and dataclasses.asdict(now.experts),
            drafters=list(self.worker.drafters),
            link={"state": now.link.state, "address": now.link.address, "detail": now.link.detail},
        )


def _hardware(info: "RunnerInfo") -> str:
    return f"{info.device}, {info.dtype}, {info.quantization}, {info.kernel}, {info.num_threads} threads"


def _variant(info: "RunnerInfo", config: ReplicaConfig) -> str:
    """Whatever else changes the cost of width, or what `head` stands for."""
    num_ranks = info.num_ranks if info.num_ranks > 1 else None
    parts = {"ranks": num_ranks, "MB of experts": config.expert_cache_mb, "head": info.head}
    return "".join(f", {value} {name}" for name, value in parts.items() if value)
