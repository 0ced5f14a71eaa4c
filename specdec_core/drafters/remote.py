"""The draft model at the other end of the link, as a drafter. The two take turns, or the draft runs ahead."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from statistics import median_low
from time import monotonic

from specdec_core.backends.cpu import library
from specdec_core.control.interface import DraftTiming, Lookahead, Offer, Order, Plan
from specdec_core.drafters.interface import Drafted, Drafter, SequenceView
from specdec_core.drafters.remote_sequence import RemoteSequence
from specdec_core.drafters.waiting import is_worth_waiting
from specdec_core.link.connection import Connection, Reply
from specdec_core.link.local_socket import MAX_GUESSES
from specdec_core.link.transport import MAX_BACKLOG
from specdec_core.proto import draft_link_pb2 as wire

NUM_TIMINGS = 5  # their median ignores two stalls, such as steps that also read a prompt
LATE_AFTER_S = 1.0  # beyond twice the round trip: a commit unanswered for so long means that the draft is stuck
SILENT_AFTER_S = 5.0  # without an answer to a heartbeat

Ordered = Mapping[RemoteSequence, Order]


class RemoteDrafter(Drafter):
    """Sends orders to a draft server, and collects its guesses.

    It offers nothing while a reply is overdue, so that a frozen draft costs one deadline and not one a round.
    """

    name = "model"
    is_remote = True

    def __init__(
        self, vocab_size: int, on_round_trip: Callable[[float], None], on_prefill: Callable[[DraftTiming], None]
    ) -> None:
        self._vocab_size = vocab_size
        self._on_round_trip = on_round_trip
        self._on_prefill = on_prefill
        self._connection: Connection | None = None
        self._remotes: dict[str, RemoteSequence] = {}
        self._by_handle: dict[int, RemoteSequence] = {}  # those that the draft has been told of
        self._running_ahead: set[RemoteSequence] = set()
        self._numbers = itertools.count(1)  # for handles and rounds
        self._plan = Plan(orders={})
        self._first_lookahead: Lookahead | None = None  # for a new prompt, which no plan covers yet
        self._unanswered: dict[int, float] = {}  # when each round was sent that nobody waits for, oldest first
        self._overdue_id: int | None = None
        self._round_trips_s: deque[float] = deque(maxlen=NUM_TIMINGS)
        self._steps_s: deque[float] = deque(maxlen=NUM_TIMINGS)

    @property
    def is_late(self) -> bool:
        return self._overdue_id is not None

    @property
    def is_answering(self) -> bool:
        return bool(self._connection and not self.is_late and self._connection.silence_s < SILENT_AFTER_S)

    @property
    def num_drafting(self) -> int:
        return len(self._by_handle)

    def poll(self, connection: Connection | None) -> None:
        """Between rounds: move to the link's current connection, take in what has arrived, and send the commits."""
        if connection is not self._connection:
            self._connection, self._overdue_id = connection, None
            for known in (self._by_handle, self._running_ahead, self._unanswered, self._round_trips_s, self._steps_s):
                known.clear()
            for remote in list(self._remotes.values()):
                self.open(remote.sequence)
        if connection:
            self._send_commits([remote for remote in self._running_ahead if remote.has_unsent_tokens])
            self._receive(timeout_s=0)
            while connection.round_trips_s:
                self._note_round_trip(connection.round_trips_s.popleft())
            if not self.is_late and self._silence_s() > 2 * self._round_trip_s + LATE_AFTER_S:
                self._overdue_id = next(iter(self._unanswered))

    def open(self, sequence: SequenceView) -> None:
        self._remotes[sequence.request.sequence_id] = RemoteSequence(sequence, next(self._numbers), self._vocab_size)

    def prefill(self, sequence_id: str, *, only_cached: bool = False) -> None:
        remote = self._remotes[sequence_id]
        request = remote.sequence.request
        is_likely = request.ahead == "on" or (request.ahead != "off" and request.depth is None)
        if is_likely and self._first_lookahead and not only_cached:
            self._set_lookahead(remote, self._first_lookahead)
            self._send_commits([remote])
        else:
            message = self._request({remote: None})
            message.orders[0].only_cached = only_cached
            self._send(message)

    def offer(self, sequence_id: str, max_depth: int) -> Offer | None:
        if not self._connection or not self._connection.draft or self.is_late:
            return None
        remote = self._remotes[sequence_id]
        room = self._connection.draft.context_length - remote.length + 1  # the last guess is never fed
        if (max_depth := min(max_depth, room)) < 1 or remote.is_paused:
            return None
        return Offer(max_depth=max_depth, num_behind=remote.num_behind)

    def follow(self, plan: Plan) -> None:
        """Start and stop running ahead. A lookahead that only changes goes out with the next commit."""
        self._plan = plan
        if not self._connection or not (plan.ahead or self._running_ahead):
            return
        wanted = {
            self._remotes[sequence_id]: lookahead
            for sequence_id, lookahead in plan.ahead.items()
            if sequence_id in self._remotes
        }
        stopped = [each for each in self._running_ahead if each not in wanted and each.is_planned]
        started = [each for each in wanted if not each.lookahead]
        for remote in stopped:
            self._set_lookahead(remote, None)
            self._first_lookahead = None
        for remote, lookahead in wanted.items():
            self._set_lookahead(remote, lookahead)
            self._first_lookahead = lookahead
        self._send_commits(started)
        if stopped:
            self._send(self._request(dict.fromkeys(stopped)))

    def draft(self, orders: Mapping[str, Order], deadline_s: float) -> Drafted:
        started_s = monotonic()
        self._receive(timeout_s=0)
        ordered = {self._remotes[sequence_id]: order for sequence_id, order in orders.items()}
        ahead = {remote: order for remote, order in ordered.items() if remote.lookahead}
        optional = {remote: order for remote, order in ahead.items() if order.is_optional}
        asked = {
            remote: order
            for remote, order in ordered.items()
            if remote not in optional and not (remote in ahead and _is_filled(remote, order))
        }
        num_hits = sum(remote not in asked and bool(remote.ready(1)[0]) for remote in ahead)

        reply = self._ask(asked, started_s + deadline_s) if asked else wire.RoundReply()
        while optional and monotonic() < started_s + deadline_s and self._is_worth_waiting(optional):
            self._receive(timeout_s=median_low(self._steps_s) / 2)

        is_timed = reply is not None and not ahead
        draft_s = reply.elapsed_s if reply and is_timed else 0.0
        num_steps = reply.num_steps if reply else max(order.depth for order in orders.values())
        timing = DraftTiming(
            drafter=self.name,
            num_sequences=len(orders),
            num_steps=0 if ahead else num_steps,
            num_caught_up=reply.num_caught_up if reply else sum(remote.num_behind for remote in ordered),
            draft_s=draft_s,
            link_s=max(0.0, monotonic() - started_s - draft_s),
            is_late=reply is None,
            num_ahead=len(ahead),
            num_hits=num_hits,
        )
        drafts = {
            sequence_id: draft
            for sequence_id, order in orders.items()
            if (draft := self._remotes[sequence_id].guesses(order))
        }
        return Drafted(drafts, timing)

    def close(self, sequence_id: str) -> None:
        remote = self._remotes.pop(sequence_id)
        self._running_ahead.discard(remote)
        if self._connection and self._by_handle.pop(remote.handle, None):
            self._connection.send(wire.TargetMessage(close=wire.Close(handle=remote.handle)))

    @property
    def _round_trip_s(self) -> float:
        return median_low(self._round_trips_s or [0.0])

    def _silence_s(self) -> float:
        """For how long the oldest commit has had no answer."""
        return monotonic() - next(iter(self._unanswered.values())) if self._unanswered else 0.0

    def _set_lookahead(self, remote: RemoteSequence, lookahead: Lookahead | None) -> None:
        remote.lookahead = lookahead
        if lookahead:
            self._running_ahead.add(remote)
        else:
            self._running_ahead.discard(remote)

    def _send_commits(self, remotes: Sequence[RemoteSequence]) -> None:
        """Send these sequences' new tokens without waiting. Past the backlog's limit they go with a later commit."""
        if remotes and not self.is_late and len(self._unanswered) < MAX_BACKLOG:
            sent_s = monotonic()
            self._unanswered[self._send(self._request(dict.fromkeys(remotes)))] = sent_s

    def _request(self, orders: Mapping[RemoteSequence, Order | None]) -> wire.RoundRequest:
        """A request that brings the draft up to date on these sequences, and asks for the guesses that are ordered."""
        request, now_s = wire.RoundRequest(round_id=next(self._numbers), share=self._plan.share), monotonic()
        for remote, order in orders.items():
            self._by_handle[remote.handle] = remote
            remote.add_order(request, order, now_s)
        return request

    def _send(self, request: wire.RoundRequest) -> int:
        assert self._connection, "nothing is offered without a connection"
        self._connection.send(wire.TargetMessage(round=request))
        return request.round_id

    def _ask(self, orders: Ordered, deadline_s: float) -> wire.RoundReply | None:
        """Wait for these orders in full. None if the deadline passes or the stream breaks."""
        assert self._connection
        library.rest()  # a draft on these cores is about to need them
        sent_s, request = monotonic(), self._request(orders)
        round_id = request.round_id
        if self._running_ahead or sum([order.depth for order in orders.values()]) > MAX_GUESSES:
            self._send(request)
        else:
            self._connection.ask(request)
        while reply := self._connection.receive(timeout_s=max(0.0, deadline_s - monotonic())):
            library.wake()  # a forward follows
            self._note(reply)
            if isinstance(reply.message, wire.RoundReply) and reply.message.round_id == round_id:
                return reply.message
            if all(remote.lookahead and _is_filled(remote, order) for remote, order in orders.items()):
                return wire.RoundReply()  # pushes that were under way have done it
        self._unanswered[round_id], self._overdue_id = sent_s, round_id
        return None

    def _is_worth_waiting(self, orders: Ordered) -> bool:
        if not (self._steps_s and self._connection and self._connection.draft):
            return False
        now_s, round_trip_s, step_s = monotonic(), self._round_trip_s, median_low(self._steps_s)
        if self._silence_s() > round_trip_s + 3 * step_s:  # the link has slowed, or the draft is stuck
            return False
        prospects = (remote.prospect(order, now_s, round_trip_s, step_s) for remote, order in orders.items())
        return is_worth_waiting(list(filter(None, prospects)), step_s, self._plan.tokens_per_s)

    def _receive(self, timeout_s: float) -> None:
        """Take all that has arrived, after waiting this long for the first."""
        assert self._connection
        while reply := self._connection.receive(timeout_s):
            self._note(reply)
            timeout_s = 0

    def _note(self, reply: Reply) -> None:
        message = reply.message
        if isinstance(message, wire.Push):
            if message.step_s > 0:
                self._steps_s.append(message.step_s)
            for growth in message.growths:
                if remote := self._by_handle.get(growth.handle):
                    remote.take_growth(growth, reply.arrived_s)
            return
        for guess in message.guesses:
            if remote := self._by_handle.get(guess.handle):
                remote.take_guess(guess)
        if message.catch_up_s > 0 and message.num_caught_up and not message.num_steps:
            num_read, read_s = message.num_caught_up, message.catch_up_s
            self._on_prefill(
                DraftTiming(drafter="model", num_sequences=1, num_steps=1, num_caught_up=num_read, draft_s=read_s)
            )
        if (sent_s := self._unanswered.pop(message.round_id, None)) is not None:
            self._note_round_trip(max(0.0, reply.arrived_s - sent_s - message.elapsed_s))
        if self._overdue_id == message.round_id:
            self._overdue_id = None

    def _note_round_trip(self, round_trip_s: float) -> None:
        self._round_trips_s.append(round_trip_s)
        self._on_round_trip(round_trip_s)


def _is_filled(remote: RemoteSequence, order: Order) -> bool:
    return remote.ready(order.depth, order.min_confidence)[1]
