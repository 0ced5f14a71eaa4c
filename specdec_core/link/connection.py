"""One stream to a draft server, from the target's side. Sending never blocks."""

import collections
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic

import grpc

from specdec_core.link import messages
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.proto.draft_link_pb2_grpc import DraftLinkStub
from specdec_core.runner.interface import RunnerInfo

# Often enough that a link which recovers is noticed within a few rounds of plain decoding.
HEARTBEAT_INTERVAL_S = 0.5


@dataclass(frozen=True, slots=True)
class Reply:
    message: wire.RoundReply | wire.Push
    arrived_s: float


class Connection:
    def __init__(self, hello: wire.Hello, added_delay_s: Callable[[], float]) -> None:
        self.draft: RunnerInfo | None = None  # known between the handshake and the end
        self.was_up = False
        self.round_trips_s: collections.deque[float] = collections.deque(maxlen=16)  # of heartbeats
        self._added_delay_s = added_delay_s
        self._outbox: queue.SimpleQueue[tuple[float, wire.TargetMessage] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._heartbeat_sent_s: float | None = None  # only one is under way at a time
        self.send(wire.TargetMessage(hello=hello))

    def send(self, message: wire.TargetMessage) -> None:
        self._outbox.put((monotonic() + self._added_delay_s(), message))

    def receive(self, timeout_s: float) -> Reply | None:
        """The next reply or push, or None after the timeout. When the stream breaks, the wait ends at once."""
        try:
            return self._replies.get(timeout=0 if self._ended.is_set() else timeout_s)
        except queue.Empty:
            return None

    def run(self, channel: grpc.Channel, authorization: tuple[str, str], on_change: Callable[[], None]) -> None:
        """Read the stream until it ends, calling `on_change` for all but the guesses that a round takes in."""
        try:
            for message in DraftLinkStub(channel).Connect(self._outgoing(), metadata=[authorization]):
                if (kind := message.WhichOneof("kind")) in ("round", "push"):
                    self._replies.put(Reply(getattr(message, kind), monotonic()))
                    continue
                if kind == "welcome":
                    self.draft, self.was_up = messages.runner_info(message.welcome), True
                    self._send_heartbeat()
                elif self._heartbeat_sent_s is not None:
                    self.round_trips_s.append(monotonic() - self._heartbeat_sent_s)
                    self._heartbeat_sent_s = None
                on_change()
        finally:
            self.draft = None
            self._ended.set()
            self._outbox.put(None)
            self._replies.put(None)

    def _outgoing(self) -> Iterator[wire.TargetMessage]:
        """Runs on a thread of gRPC's. The whole added round trip is spent here, on the way out."""
        while not self._ended.is_set():
            try:
                item = self._outbox.get(timeout=HEARTBEAT_INTERVAL_S)
            except queue.Empty:
                self._send_heartbeat()
                continue
            if item and not self._ended.wait(item[0] - monotonic()):
                yield item[1]

    def _send_heartbeat(self) -> None:
        if self.draft and self._heartbeat_sent_s is None:
            self._heartbeat_sent_s = monotonic()
            self.send(wire.TargetMessage(heartbeat=wire.Heartbeat()))
