"""The target's copy of the draft's work on one sequence."""

import math
from collections import deque
from collections.abc import Iterator

from specdec_core.control.interface import DraftTokens, Lookahead, Order
from specdec_core.drafters.interface import SequenceView
from specdec_core.drafters.tree import GuessTree, Node, ScoredToken, TokenPath, best_ids, columns
from specdec_core.drafters.waiting import ANY_CHOICE_CHANCE, Arrival, Prospect
from specdec_core.link import messages
from specdec_core.link.transport import MAX_BACKLOG, MAX_BRANCHES, MAX_TOKENS_AHEAD
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.sampling.acceptance import num_agreeing

# A sequence that the draft had no room for is not sent again for this many tokens, or every round would ask in vain.
NUM_TOKENS_AFTER_REFUSAL = 32
MAX_NODES = (MAX_TOKENS_AHEAD + 1) * MAX_BRANCHES  # more than a sound draft ever holds


class RemoteSequence:
    """Tracks what was sent and guessed on one connection. Its tree is a round trip behind the draft's."""

    def __init__(self, sequence: SequenceView, handle: int, vocab_size: int) -> None:
        self.sequence = sequence
        self.handle = handle
        self.lookahead: Lookahead | None = None
        self._num_sent = 0
        self._depth = 0  # of the latest order
        self._vocab_size = vocab_size
        self._tree = GuessTree(sequence.request.sampling.stop_token_ids)
        self._chain: DraftTokens | None = None  # in place of the tree, while the two take turns
        self._base_length = 0  # of either
        self._num_computed_tokens = 0
        self._paused_until_length = 0
        self._commits: deque[tuple[int, float]] = deque(maxlen=MAX_BACKLOG)  # length and time, until the draft acts
        self._grown_s = -math.inf

    @property
    def length(self) -> int:
        return len(self.sequence.token_ids)

    @property
    def num_remaining(self) -> int:
        return len(self.sequence.request.prompt_ids) + self.sequence.request.max_tokens - self.length

    @property
    def is_planned(self) -> bool:
        """Whether a plan has a say on it. None does while its prompt is read, or when only its last token is left."""
        request = self.sequence.request
        return self.length > len(request.prompt_ids) + len(request.output_ids) and self.num_remaining > 1

    @property
    def is_paused(self) -> bool:
        return self.length < self._paused_until_length

    @property
    def has_unsent_tokens(self) -> bool:
        return self._num_sent < self.length and not self.is_paused

    @property
    def num_behind(self) -> int:
        """Committed tokens that the draft has yet to read, beyond the last. It has read its own right guesses."""
        token_ids, num_read = self.sequence.token_ids, self._num_computed_tokens
        if self._chain and num_read == self._base_length:
            num_read += num_agreeing(
                self._chain.token_ids[:-1], token_ids[num_read : num_read + len(self._chain.token_ids)]
            )
        while self._tree.nodes and self._base_length <= num_read < self.length:
            if tuple(token_ids[self._base_length : num_read + 1]) not in self._tree.nodes:
                break
            num_read += 1
        return max(0, self.length - 1 - num_read)

    def ready(self, depth: int, min_confidence: float = 0.0) -> tuple[list[Node], bool]:
        """The guesses for what follows the committed tokens, and whether an order could get no more."""
        return self._tree.follow(self._committed_since_root(), depth, min_confidence)

    def guesses(self, order: Order) -> DraftTokens | None:
        """What has arrived for this order."""
        if not self.lookahead:
            return self._chain if self._base_length == self.length else None
        chain = self.ready(order.depth, order.min_confidence)[0]
        return DraftTokens(drafter="model", **columns(chain)) if chain else None

    def add_order(self, request: wire.RoundRequest, order: Order | None, now_s: float) -> None:
        """Add the order that brings the draft up to date. Its tokens now count as sent."""
        base_length, self._num_sent = self._num_sent, self.length
        message = request.orders.add(
            handle=self.handle, base_length=base_length, new_ids=self.sequence.token_ids[base_length:]
        )
        if order:
            message.depth = self._depth = order.depth
            message.usual_depth = order.usual_depth
            message.min_confidence = order.min_confidence
        if not base_length:
            message.opening.CopyFrom(messages.opening(self.sequence.request))
        if self.lookahead:
            self._commits.append((self.length, now_s))
            message.ahead.num_tokens, message.ahead.num_branches = self._num_tokens_ahead(), self.lookahead.num_branches

    def take_guess(self, guess: wire.Guess) -> None:
        """Keep a reply's guesses. Even a stale reply says how far the draft has read."""
        if not self._rebase(guess.base_length, guess.num_read, guess.is_refused):
            return
        if not self.lookahead:
            self._chain = self._valid_chain(guess)
            return
        seconds = list(map(ScoredToken, guess.second_ids, guess.second_confidences))
        for index, best in enumerate(map(ScoredToken, guess.token_ids, guess.confidences)):
            self._add(tuple(guess.token_ids[:index]), [best, *seconds[index : index + 1]])

    def take_growth(self, growth: wire.Growth, arrived_s: float) -> None:
        if self._rebase(growth.base_length, growth.base_length if growth.nodes else 0, not growth.nodes):
            self._grown_s = arrived_s
            for node in growth.nodes:
                self._add(tuple(node.path), list(map(ScoredToken, node.token_ids, node.confidences)))

    def prospect(self, order: Order, now_s: float, round_trip_s: float, step_s: float) -> Prospect | None:
        """What waiting could bring. Nothing is expected of a draft that still has a prompt to read."""
        chain, is_whole = self.ready(order.depth, order.min_confidence)
        if is_whole or self.num_behind > MAX_TOKENS_AHEAD:
            return None
        arrivals = [
            Arrival(max(due_s - now_s, step_s / 2), chance)
            for due_s, chance in self._next_guess_times(best_ids(chain), round_trip_s, step_s)
            if now_s < due_s + step_s  # or it has failed to come
        ]
        belief = math.prod(choices[0].confidence for choices in chain)
        return Prospect(arrivals, belief, order.depth - len(chain), order.min_confidence)

    def _next_guess_times(
        self, guesses: TokenPath, round_trip_s: float, step_s: float
    ) -> Iterator[tuple[float, float]]:
        """When the guess after `guesses` may arrive, and with what chance."""
        assert self.lookahead
        wanted = self._committed_since_root() + guesses
        # From a branch that the draft is growing now, which must yet guess the committed tokens past its tip.
        for tip in self._tree.likeliest_tips(self.lookahead.num_branches, self._num_tokens_ahead()):
            if wanted[: len(tip)] == tip:
                num_steps = len(wanted) - len(tip)
                yield self._grown_s + (num_steps + 1) * step_s, ANY_CHOICE_CHANCE**num_steps
        # From a commit under way, which finds the draft in the middle of a step.
        for length, sent_s in self._commits:
            num_steps = self.length - length
            yield sent_s + round_trip_s + (num_steps + 1.5) * step_s, ANY_CHOICE_CHANCE**num_steps

    def _num_tokens_ahead(self) -> int:
        assert self.lookahead
        return min(self.lookahead.num_tokens, self.num_remaining, MAX_TOKENS_AHEAD)

    def _committed_since_root(self) -> TokenPath:
        """The tokens committed since the tree's start."""
        return tuple(self.sequence.token_ids[self._base_length :])

    def _rebase(self, base_length: int, num_read: int, is_refused: bool) -> bool:
        """Start the tree where the draft now does. False for a message that another has overtaken."""
        if not self._base_length <= base_length <= self._num_sent:
            return False
        if self._tree.nodes:
            self._tree.commit(self.sequence.token_ids[self._base_length : base_length])
        self._chain = None
        self._base_length, self._num_computed_tokens = base_length, num_read
        while self._commits and self._commits[0][0] <= base_length:
            self._commits.popleft()
        if is_refused:
            self._tree.clear()
            if self.lookahead or base_length == self._num_sent:
                self._paused_until_length = self.length + NUM_TOKENS_AFTER_REFUSAL
        return True

    def _valid_chain(self, guess: wire.Guess) -> DraftTokens | None:
        """The guesses, unless they are more than were ordered or hold an id that would fail the whole forward."""
        token_ids, confidences = guess.token_ids[:], guess.confidences[:]
        second_ids, seconds = guess.second_ids[:], guess.second_confidences[:]
        is_whole = 0 < len(token_ids) == len(confidences) <= self._depth and len(second_ids) == len(seconds)
        if not is_whole or len(seconds) not in (0, len(token_ids)) or max(token_ids + second_ids) >= self._vocab_size:
            return None
        beliefs = confidences + seconds
        if math.isnan(sum(beliefs)) or min(beliefs) < 0 or max(beliefs) > 1:
            return None
        return DraftTokens(
            drafter="model",
            token_ids=token_ids,
            confidences=confidences,
            second_ids=second_ids,
            second_confidences=seconds,
        )

    def _add(self, path: TokenPath, choices: Node) -> None:
        """Add a node if it is valid: an id that the target lacks would fail the whole forward."""
        is_sound = choices and all(token_id < self._vocab_size and 0 <= belief <= 1 for token_id, belief in choices)
        if is_sound and path not in self._tree.nodes and len(self._tree.nodes) < MAX_NODES:
            self._tree.add(path, choices)
