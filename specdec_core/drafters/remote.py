"""The draft model at the other end of the link, as a drafter."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from specdec_core.control.interface import DraftTiming, DraftTokens, Offer, Order
from specdec_core.drafters.interface import Drafted, Drafter, SequenceView
from specdec_core.link import messages
from specdec_core.link.connection import Connection, Reply
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.sampling.acceptance import num_agreeing

# A sequence that the draft had no room for is not sent again for this many tokens, or every round would ask in vain.
NUM_TOKENS_AFTER_REFUSAL = 32


@dataclass(slots=True)
class Remote:
    """What the draft knows of one sequence, on the current connection."""

    sequence: SequenceView
    handle: int | None = None  # None until the draft has been told of it
    num_sent: int = 0
    num_computed_tokens: int = 0
    read_guesses: Sequence[int] = ()  # its own guesses after those, which it keeps as far as they were right
    paused_until_length: int = 0

    @property
    def num_behind(self) -> int:
        token_ids = self.sequence.token_ids
        num_kept = num_agreeing(
            self.read_guesses, token_ids[self.num_computed_tokens : self.num_computed_tokens + len(self.read_guesses)]
        )
        return max(0, len(token_ids) - 1 - self.num_computed_tokens - num_kept)


class RemoteDrafter(Drafter):
    """Offers nothing while a reply is overdue, so that a frozen draft costs one deadline and not one a round."""

    name = "model"

    def __init__(self, vocab_size: int, on_round_trip: Callable[[float], None]) -> None:
        self._vocab_size = vocab_size
        self._on_round_trip = on_round_trip
        self._connection: Connection | None = None
        self._remotes: dict[str, Remote] = {}
        self._by_handle: dict[int, Remote] = {}
        self._numbers = itertools.count(1)  # for handles and rounds
        self._overdue: tuple[int, float] | None = None  # a round's id, and when it was sent

    @property
    def is_late(self) -> bool:
        return self._overdue is not None

    @property
    def num_drafting(self) -> int:
        return len(self._by_handle)

    def poll(self, connection: Connection | None) -> None:
        """Between rounds: move to the link's current connection, and take in what arrived unasked."""
        if connection is not self._connection:
            self._connection, self._overdue = connection, None
            self._remotes = {sequence_id: Remote(remote.sequence) for sequence_id, remote in self._remotes.items()}
            self._by_handle.clear()
        if connection:
            while reply := connection.receive(timeout_s=0):
                self._note(reply)
            while connection.round_trips_s:
                self._on_round_trip(connection.round_trips_s.popleft())

    def open(self, sequence: SequenceView) -> None:
        self._remotes[sequence.request.sequence_id] = Remote(sequence)

    def prefill(self, sequence_id: str) -> None:
        if self._connection and self.offer(sequence_id, 1):
            self._send(self._connection, [self._order(self._remotes[sequence_id], 0, 0.0)])

    def offer(self, sequence_id: str, max_depth: int) -> Offer | None:
        if not self._connection or not self._connection.draft or self._overdue:
            return None
        remote = self._remotes[sequence_id]
        length = len(remote.sequence.token_ids)
        max_depth = min(max_depth, self._connection.draft.context_length - length + 1)  # the last guess is never fed
        if max_depth < 1 or length < remote.paused_until_length:
            return None
        return Offer(max_depth=max_depth, num_behind=remote.num_behind)

    def draft(self, orders: Mapping[str, Order], deadline_s: float) -> Drafted:
        assert self._connection, "nothing is offered without a connection"
        remotes = [self._remotes[sequence_id] for sequence_id in orders]
        num_behind = sum(remote.num_behind for remote in remotes)
        started = monotonic()
        round_id = self._send(
            self._connection,
            [self._order(self._remotes[key], order.depth, order.min_confidence) for key, order in orders.items()],
        )
        reply = self._await(self._connection, round_id, started + deadline_s)
        if reply is None:
            self._overdue = (round_id, started)
        message = reply.message if reply else wire.RoundReply()
        timing = DraftTiming(
            drafter=self.name,
            num_sequences=len(orders),
            num_steps=message.num_steps if reply else max(order.depth for order in orders.values()),
            num_caught_up=num_behind,
            draft_s=message.elapsed_s,
            link_s=max(0.0, monotonic() - started - message.elapsed_s),
            is_late=reply is None,
        )
        return Drafted(self._drafts(message, orders), timing)

    def close(self, sequence_id: str) -> None:
        handle = self._remotes.pop(sequence_id).handle
        if self._connection and handle:
            del self._by_handle[handle]
            self._connection.send(wire.TargetMessage(close=wire.Close(handle=handle)))

    def _order(self, remote: Remote, depth: int, min_confidence: float) -> wire.Order:
        opening = None
        if remote.handle is None:
            remote.handle = next(self._numbers)
            self._by_handle[remote.handle] = remote
            opening = messages.opening(remote.sequence.request)
        base_length, remote.num_sent = remote.num_sent, len(remote.sequence.token_ids)
        return wire.Order(
            handle=remote.handle,
            opening=opening,
            base_length=base_length,
            new_ids=remote.sequence.token_ids[base_length:],
            depth=depth,
            min_confidence=min_confidence,
        )

    def _send(self, connection: Connection, orders: list[wire.Order]) -> int:
        round_id = next(self._numbers)
        connection.send(wire.TargetMessage(round=wire.RoundRequest(round_id=round_id, orders=orders)))
        return round_id

    def _await(self, connection: Connection, round_id: int, deadline: float) -> Reply | None:
        while reply := connection.receive(timeout_s=max(0.0, deadline - monotonic())):
            self._note(reply)
            if reply.message.round_id == round_id:
                return reply
        return None

    def _note(self, reply: Reply) -> None:
        """Take from any reply, stale ones too, how far the draft has read."""
        for guess in reply.message.guesses:
            if remote := self._by_handle.get(guess.handle):
                remote.num_computed_tokens = guess.num_read
                remote.read_guesses = guess.token_ids[:-1]
                if not guess.num_read and guess.base_length == remote.num_sent:
                    remote.paused_until_length = guess.base_length + NUM_TOKENS_AFTER_REFUSAL
        if self._overdue and self._overdue[0] == reply.message.round_id:
            self._on_round_trip(max(0.0, reply.arrived_s - self._overdue[1] - reply.message.elapsed_s))
            self._overdue = None

    def _drafts(self, message: wire.RoundReply, orders: Mapping[str, Order]) -> dict[str, DraftTokens]:
        guesses = {guess.handle: guess for guess in message.guesses}
        drafts = {}
        for sequence_id, order in orders.items():
            remote = self._remotes[sequence_id]
            guess = guesses.get(remote.handle or 0)
            if guess and guess.base_length == len(remote.sequence.token_ids) and self._is_sound(guess, order):
                drafts[sequence_id] = DraftTokens(
                    drafter=self.name, token_ids=list(guess.token_ids), confidences=list(guess.confidences)
                )
        return drafts

    def _is_sound(self, guess: wire.Guess, order: Order) -> bool:
        """The other end is another program, and an id that the target lacks would fail the whole forward."""
        return 0 < len(guess.token_ids) == len(guess.confidences) <= order.depth and (
            max(guess.token_ids) < self._vocab_size and all(0 <= belief <= 1 for belief in guess.confidences)
        )
