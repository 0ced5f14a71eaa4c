"""Keeps a target connected to one draft server, whatever happens to the stream."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import grpc

from specdec_core.link import transport
from specdec_core.link.connection import Connection, Handshake
from specdec_core.runner.interface import RunnerInfo

logger = logging.getLogger(__name__)

# The pause between attempts doubles from the first to the second, so a draft that is back is soon found.
MIN_RETRY_S = 0.1
MAX_RETRY_S = 1.0
REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)


@dataclass(frozen=True, kw_only=True, slots=True)
class LinkStatus:
    state: Literal["none", "connecting", "up", "late", "refused"] = "none"  # late: connected, with a reply overdue
    address: str | None = None
    detail: str = ""  # why the last attempt failed
    draft: RunnerInfo | None = None


class LinkClient:
    def __init__(
        self,
        address: str,
        target: Handshake,
        *,
        token: str,
        tls: transport.LinkTls | None,
        added_delay_s: Callable[[], float],
        on_change: Callable[[], None],
    ) -> None:
        self.address = address
        self._new_connection = partial(Connection, target, added_delay_s)
        self._authorization = transport.authorization(token)
        self._on_change = on_change
        self._connection = self._new_connection()
        self._failure: tuple[grpc.StatusCode, str] | None = None
        self._closed = threading.Event()
        self._channel = transport.open_channel(address, tls)
        threading.Thread(target=self._run, name="specdec-link", daemon=True).start()

    @property
    def connection(self) -> Connection | None:
        """The stream that is up, if one is. A reconnection gives a new object, and a draft that knows no sequence."""
        connection = self._connection
        return connection if connection.draft else None

    def status(self) -> LinkStatus:
        if draft := self._connection.draft:
            return LinkStatus(state="up", address=self.address, draft=draft)
        code, detail = self._failure or (None, "")
        return LinkStatus(state="refused" if code in REFUSALS else "connecting", address=self.address, detail=detail)

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def _run(self) -> None:
        pause_s = MIN_RETRY_S
        while True:
            self._stream()
            self._on_change()
            pause_s = MIN_RETRY_S if self._connection.was_up else min(2 * pause_s, MAX_RETRY_S)
            if self._closed.wait(pause_s):
                return
            self._connection = self._new_connection()

    def _stream(self) -> None:
        try:
            self._connection.run(self.address, self._channel, self._authorization, self._on_change)
        except grpc.RpcError as error:
            is_new_failure = self._connection.was_up or not self._failure or self._failure[0] != error.code()
            self._failure = (error.code(), error.details() or "")
            if is_new_failure and not self._closed.is_set():
                logger.warning(
                    "No link to the draft at %s, so decoding goes on without it: %s", self.address, error.details()
                )
        except ValueError:  # how gRPC reports a call on a closed channel
            if not self._closed.is_set():
                raise
