"""Draft with the target's own multi-token-prediction head.

Entry t of the head's sequence joins the target's hidden state of token t with token t + 1, and predicts token t + 2.
For deeper guesses the head's own output stands in for the hidden state that the target has not computed yet.
"""

import logging
import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from specdec_core.control.interface import DraftTiming, DraftTokens, Offer, Order
from specdec_core.drafters.interface import Drafted, Drafter, SequenceView
from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.runner.interface import Feed, Runner
from specdec_core.runner.mtp import load_mtp_runner
from specdec_core.sampling.sampler import Query, pick

logger = logging.getLogger(__name__)

# Hidden states wait until a draft is ordered, so that depth 0 costs next to nothing. Without this bound, a long
# prompt or a long pause would hold as much memory as several layers of KV, and stall the round that ends it.
MAX_BACKLOG = 256
# The target computes no hidden states for a cached prefix, and the head's cache often ends a page short of it. Up to
# this many are replaced by zeros. More would fill the head's cache with entries that it was never trained on.
MAX_GAP = 32


@dataclass
class Track:
    """The head's view of one sequence."""

    sequence: SequenceView
    is_open: bool = False  # in the head's runner
    start: int = 0  # the token whose hidden state is first in the backlog
    backlog: list[torch.Tensor] = field(default_factory=list)  # [hidden_size] each; not yet read by the head


@dataclass
class Guesses:
    """One draft in the making."""

    order: Order
    final_length: int  # of the head's sequence, without guesses
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    second_ids: list[int] = field(default_factory=list)
    second_confidences: list[float] = field(default_factory=list)

    @property
    def wants_more(self) -> bool:
        return len(self.token_ids) < self.order.depth and math.prod(self.confidences) >= self.order.min_confidence


class MtpDrafter(Drafter):
    name = "mtp"
    reads_hidden = True

    def __init__(self, head: Runner) -> None:
        self.head = head
        self._tracks: dict[str, Track] = {}

    def open(self, sequence: SequenceView) -> None:
        self._tracks[sequence.request.sequence_id] = Track(sequence)

    def close(self, sequence_id: str) -> None:
        if (track := self._tracks.pop(sequence_id, None)) and track.is_open:
            self.head.close(sequence_id)

    def read_hidden(self, sequence_id: str, start: int, hidden: torch.Tensor) -> None:
        track = self._tracks[sequence_id]
        if not track.is_open:
            self._begin(sequence_id, start, hidden)
        track.backlog.extend(hidden.clone())  # a view would keep the whole batch's states alive
        if len(track.backlog) > MAX_BACKLOG and self._reserve(sequence_id, depth=0):
            # The last entry stays, since a draft starts from its logits.
            self.head.forward([self._take(sequence_id, len(track.backlog) - 1, num_logits=0)])

    def offer(self, sequence_id: str, max_depth: int) -> Offer | None:
        backlog = self._tracks[sequence_id].backlog
        return Offer(max_depth=max_depth, num_behind=len(backlog) - 1) if backlog else None

    def draft(self, orders: Mapping[str, Order], deadline_s: float) -> Drafted:
        started_s = time.perf_counter()
        guesses, feeds = {}, []
        for sequence_id, order in orders.items():
            if self._reserve(sequence_id, order.depth):
                feeds.append(self._take(sequence_id, len(self._tracks[sequence_id].backlog), num_logits=1))
                guesses[sequence_id] = Guesses(order, self.head.length(sequence_id) + len(feeds[-1].token_ids))
        num_caught_up = sum(len(feed.token_ids) - 1 for feed in feeds)

        num_steps = 0
        while feeds:
            feeds = self._step(feeds, guesses)
            num_steps += 1
        # Even an accepted guess is read again, with the target's hidden state in place of the head's own.
        for sequence_id, made in guesses.items():
            self.head.truncate(sequence_id, made.final_length)

        timing = DraftTiming(
            drafter=self.name,
            num_sequences=len(guesses),
            num_steps=num_steps,
            num_caught_up=num_caught_up,
            draft_s=time.perf_counter() - started_s,
        )
        drafts = {
            sequence_id: DraftTokens(
                drafter=self.name,
                token_ids=made.token_ids,
                confidences=made.confidences,
                second_ids=made.second_ids,
                second_confidences=made.second_confidences,
            )
            for sequence_id, made in guesses.items()
        }
        return Drafted(drafts, timing)

    def _step(self, feeds: list[Feed], guesses: Mapping[str, Guesses]) -> list[Feed]:
        """Guess one more token for each feed. Returns the feeds of the drafts that go on."""
        output = self.head.forward(feeds, keep_hidden=True)
        assert output.hidden is not None
        states = [self._tracks[feed.sequence_id].sequence.sampling for feed in feeds]
        queries = [Query(state, guesses[feed.sequence_id].token_ids) for state, feed in zip(states, feeds, strict=True)]
        picks = pick(output.logits, queries, with_confidence=True, num_alternatives=1)
        hiddens = output.hidden.split([len(feed.token_ids) for feed in feeds])

        next_feeds = []
        for feed, state, picked, hidden in zip(feeds, states, picks, hiddens, strict=True):
            made = guesses[feed.sequence_id]
            made.token_ids += picked.token_ids
            made.confidences += picked.confidences
            second_id, second_confidence = next(iter(picked.alternatives[0]), (0, 0.0))
            made.second_ids.append(second_id)
            made.second_confidences.append(second_confidence)
            if made.wants_more and made.token_ids[-1] not in state.options.stop_token_ids:
                num_guesses = len(made.token_ids)
                next_feeds.append(Feed(feed.sequence_id, picked.token_ids, num_guesses=num_guesses, hidden=hidden[-1:]))
        return next_feeds

    def _begin(self, sequence_id: str, start: int, hidden: torch.Tensor) -> None:
        """Open the head's sequence, whose first known hidden state is that of token `start`."""
        track = self._tracks[sequence_id]
        token_ids = track.sequence.token_ids
        # The first token shapes every hidden state, yet is in no entry, so it goes into the salt.
        salt = f"{token_ids[0]}:{track.sequence.request.cache_salt}"
        track.start = self.head.open(sequence_id, token_ids[1 : start + 1], salt)
        if start - track.start > MAX_GAP:
            # Go without the prefix. RoPE sees only distances, so the head's sequence may begin anywhere.
            self.head.close(sequence_id)
            self.head.open(sequence_id, cache_salt=secrets.token_hex(16))
            track.start = start
        track.backlog = list(hidden.new_zeros(start - track.start, hidden.shape[1]))
        track.is_open = True

    def _reserve(self, sequence_id: str, depth: int) -> bool:
        """Make room for the backlog and a draft. Failing that, give all up, and begin again after the next forward."""
        track = self._tracks[sequence_id]
        length = self.head.length(sequence_id) + len(track.backlog) + max(depth - 1, 0)
        if self.head.reserve(sequence_id, length):
            return True
        self.close(sequence_id)
        self.open(track.sequence)
        return False

    def _take(self, sequence_id: str, count: int, num_logits: int) -> Feed:
        track = self._tracks[sequence_id]
        token_ids = track.sequence.token_ids[track.start + 1 : track.start + 1 + count]
        hidden = torch.stack(track.backlog[:count])
        track.backlog = [state.clone() for state in track.backlog[count:]]
        track.start += count
        return Feed(sequence_id, token_ids, num_logits=num_logits, hidden=hidden)


def load_mtp_drafter(runner: Runner, checkpoint: Checkpoint) -> MtpDrafter | None:
    """None for a model with no head, and, with a warning, for one whose head cannot be run."""
    if not checkpoint.has_mtp_head:
        return None
    try:
        return MtpDrafter(load_mtp_runner(runner, checkpoint))
    except ModelError as error:
        logger.warning("Going on without MTP. %s", error)
        return None
