"""The coordinator pools the targets' measurements into depth policies, and knows the replicas and the live settings.

No round waits for it, and it holds nothing that it cannot get back: what it has learnt is in the state folder, and
the replicas tell it the rest within a second.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

from deployments.settings.config import change_speculation
from specdec_core.control import store
from specdec_core.control.coordinator import CoordinatorState
from specdec_core.control.messages import PairKey, Policy, Report
from specdec_core.errors import InvalidRequest
from specdec_core.settings import SpeculationSettings

logger = logging.getLogger("ray.serve")

CHECK_IN_PERIOD_S = 1.0  # how soon a replica tells of a change, or tries again after a failure
SAVE_PERIOD_S = 3.0  # a service may be stopped with no warning
ABANDONED_AFTER_S = 60.0  # without a word from any gateway; nothing else tells it that its application was deleted


@dataclass(frozen=True)
class LiveSettings:
    """The speculation settings in force. Every target holds a copy, and the highest revision wins."""

    revision: int  # nanoseconds since 1970, so that a new deployment outranks every change made to the old one
    speculation: SpeculationSettings

    def followed_by(self, speculation: SpeculationSettings) -> Self:
        return type(self)(max(time.time_ns(), self.revision + 1), speculation)


@dataclass(frozen=True)
class _CheckIn:
    time_s: float
    status: dict[str, Any]
    revision: int | None  # None: a draft, which has no live settings


class CoordinatorCalls(Protocol):
    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the coordinator, wherever it runs. Raises `Unavailable` while it is down."""


class Coordinator:
    def __init__(self, state_dir: str, settings: LiveSettings, silent_after_s: float) -> None:
        self._path = store.path_in(state_dir)
        self._state = CoordinatorState(store.load(self._path))
        self._settings = settings
        self._silent_after_s = silent_after_s
        self._replicas: dict[str, _CheckIn] = {}
        self._changed = asyncio.Condition()
        self._saved_s = -SAVE_PERIOD_S
        self._save_error: str | None = None

    async def report(self, target_id: str, key: PairKey, report: Report) -> Policy:
        now_s = time.monotonic()
        policy = self._state.report(now_s, target_id, key, report)
        if now_s - self._saved_s >= SAVE_PERIOD_S:
            self._saved_s = now_s
            self._save()
        return policy

    async def check_in(self, status: dict[str, Any], held: LiveSettings | None, wait_s: float) -> LiveSettings:
        """Note a replica's status, and return the settings after `wait_s`, or as soon as it lacks them."""
        self._forget_silent()
        self._replicas[status["id"]] = _CheckIn(time.monotonic(), status, held.revision if held else None)
        if held and held.revision > self._settings.revision:
            self._settings = held
        await self._notify_waiters()
        await self._wait(lambda: held is not None and held != self._settings, wait_s)
        return self._settings

    async def check_out(self, replica_id: str) -> None:
        self._forget(replica_id)
        await self._notify_waiters()

    async def change_settings(self, changes: Mapping[str, Any]) -> InvalidRequest | None:
        """Return once every target has applied the changes, or has been silent for too long to count."""
        await self._wait(self._knows_a_target, 2 * CHECK_IN_PERIOD_S)  # or a restart would lose earlier changes
        try:
            settings = self._settings.followed_by(change_speculation(self._settings.speculation, changes))
        except InvalidRequest as error:
            return error  # Ray would wrap a raised one
        self._settings = settings
        await self._notify_waiters()
        await self._wait(lambda: self._is_applied(settings.revision), self._silent_after_s)
        return None

    async def status(self) -> tuple[SpeculationSettings, list[Any], list[dict[str, Any]]]:
        """The settings, the pairs and the replicas."""
        self._forget_silent()
        replicas = [check_in.status for check_in in self._replicas.values()]
        return self._settings.speculation, self._state.status()["pairs"], replicas

    def _knows_a_target(self) -> bool:
        return any(replica.revision is not None for replica in self._replicas.values())

    def _is_applied(self, revision: int) -> bool:
        return all(replica.revision is None or replica.revision >= revision for replica in self._replicas.values())

    async def _notify_waiters(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _wait(self, condition: Callable[[], bool], timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), self._changed:
                await self._changed.wait_for(condition)

    def _forget_silent(self) -> None:
        oldest_s = time.monotonic() - CHECK_IN_PERIOD_S - self._silent_after_s
        for replica_id in [name for name, replica in self._replicas.items() if replica.time_s < oldest_s]:
            self._forget(replica_id)

    def _forget(self, replica_id: str) -> None:
        self._replicas.pop(replica_id, None)
        self._state.drop(replica_id)

    def _save(self) -> None:
        try:
            store.save(self._path, self._state.learnt)
        except OSError as error:
            if error.strerror != self._save_error:
                logger.warning("Cannot save %s, so a restart will measure again: %s", self._path, error.strerror)
            self._save_error = error.strerror
