"""The draft's loop: one forward a step, for every open order and every branch that runs ahead, of whichever target."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

import torch

from specdec_core.draft_server.peer import Peer, divide_rows
from specdec_core.draft_server.sequence import DraftSequence
from specdec_core.drafters.tree import Path, ScoredToken, best_ids, columns
from specdec_core.errors import InvalidRequest
from specdec_core.link import messages
from specdec_core.link.transport import MAX_BRANCHES, MAX_TOKENS_AHEAD
from specdec_core.loading.selftest import describe, lasting_fault
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.runner.interface import ForwardInput, Runner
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
NUM_CHOICES = 5  # in each node. The target's token is among the default draft's best 1, 2 and 4 in 75, 86 and 93%


@dataclass(eq=False, slots=True)
class PendingReply:
    """The reply to one request, which goes out once all its orders are answered."""

    reply: wire.RoundReply
    num_open: int  # orders
    arrived_s: float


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
        return self.order.HasField("ahead")

    @property
    def is_awaited(self) -> bool:
        return self.pending is not None and self.order.depth > 0

    @property
    def num_branches(self) -> int:
        return max(1, min(self.order.ahead.num_branches, MAX_BRANCHES))

    def chain(self) -> tuple[list[Sequence[ScoredToken]], bool]:
        """Its guesses so far, and whether it needs no more."""
        return self.sequence.tree.follow((), self.order.depth, self.order.min_confidence)

    def tips(self, context_length: int) -> list[Path]:
        """Where to guess in this step: where a reply needs it, then wherever the target is likeliest to go."""
        tree, room = self.sequence.tree, context_length - len(self.sequence.token_ids)
        tips = []
        if self.pending or (self.is_ahead and not tree.nodes):
            tips.append(best_ids(self.chain()[0]))
        num_tokens = min(self.order.ahead.num_tokens, MAX_TOKENS_AHEAD)
        if tree.nodes and len(tree.nodes) < num_tokens * self.num_branches:
            tips += tree.likeliest_tips(self.num_branches, min(num_tokens, room + 1))
        return list(dict.fromkeys(tips))[: self.num_branches]


@dataclass(frozen=True, slots=True)
class Row:
    task: DraftTask
    path: Path
    input: ForwardInput


class DraftBatcher:
    """Batches the orders of all targets into forwards of the draft model, on the runner's thread."""

    def __init__(self, runner: Runner, grammars: GrammarCompiler) -> None:
        self.runner = runner
        self.num_drafted_tokens = 0
        self.fault: str | None = None  # why the model can no longer take any forward
        self.sequences: set[DraftSequence] = set()
        self._grammars = grammars
        self._tasks: dict[DraftSequence, DraftTask] = {}  # those that may have work, the longest unserved first

    def submit(self, peer: Peer, request: wire.RoundRequest, arrived_s: float) -> None:
        """Raises `InvalidRequest` if the target has broken the protocol."""
        if not request.orders:
            raise InvalidRequest("a round needs at least one order", "orders")
        if not 0 <= request.share <= 1:
            raise InvalidRequest("must be between 0 and 1", "share")
        peer.share = request.share or 1.0
        pending = PendingReply(wire.RoundReply(round_id=request.round_id), len(request.orders), arrived_s)
        for order in request.orders:
            sequence = self._advance(peer, order)
            self._tasks[sequence] = task = DraftTask(peer, sequence, order, pending)
            self._answer_if_done(task)

    def close(self, peer: Peer, handle: int) -> None:
        if sequence := peer.sequences.pop(handle, None):
            if task := self._tasks.pop(sequence, None):
                self._answer(task)
            sequence.drop_kv()
            self.sequences.remove(sequence)

    def close_all(self, peer: Peer) -> None:
        for handle in list(peer.sequences):
            self.close(peer, handle)

    def step(self) -> bool:
        """Take one forward, and say whether more may be needed."""
        started_s = monotonic()
        work = self._schedule()
        try:
            if rows := self._rows(work):
                self._push(self._forward(rows), monotonic() - started_s)
        except Exception:
            logger.exception("A draft step failed, so its sequences get no guesses this round")
            for task in work:
                self._give_up(task)
            fault = lasting_fault(self.runner)
            self.fault = describe(fault) if fault else None
        for task in work:
            self._answer_if_done(task)
        return bool(self._tasks)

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
            if earlier := self._tasks.get(sequence):
                self._answer(earlier)  # the target no longer waits for it
        else:
            raise InvalidRequest("the order does not build on what the draft holds", "base_length")
        with contextlib.suppress(InvalidRequest):  # a grammar that has failed makes the guesses worse, nothing more
            sequence.commit(new_ids)
        return sequence

    def _open(self, peer: Peer, opening: wire.Opening, prompt_ids: list[int]) -> DraftSequence:
        options = messages.sampling_options(opening)
        check_options(options, peer.vocab_size)
        grammar = self._grammars.compile_later(options.grammar) if options.grammar else None
        sampling = SamplingState(options, prompt_ids, self.runner.info.vocab_size, grammar)
        sequence = DraftSequence(self.runner, sampling, prompt_ids, opening.cache_salt)
        self.sequences.add(sequence)
        return sequence

    def _schedule(self) -> dict[DraftTask, list[Path]]:
        """The tips of this step. An order always has its row, and rows that run ahead go by each target's share."""
        is_any_awaited = any(task.is_awaited for task in self._tasks.values())
        wanted: defaultdict[Peer, list[tuple[int, DraftTask, Path]]] = defaultdict(list)
        for task in list(self._tasks.values()):
            has_prompt_to_read = task.sequence.num_pending_tokens > (MAX_TOKENS_AHEAD if task.is_ahead else 0)
            if is_any_awaited and has_prompt_to_read and not task.is_awaited:
                continue
            if not (tips := task.tips(self.runner.info.context_length)):
                del self._tasks[task.sequence]
            for rank, tip in enumerate(tips):
                wanted[task.peer].append((-1 if task.pending and not rank else rank, task, tip))
        work: defaultdict[DraftTask, list[Path]] = defaultdict(list)
        for peer, num_rows in divide_rows({peer: len(rows) for peer, rows in wanted.items()}).items():
            for index, (rank, task, tip) in enumerate(sorted(wanted[peer], key=lambda row: row[0])):
                if rank < 0 or index < num_rows:
                    work[task].append(tip)
        for task in work:
            self._tasks[task.sequence] = self._tasks.pop(task.sequence)
        return work

    def _rows(self, work: dict[DraftTask, list[Path]]) -> list[Row]:
        rows: list[Row] = []
        room = PREFILL_CHUNK
        for task, tips in work.items():
            while not (inputs := self._inputs(task, tips, room + 1)):
                if not self._free_some_kv(task, {row.task.sequence for row in rows}):
                    self._give_up(task)
                    break
            rows += (Row(task, path, each) for path, each in inputs.items())
            room = max(0, room - sum(len(each.token_ids) - 1 for each in inputs.values()))
        return rows

    def _inputs(self, task: DraftTask, tips: list[Path], max_tokens: int) -> dict[Path, ForwardInput]:
        sequence = task.sequence
        if len(sequence.token_ids) + len(tips[0]) > self.runner.info.context_length:
            return {}
        if sequence.tree.nodes:
            return sequence.grow(tips, task.num_branches)
        return {(): each} if (each := sequence.read(max_tokens)) else {}

    def _free_some_kv(self, task: DraftTask, in_step: set[DraftSequence]) -> bool:
        """Free side branches, or else the sequence that has been idle longest. False if there is nothing to free."""
        if len(task.sequence.token_ids) + len(task.chain()[0]) > self.runner.info.context_length:
            return False
        if any(other.prune() for other in self.sequences - in_step):
            return True
        idle = [other for other in self.sequences if other.has_kv and other not in self._tasks]
        oldest = min(idle, key=lambda other: other.used_s, default=None)
        if oldest is None or monotonic() - oldest.used_s < EVICTABLE_AFTER_S:
            return False
        oldest.drop_kv()
        return True

    def _forward(self, rows: list[Row]) -> list[Row]:
        """Add a node to the tree for each row that reaches its tip, and return those rows."""
        logits = self.runner.forward([row.input for row in rows]).logits
        ready = {index: row for index, row in enumerate(rows) if not row.task.sequence.num_pending_tokens}
        if not ready:
            return []
        if len(ready) < len(rows):
            logits = logits[upload(list(ready), torch.long, logits.device)]
        rows = list(ready.values())
        limits = [[row.task.peer.vocab_size] for row in rows]
        if min(limits)[0] < logits.shape[1]:  # the draft's head has padding that a target lacks
            token_ids = torch.arange(logits.shape[1], device=logits.device)
            logits = logits.masked_fill(token_ids >= upload(limits, torch.long, logits.device), -math.inf)
        queries = [Query(row.task.sequence.sampling, row.path) for row in rows]
        picked = pick(logits, queries, with_confidence=True, num_alternatives=NUM_CHOICES - 1)
        for row, picks in zip(rows, picked, strict=True):
            best = ScoredToken(picks.token_ids[0], picks.confidences[0])
            row.task.sequence.tree.add(row.path, [best, *map(ScoredToken._make, picks.alternatives[0])])
        for task in {row.task for row in rows}:
            task.num_steps += 1
        self.num_drafted_tokens += len(rows)
        return rows

    def _push(self, rows: list[Row], step_s: float) -> None:
        pushes: defaultdict[Peer, wire.Push] = defaultdict(lambda: wire.Push(step_s=step_s))
        growths: dict[DraftTask, wire.Growth] = {}
        for row in rows:
            if (task := row.task).is_ahead:
                if task not in growths:
                    growths[task] = pushes[task.peer].growths.add(
                        handle=task.order.handle, base_length=len(task.sequence.token_ids)
                    )
                token_ids, confidences = zip(*task.sequence.tree.nodes[row.path], strict=True)
                growths[task].nodes.add(path=row.path, token_ids=token_ids, confidences=confidences)
        for peer, push in pushes.items():
            peer.send(wire.DraftMessage(push=push))

    def _give_up(self, task: DraftTask) -> None:
        """Free the sequence's KV, and tell its target. The guesses made so far still count."""
        if not self._tasks.pop(task.sequence, None):
            return
        chain = task.chain()[0]
        task.sequence.drop_kv()
        if task.is_ahead:
            growth = wire.Growth(handle=task.order.handle, base_length=len(task.sequence.token_ids))
            task.peer.send(wire.DraftMessage(push=wire.Push(growths=[growth])))
        self._answer(task, chain)

    def _answer_if_done(self, task: DraftTask) -> None:
        if task.chain()[1] and (task.is_ahead or task.sequence.tree.nodes):
            self._answer(task)

    def _answer(self, task: DraftTask, chain: Sequence[Sequence[ScoredToken]] | None = None) -> None:
        """Answer the order, unless that is done, with the guesses that it has so far."""
        pending, task.pending = task.pending, None
        if pending is None:
            return
        reply, sequence = pending.reply, task.sequence
        if task.order.depth or not task.is_ahead:
            guesses = columns(task.chain()[0] if chain is None else chain)
            reply.guesses.add(
                handle=task.order.handle, base_length=len(sequence.token_ids), num_read=sequence.num_read, **guesses
            )
            reply.num_steps = max(reply.num_steps, task.num_steps if task.order.depth else 0)
        pending.num_open -= 1
        if not pending.num_open:
            reply.elapsed_s = monotonic() - pending.arrived_s
            task.peer.send(wire.DraftMessage(round=reply))
