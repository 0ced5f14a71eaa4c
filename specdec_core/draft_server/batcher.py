"""The draft's loop: one forward a step for every open order, whichever target it came from."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import torch

from specdec_core.draft_server.sequence import DraftSequence
from specdec_core.errors import InvalidRequest
from specdec_core.link import messages
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.runner.interface import Feed, Runner
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.sampling.sampler import Query, pick
from specdec_core.sampling.state import SamplingState
from specdec_core.sampling.transfer import upload
from specdec_core.sampling.validation import check_options

logger = logging.getLogger(__name__)

# Committed tokens read in one forward. An order that arrives meanwhile waits for it, and its target with it.
PREFILL_CHUNK = 128
# Only a sequence unused for this long gives up its KV to another. Busy ones would evict each other every round.
EVICTABLE_AFTER_S = 5.0


@dataclass(eq=False)
class Peer:
    """One target's stream."""

    vocab_size: int
    send: Callable[[wire.RoundReply], None]
    sequences: dict[int, DraftSequence] = field(default_factory=dict)  # by handle


@dataclass(eq=False, slots=True)
class Round:
    peer: Peer
    reply: wire.RoundReply
    num_orders: int
    arrived_s: float


@dataclass(eq=False, slots=True)
class OpenOrder:
    sequence: DraftSequence
    order: wire.Order
    round: Round

    @property
    def is_done(self) -> bool:
        sequence = self.sequence
        if not sequence.guesses:
            return not sequence.num_pending_tokens
        return len(sequence.guesses) >= self.order.depth or math.prod(sequence.confidences) < self.order.min_confidence


class DraftBatcher:
    """Not thread-safe: it lives on the runner's thread."""

    def __init__(self, runner: Runner, grammars: GrammarCompiler) -> None:
        self.runner = runner
        self.num_drafted_tokens = 0
        self.sequences: set[DraftSequence] = set()
        self._grammars = grammars
        self._jobs: dict[DraftSequence, OpenOrder] = {}
        self._keys = map(str, itertools.count())

    def submit(self, peer: Peer, request: wire.RoundRequest, arrived_s: float) -> None:
        """Raises `InvalidRequest` if the target has broken the protocol."""
        if not request.orders:
            raise InvalidRequest("a round needs at least one order", "orders")
        round_ = Round(peer, wire.RoundReply(round_id=request.round_id), len(request.orders), arrived_s)
        for order in request.orders:
            sequence = self._advance(peer, order)
            self._jobs[sequence] = job = OpenOrder(sequence, order, round_)
            if job.is_done:
                self._finish(sequence)

    def close(self, peer: Peer, handle: int) -> None:
        if sequence := peer.sequences.pop(handle, None):
            self._finish(sequence)
            sequence.drop_kv()
            self.sequences.remove(sequence)

    def close_all(self, peer: Peer) -> None:
        for handle in list(peer.sequences):
            self.close(peer, handle)

    def step(self) -> bool:
        """Take one forward, and say whether more are needed. Reading ahead waits while any target does."""
        jobs = [job for job in self._jobs.values() if job.order.depth] or list(self._jobs.values())
        try:
            if batch := self._batch(jobs):
                self._forward(batch)
        except Exception:
            logger.exception("A draft step failed, so its sequences get no guesses this round")
            for job in jobs:
                job.sequence.drop_kv()
                self._finish(job.sequence)
        return bool(self._jobs)

    def _advance(self, peer: Peer, order: wire.Order) -> DraftSequence:
        new_ids = list(order.new_ids)
        if order.HasField("opening") and order.handle not in peer.sequences and not order.base_length:
            num_prompt_tokens = order.opening.num_prompt_tokens
            if not 0 < num_prompt_tokens <= len(new_ids):
                raise InvalidRequest("the first order must hold the whole prompt", "num_prompt_tokens")
            sequence = peer.sequences[order.handle] = self._open(peer, order.opening, new_ids[:num_prompt_tokens])
            new_ids = new_ids[num_prompt_tokens:]
        elif order.handle in peer.sequences and order.base_length == len(peer.sequences[order.handle].token_ids):
            sequence = peer.sequences[order.handle]
            self._finish(sequence)  # the target no longer waits for an earlier order
        else:
            raise InvalidRequest("the order does not build on what the draft holds", "base_length")
        with contextlib.suppress(InvalidRequest):  # a grammar that has failed makes the guesses worse, nothing more
            sequence.commit(new_ids)
        return sequence

    def _open(self, peer: Peer, opening: wire.Opening, prompt_ids: list[int]) -> DraftSequence:
        options = messages.sampling_options(opening)
        check_options(options, peer.vocab_size)
        grammar = None
        if options.grammar:
            with contextlib.suppress(InvalidRequest):  # the target enforces it either way
                grammar = self._grammars.compile(options.grammar)
        sampling = SamplingState(options, prompt_ids, self.runner.info.vocab_size, grammar)
        sequence = DraftSequence(next(self._keys), self.runner, sampling, prompt_ids, opening.cache_salt)
        self.sequences.add(sequence)
        return sequence

    def _batch(self, jobs: list[OpenOrder]) -> list[tuple[OpenOrder, Feed]]:
        batch = []
        room = PREFILL_CHUNK
        for job in jobs:
            if self._make_room(job.sequence):
                feed = job.sequence.feed(room + 1)
                room -= len(feed.token_ids) - 1
                batch.append((job, feed))
            else:
                self._finish(job.sequence)
        return batch

    def _make_room(self, sequence: DraftSequence) -> bool:
        if len(sequence.token_ids) + len(sequence.guesses) > self.runner.info.context_length:
            return False
        while not sequence.reserve():
            idle = [other for other in self.sequences if other.has_kv and other not in self._jobs]
            oldest = min(idle, key=lambda other: other.used_s, default=None)
            if oldest is None or monotonic() - oldest.used_s < EVICTABLE_AFTER_S:
                sequence.drop_kv()
                return False
            oldest.drop_kv()
        return True

    def _forward(self, batch: list[tuple[OpenOrder, Feed]]) -> None:
        logits = self.runner.forward([feed for _, feed in batch]).logits
        ready = {
            row: job for row, (job, _) in enumerate(batch) if job.order.depth and not job.sequence.num_pending_tokens
        }
        if ready:
            if len(ready) < len(batch):
                logits = logits[upload(list(ready), torch.long, logits.device)]
            self._guess(logits, list(ready.values()))
        for job, _ in batch:
            if job.is_done:
                self._finish(job.sequence)

    def _guess(self, logits: torch.Tensor, jobs: list[OpenOrder]) -> None:
        limits = [[job.round.peer.vocab_size] for job in jobs]
        if min(limits)[0] < logits.shape[1]:  # the draft's head has padding that a target lacks
            token_ids = torch.arange(logits.shape[1], device=logits.device)
            logits = logits.masked_fill(token_ids >= upload(limits, torch.long, logits.device), -math.inf)
        queries = [Query(job.sequence.sampling, job.sequence.guesses) for job in jobs]
        for job, picks in zip(jobs, pick(logits, queries, with_confidence=True), strict=True):
            job.sequence.guesses += picks.token_ids
            job.sequence.confidences += picks.confidences
        self.num_drafted_tokens += len(jobs)

    def _finish(self, sequence: DraftSequence) -> None:
        """Answer the sequence's open order, if it has one, with what it has so far."""
        job = self._jobs.pop(sequence, None)
        if job is None:
            return
        reply, length = job.round.reply, len(sequence.token_ids)
        reply.guesses.add(
            handle=job.order.handle,
            base_length=length,
            token_ids=sequence.guesses,
            confidences=sequence.confidences,
            num_read=min(length, sequence.num_held),
        )
        reply.num_steps = max(reply.num_steps, len(sequence.guesses))
        if len(reply.guesses) == job.round.num_orders:
            reply.elapsed_s = monotonic() - job.round.arrived_s
            job.round.peer.send(reply)
