"""The embedded runtime: the gateway, a target, a draft and the coordinator in this process, with no Ray.

They are the same classes that Serve runs. The APIs share one event loop with the replicas, each model has its thread,
and the target reaches the draft over the gRPC link. Nothing here can replace a replica, so a fault ends the service.
"""

import asyncio
import contextlib
import dataclasses
import logging
import logging.handlers
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from deployments.service.coordinator import Coordinator, LiveSettings
from deployments.service.draft import DraftReplica
from deployments.service.replica import Blueprint, ReplicaContext, gc_paused
from deployments.service.target import TargetReplica
from deployments.settings.config import ServiceConfig
from deployments.settings.preflight import Progress, link_token, listen
from deployments.settings.threads import SPIN_COUNT
from specdec_core.errors import Unavailable

if TYPE_CHECKING:
    from deployments.api.common.service import Service
    from deployments.service.gateway.backend import PoolBackend

LINK_TIMEOUT_S = 60.0
LOG_FILE_BYTES = 50 * 2**20


class _LocalCoordinator(Coordinator):
    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self, method)(*arguments)


class EmbeddedService:
    """Runs the service on a thread. Entering it waits until both APIs serve. `config` must have passed preflight."""

    def __init__(self, config: ServiceConfig, progress: Progress) -> None:
        self.log_dir = Path(config.state_dir, "logs")
        self._config = config
        self._progress = progress
        self._replicas: list[DraftReplica | TargetReplica] = []
        self._started: Future[None] = Future()
        self._failure: Exception | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._run())
        self._thread = threading.Thread(target=self._run_loop, name="specdec-service", daemon=True)

    def __enter__(self) -> Self:
        os.environ.setdefault("GOMP_SPINCOUNT", SPIN_COUNT)  # read once, when torch loads
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed already, after a failure
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()

    def replicas(self) -> list[dict[str, Any]]:
        if self._failure:
            raise Unavailable(f"the service has stopped: {self._failure} (the log is in {self.log_dir})")
        return [replica.status() for replica in self._replicas]

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # which cancels what is left, and closes the loop
            self._loop.run_until_complete(asyncio.wait([self._task]))

    async def _run(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(_logging_to(self.log_dir))
                await self._start(stack)
                self._started.set_result(None)
                await self._watch_health()
        except Exception as error:
            self._failure = self._failure or error
            if not self._started.done():
                self._started.set_exception(error)

    async def _start(self, stack: contextlib.AsyncExitStack) -> None:
        config = self._config
        listener = stack.enter_context(listen(config.host, config.http_port, "--http-port"))
        self._progress.step(f"Loading {config.target.model}")
        settings = LiveSettings(time.time_ns(), config.speculation)
        coordinator = _LocalCoordinator(config.state_dir, settings, config.health.silent_after_s)
        blueprint = Blueprint(_with_draft_memory_share(config), settings, "", "", link_token(config))

        # The web stack is imported while the models load, since loading leaves the interpreter free.
        gateway = asyncio.create_task(asyncio.to_thread(_build_gateway, config, coordinator))
        target = await self._start_replicas(blueprint, coordinator, stack)
        backend, service = await gateway
        from deployments.service.gateway.servers import serving

        target.feeds.serve(backend.pool.open_local_feed())
        stack.push_async_callback(service.calls.close)
        stack.push_async_callback(backend.pool.close)
        while not await backend.is_ready():
            await asyncio.sleep(0)
        await stack.enter_async_context(serving(service, listener, config.host, config.grpc_port))

    async def _start_replicas(
        self, blueprint: Blueprint, coordinator: _LocalCoordinator, stack: contextlib.AsyncExitStack
    ) -> TargetReplica:
        """Start and link the replicas. The draft is first, so that the target sizes its cache from what is left."""
        target = TargetReplica(blueprint, ReplicaContext("target", "127.0.0.1", coordinator))
        draft = DraftReplica(blueprint, ReplicaContext("draft", "127.0.0.1", coordinator))
        self._replicas = [draft, target] if self._config.has_own_draft else [target]
        for replica in self._replicas:
            stack.push_async_callback(replica.stop)
            await replica.start()
        if self._config.has_own_draft:
            target.worker.connect_draft(draft.address, draft.token)
            deadline_s = time.monotonic() + LINK_TIMEOUT_S
            while (link := target.worker.snapshot().link).state != "up":
                if link.state == "refused" or time.monotonic() > deadline_s:
                    raise Unavailable(f"the draft cannot be reached over loopback: {link.detail}")
                await asyncio.sleep(0.01)
        await target.report()  # so that the first request has a policy, and the first status a pair
        return target

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(self._config.health.silent_after_s / 3)
            try:
                for replica in self._replicas:
                    await replica.check_health()
            except Exception as error:
                logging.getLogger(__name__).exception("Stopping the service")
                self._failure = error
                return


def _with_draft_memory_share(config: ServiceConfig) -> ServiceConfig:
    """Give the draft its share of a GPU. The target's is of the whole process's memory, and so includes it."""
    with gc_paused():
        from specdec_core.loading.fit import split_gpu_memory

    if not config.has_own_draft:
        return config
    share = split_gpu_memory(config.target.settings(), config.draft.settings())[1].gpu_memory_share
    return config.model_copy(update={"draft": dataclasses.replace(config.draft, gpu_memory_share=share)})


def _build_gateway(config: ServiceConfig, coordinator: _LocalCoordinator) -> tuple["PoolBackend", "Service"]:
    import deployments.service.gateway.servers  # noqa: F401
    from deployments.service.gateway.backend import PoolBackend

    backend = PoolBackend(config, coordinator)
    return backend, backend.create_service(config)


@contextlib.contextmanager
def _logging_to(folder: Path) -> Iterator[None]:
    """Send the service's log, with its line for each call, to a file, as Serve does."""
    folder.mkdir(mode=0o700, exist_ok=True)
    handler = logging.handlers.RotatingFileHandler(folder / "embedded.log", "a", LOG_FILE_BYTES, 1, "utf-8")
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(process)d %(message)s"))
    logging.getLogger("ray.serve").setLevel(logging.INFO)
    loggers = [logging.getLogger(name) for name in ("ray.serve", "deployments", "specdec_core")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.close()
