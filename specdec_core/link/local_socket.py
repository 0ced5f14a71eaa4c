"""A Unix socket beside the gRPC stream, for the orders that a target waits for from a draft on its own machine.

Through gRPC a round trip wakes about a dozen threads. Here the target's own thread sends one datagram and waits for
one back. It needs Linux, whose abstract sockets are reachable only within one network namespace.
"""

import contextlib
import hmac
import secrets
import select
import socket
import threading
from collections.abc import Callable
from functools import partial

from specdec_core.proto import draft_link_pb2 as wire

MAX_DATAGRAM_BYTES = 2**16
MAX_GUESSES = 2048  # in one request, so that its reply fits in a datagram
SECRET_BYTES = 32

Send = Callable[[wire.DraftMessage], object]


class LocalSocketServer:
    """The draft's end, for one stream. Any local process can reach it, so each datagram starts with a secret."""

    def __init__(self, grpc_port: int, on_request: Callable[[wire.RoundRequest, Send], None]) -> None:
        """Raises `OSError` where there are no abstract sockets."""
        self.offer = wire.LocalSocket(
            name=f"specdec-{secrets.token_hex(16)}", secret=secrets.token_bytes(SECRET_BYTES), grpc_port=grpc_port
        )
        self._on_request = on_request
        self._socket = _bound(f"\0{self.offer.name}")
        self._is_open = True
        threading.Thread(target=self._serve, name="specdec-local-socket", daemon=True).start()

    def close(self) -> None:
        self._is_open = False
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which wakes the thread

    def _serve(self) -> None:
        secret = self.offer.secret
        with self._socket:
            while self._is_open:
                data, sender = self._socket.recvfrom(MAX_DATAGRAM_BYTES)
                if hmac.compare_digest(data[:SECRET_BYTES], secret):
                    self._on_request(wire.RoundRequest.FromString(data[SECRET_BYTES:]), partial(self._reply, sender))

    def _reply(self, target: bytes, message: wire.DraftMessage) -> None:
        with contextlib.suppress(OSError):  # the target has gone, and its stream is ending too
            self._socket.sendto(message.round.SerializeToString(), socket.MSG_DONTWAIT, target)


class LocalSocketClient:
    """The target's end. It has at most one request under way."""

    def __init__(self, offer: wire.LocalSocket) -> None:
        """Raises `OSError` if the draft is out of this process's reach."""
        self.is_waiting = False
        self._secret = offer.secret
        self._socket = _bound("")  # the kernel picks a name
        self._socket.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        try:
            self._socket.connect(f"\0{offer.name}")  # and from then on nobody else can send to it
        except OSError:
            self._socket.close()
            raise

    def send(self, request: wire.RoundRequest) -> bool:
        """False, with nothing sent, if the request must go over the stream."""
        data = self._secret + request.SerializeToString()
        if len(data) <= MAX_DATAGRAM_BYTES:
            with contextlib.suppress(OSError):
                self._socket.send(data)
                self.is_waiting = True
        return self.is_waiting

    def receive(self, timeout_s: float) -> wire.RoundReply | None:
        with contextlib.suppress(OSError):
            if self._poll.poll(1000 * timeout_s) and (data := self._socket.recv(MAX_DATAGRAM_BYTES)):
                self.is_waiting = False
                return wire.RoundReply.FromString(data)
        return None

    def close(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which ends another thread's wait


def _bound(name: str) -> socket.socket:
    result = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        result.bind(name)
    except OSError:
        result.close()
        raise
    return result
