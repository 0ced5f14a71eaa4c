"""An order that the draft is working on, and its answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from specdec_core.draft_server.chains import OrderedChain
from specdec_core.draft_server.peer import Peer
from specdec_core.draft_server.sequence import DraftSequence
from specdec_core.drafters.tree import Node, TokenPath, best_ids, columns
from specdec_core.link.local_socket import Send
from specdec_core.link.transport import MAX_BRANCHES, MAX_TOKENS_AHEAD
from specdec_core.proto import draft_link_pb2 as wire


@dataclass(eq=False, slots=True)
class PendingReply:
    """The reply to one request, which goes out once all its orders are answered."""

    reply: wire.RoundReply
    send: Send
    num_open: int  # orders
    arrived_s: float
    num_steps: int = 0
    num_caught_up: int = 0
    catch_up_s: float = 0.0


@dataclass(eq=False, slots=True)
class DraftTask:
    """A sequence's latest order. It lasts until it is answered, or for as long as the draft runs ahead on it."""

    peer: Peer
    sequence: DraftSequence
    order: wire.Order
    pending: PendingReply | None  # None once it is answered
    num_steps: int = 0

    @property
    def is_ahead(self) -> bool:
        return self.sequence.is_ahead

    @property
    def is_awaited(self) -> bool:
        return self.pending is not None and self.order.depth > 0

    @property
    def num_branches(self) -> int:
        return max(1, min(self.order.ahead.num_branches, MAX_BRANCHES))

    def chain(self) -> tuple[list[Node], bool]:
        """The best path of its tree, and whether the order needs no more."""
        return self.sequence.tree.follow((), self.order.depth, self.order.min_confidence)

    def tips(self, context_length: int) -> list[TokenPath]:
        """Where to guess in this step: where a reply needs it, then wherever the target is likeliest to go."""
        tree, room = self.sequence.tree, context_length - len(self.sequence.token_ids)
        tips = []
        if self.pending or (self.is_ahead and not tree.nodes):
            tips.append(best_ids(self.chain()[0]))
        num_tokens = min(self.order.ahead.num_tokens, MAX_TOKENS_AHEAD)
        if tree.nodes and len(tree.nodes) < num_tokens * self.num_branches:
            tips += tree.likeliest_tips(self.num_branches, min(num_tokens, room + 1))
        return list(dict.fromkeys(tips))[: self.num_branches]

    def start_chain(self) -> OrderedChain:
        order, sequence = self.order, self.sequence
        return OrderedChain(
            sequence.runner_id,
            sequence.sampling,
            order.depth,
            order.min_confidence,
            vocab_size=self.peer.vocab_size,
            usual_depth=order.usual_depth,
        )

    def answer_if_done(self) -> None:
        if (self.sequence.tree.nodes or self.is_ahead) and self.chain()[1]:
            self.answer()

    def answer(self, guesses: Mapping[str, list] | None = None, *, is_refused: bool = False) -> None:
        """Answer the order, unless that is done, with these columns of a `Guess` or else with those of its tree."""
        pending, self.pending = self.pending, None
        if pending is None:
            return
        reply, order = pending.reply, self.order
        if order.depth or not self.is_ahead:
            reply.guesses.add(
                handle=order.handle,
                base_length=len(self.sequence.token_ids),
                num_read=self.sequence.num_read,
                is_refused=is_refused,
                **(columns(self.chain()[0]) if guesses is None else guesses),
            )
        if order.depth:
            pending.num_steps = max(pending.num_steps, self.num_steps)
        pending.num_open -= 1
        if not pending.num_open:
            reply.num_steps, reply.elapsed_s = pending.num_steps, monotonic() - pending.arrived_s
            reply.num_caught_up, reply.catch_up_s = pending.num_caught_up, pending.catch_up_s
            pending.send(wire.DraftMessage(round=reply))
