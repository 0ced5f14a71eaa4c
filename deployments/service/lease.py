"""Bind a target replica to one draft replica.

Serve cannot see traffic on the link. A lease makes it visible: a streaming call that says how to reach the draft and
stays open. A queued lease wakes a deployment from zero, and a stopping replica waits for its leases to end.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

if TYPE_CHECKING:
    from specdec_core.engine.worker import TargetWorker

logger = logging.getLogger("ray.serve")

# Leases expire, so that a dead holder frees its draft, and so that targets leave a draft that is stopping or
# crowded: Serve announces neither, but it sends the next lease elsewhere.
LEASE_S = 5.0
PAUSE_S = 0.5  # keeps a target that has no draft, or wants none, from spinning


@dataclass(frozen=True, slots=True)
class Grant:
    address: str
    token: str = field(repr=False)


class Grantor:
    """The draft's end, which grants leases and counts them."""

    def __init__(self, address: str, token: str) -> None:
        self.num_leases = 0
        self._grant = Grant(address, token)

    async def grant(self) -> AsyncGenerator[Grant, None]:
        self.num_leases += 1
        try:
            yield self._grant
            await asyncio.sleep(LEASE_S * random.uniform(0.5, 1))  # targets that renew together all pick one replica
        finally:
            self.num_leases -= 1


class LeaseHolder:
    """The target's end. The link stays open across renewals that return the same address."""

    def __init__(
        self,
        worker: "TargetWorker",
        open_lease: Callable[[], Any],
        is_wanted: Callable[[], Awaitable[bool]],
        silent_after_s: float,
    ) -> None:
        self._worker = worker
        self._open_lease = open_lease
        self._is_wanted = is_wanted
        self._silent_after_s = silent_after_s
        self._grant: Grant | None = None

    async def renew(self) -> None:
        """Hold one lease to its end, or else unbind and pause. Call this over and over."""
        if not (await self._is_wanted() and await self._hold_one_lease()):
            self._bind(None)
            await asyncio.sleep(PAUSE_S)

    async def _hold_one_lease(self) -> bool:
        """False if no draft granted one, or if the draft died or froze before it expired."""
        lease = self._open_lease()
        try:
            self._bind(await asyncio.wait_for(anext(lease), self._silent_after_s))
            await asyncio.wait_for(anext(lease, None), LEASE_S + self._silent_after_s)
        except (TimeoutError, RayError, RayServeException):
            return False
        finally:
            with contextlib.suppress(RayError, RayServeException):  # it raises again whatever kept it from a replica
                lease.cancel()
        return True

    def _bind(self, grant: Grant | None) -> None:
        if grant == self._grant:
            return
        logger.info("Draft replica: %s", grant.address if grant else "none")
        self._grant = grant
        if grant is None:
            self._worker.disconnect_draft()
        else:
            self._worker.connect_draft(grant.address, grant.token)
