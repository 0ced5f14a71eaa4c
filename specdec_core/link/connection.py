"""One stream to a draft server, from the target's side. Sending never blocks."""

import collections
import contextlib
import math
import queue
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import NamedTuple

import grpc

from specdec_core.link import messages
from specdec_core.link.contention import contention
from specdec_core.link.local_socket import LocalSocketClient
from specdec_core.models.tokenizer import ModelTokenizer
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.proto.draft_link_pb2_grpc import DraftLinkStub
from specdec_core.runner.interface import RunnerInfo

# Often enough that a link which recovers is noticed within a few rounds of plain decoding.
HEARTBEAT_INTERVAL_S = 0.5
NUM_FIRST_HEARTBEATS = 4  # in a row, when the link is new or its added delay has changed


class Reply(NamedTuple):
    message: wire.RoundReply | wire.Push
    arrived_s: float


class Handshake(NamedTuple):
    """What a target says of itself, or compares with what the draft says."""

    hello: wire.Hello
    tokenizer: ModelTokenizer
    placement: wire.Placement


class Connection:
    """Sends orders and receives replies. `run` reads on a thread of its own, and all else is on the engine's."""

    def __init__(self, target: Handshake, added_delay_s: Callable[[], float]) -> None:
        self.draft: RunnerInfo | None = None  # known between the handshake and the end
        self.contention = 1.0
        self.was_up = False
        self.round_trips_s: collections.deque[float] = collections.deque(maxlen=16)  # of heartbeats
        self._target = target
        self._added_delay_s = added_delay_s
        self._outbox: queue.SimpleQueue[tuple[float, wire.TargetMessage] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._heartbeat_sent_s: float | None = None  # only one is under way at a time
        self._measured_delay_s: float | None = None
        self._num_heartbeats_due = 0
        self._measured_s = -math.inf
        self._is_busy = False
        self._local_socket: LocalSocketClient | None = None
        self._num_unanswered = 0  # requests sent over the stream
        self.send(wire.TargetMessage(hello=target.hello))

    @property
    def silence_s(self) -> float:
        """For how long a heartbeat has had no answer."""
        sent_s = self._heartbeat_sent_s
        return 0.0 if sent_s is None else monotonic() - sent_s

    def ask(self, request: wire.RoundRequest) -> None:
        """Send a request that the caller will wait for, over the local socket unless it could overtake another."""
        local_socket = None if self._num_unanswered or self._added_delay_s() else self._local_socket
        if not (local_socket and not local_socket.is_waiting and local_socket.send(request)):
            self.send(wire.TargetMessage(round=request))

    def send(self, message: wire.TargetMessage) -> None:
        if message.HasField("round"):
            self._num_unanswered += 1
        self._outbox.put((monotonic() + self._added_delay_s(), message))

    def keep_measured(self, *, is_busy: bool) -> None:
        """Send a heartbeat if one is due. A target at rest sends none, once it knows the round trip."""
        self._is_busy = is_busy
        if (delay_s := self._added_delay_s()) != self._measured_delay_s:
            self._measured_delay_s, self._num_heartbeats_due = delay_s, NUM_FIRST_HEARTBEATS
        is_due = self._num_heartbeats_due > 0 or (is_busy and monotonic() - self._measured_s > HEARTBEAT_INTERVAL_S)
        if is_due and self._heartbeat_sent_s is None:
            self._num_heartbeats_due -= 1
            self._measured_s = self._heartbeat_sent_s = monotonic()
            self.send(wire.TargetMessage(heartbeat=wire.Heartbeat()))

    def receive(self, timeout_s: float) -> Reply | None:
        """The next reply or push, or None after the timeout. When the stream breaks, the wait ends at once."""
        if self._ended.is_set():
            timeout_s = 0
        elif self._local_socket and self._local_socket.is_waiting and self._replies.empty():
            if not (message := self._local_socket.receive(timeout_s)):
                return None
            self._measured_s = monotonic()
            return Reply(message, self._measured_s)
        try:
            reply = self._replies.get(timeout=timeout_s) if timeout_s or not self._replies.empty() else None
        except queue.Empty:
            return None
        if reply and isinstance(reply.message, wire.RoundReply):
            self._num_unanswered -= 1
        return reply

    def run(
        self, address: str, channel: grpc.Channel, authorization: tuple[str, str], on_change: Callable[[], None]
    ) -> None:
        """Read the stream until it ends, calling `on_change` for all but the replies that the next round takes in."""
        try:
            for message in DraftLinkStub(channel).Connect(self._outgoing(), metadata=[authorization]):
                if (kind := message.WhichOneof("kind")) in ("round", "push"):
                    self._measured_s = arrived_s = monotonic()
                    self._replies.put(Reply(getattr(message, kind), arrived_s))
                    if self._is_busy:
                        continue
                elif kind == "tokenizer_request":
                    self.send(wire.TargetMessage(tokenizer=messages.write_tokenizer(self._target.tokenizer)))
                elif kind == "welcome":
                    self.contention = contention(self._target.placement, message.welcome.placement)
                    offer = message.welcome.local_socket
                    if offer.name and address.endswith(f":{offer.grpc_port}"):
                        with contextlib.suppress(OSError):
                            self._local_socket = LocalSocketClient(offer)
                    self.draft, self.was_up = messages.runner_info(message.welcome), True
                elif self._heartbeat_sent_s is not None:
                    self.round_trips_s.append(monotonic() - self._heartbeat_sent_s)
                    self._heartbeat_sent_s = None
                on_change()
        finally:
            self.draft = None
            self._ended.set()
            self._outbox.put(None)
            self._replies.put(None)
            if self._local_socket:
                self._local_socket.close()

    def _outgoing(self) -> Iterator[wire.TargetMessage]:
        """Runs on a thread of gRPC's. The whole added round trip is spent here, on the way out."""
        while item := self._outbox.get():
            due_s, message = item
            if (wait_s := due_s - monotonic()) > 0 and self._ended.wait(wait_s):
                return
            yield message
