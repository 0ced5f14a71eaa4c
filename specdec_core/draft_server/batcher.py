"""The draft's loop, for all its targets in one batch.

While all targets take turns with it, one step drafts whole chains. While any runs ahead, one step is one forward, which
adds a node to each tree of guesses.
"""

import contextlib
import logging
from collections import defaultdict
from dataclasses import dataclass
from time import monotonic

import torch

from specdec_core.backends.cpu import library
from specdec_core.backends.cuda.timing import Stopwatch
from specdec_core.draft_server.chains import draft_chains, mask_padding
from specdec_core.draft_server.peer import Peer, divide_rows
from specdec_core.draft_server.sequence import DraftSequence
from specdec_core.draft_server.task import DraftTask, PendingReply
from specdec_core.drafters.tree import ScoredToken, TokenPath, columns
from specdec_core.errors import InvalidRequest
from specdec_core.link import messages
from specdec_core.link.local_socket import Send
from specdec_core.link.transport import MAX_TOKENS_AHEAD
from specdec_core.loading.selftest import describe, lasting_fault
from specdec_core.proto import draft_link_pb2 as wire
from specdec_core.runner.interface import ForwardInput, Runner
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.sampling.sampler import Query, best_tokens
from specdec_core.sampling.state import SamplingState
from specdec_core.sampling.transfer import upload_ids
from specdec_core.sampling.validation import check_options

logger = logging.getLogger(__name__)

# Committed tokens read in one forward. An order that arrives meanwhile waits for it, and its target with it.
DRAFT_PREFILL_CHUNK = 128
# Only a sequence unused for this long gives up its KV to another. Busy ones would evict each other every round.
EVICTABLE_AFTER_S = 5.0
MAX_CHAIN_DEPTH = 32  # a deeper order grows as a tree, so that others can join between its forwards
NUM_CHOICES = 5  # in each node. The target's token is among the default draft's best 1, 2 and 4 in 75, 86 and 93%


@dataclass(slots=True)
class Row:
    """One input of a forward, which guesses what follows `path`."""

    task: DraftTask
    path: TokenPath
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

    def submit(self, peer: Peer, request: wire.RoundRequest, arrived_s: float, send: Send | None = None) -> None:
        """Take on orders, whose reply goes to `send` or else to the stream. Raises `InvalidRequest`."""
        if peer.is_closed:
            return
        if not request.orders:
            raise InvalidRequest("a round needs at least one order", "orders")
        if not 0 <= request.share <= 1:
            raise InvalidRequest("must be between 0 and 1", "share")
        peer.share = request.share or 1.0
        pending = PendingReply(
            wire.RoundReply(round_id=request.round_id), send or peer.send, len(request.orders), arrived_s
        )
        for order in request.orders:
            sequence = self._advance(peer, order)
            self._tasks[sequence] = task = DraftTask(peer, sequence, order, pending)
            if order.only_cached:
                sequence.open_cached()
                self._tasks.pop(sequence).answer()
            else:
                task.answer_if_done()

    def close(self, peer: Peer, handle: int) -> None:
        if sequence := peer.sequences.pop(handle, None):
            if task := self._tasks.pop(sequence, None):
                task.answer()
            sequence.drop_kv()
            self.sequences.remove(sequence)

    def close_all(self, peer: Peer) -> None:
        peer.is_closed = True
        for handle in list(peer.sequences):
            self.close(peer, handle)

    def step(self) -> bool:
        """Do the next piece of work, and say whether there may be more."""
        if not self._tasks:
            return False
        started_s = monotonic()
        takes_turns = all(
            not (sequence.is_ahead or sequence.tree.nodes) and task.order.depth <= MAX_CHAIN_DEPTH
            for sequence, task in self._tasks.items()
        )
        work = self._schedule_chains() if takes_turns else self._schedule_trees()
        try:
            rows, logits = self._forward(self._rows(work))
            if rows and takes_turns:
                self._draft_chains([row.task for row in rows], logits)
            elif rows:
                self._grow_trees(rows, logits)
                self._push(rows, monotonic() - started_s)
                for row in rows:
                    row.task.answer_if_done()
        except Exception:
            logger.exception("A draft step failed, so its sequences get no guesses this round")
            for task in work:
                self._give_up(task)
            fault = lasting_fault(self.runner)
            self.fault = describe(fault) if fault else None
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
                earlier.answer()  # the target no longer waits for it
        else:
            raise InvalidRequest("the order does not build on what the draft holds", "base_length")
        with contextlib.suppress(InvalidRequest):  # a grammar that has failed makes the guesses worse, nothing more
            sequence.commit(new_ids, is_ahead=order.HasField("ahead"))
        return sequence

    def _open(self, peer: Peer, opening: wire.Opening, prompt_ids: list[int]) -> DraftSequence:
        options = messages.sampling_options(opening)
        check_options(options, peer.vocab_size)
        grammar = self._grammars.compile_later(options.grammar, opening.cache_salt) if options.grammar else None
        sampling = SamplingState(options, prompt_ids, self.runner.info.vocab_size, grammar)
        sequence = DraftSequence(self.runner, sampling, prompt_ids, opening.cache_salt)
        self.sequences.add(sequence)
        return sequence

    def _schedule_chains(self) -> dict[DraftTask, list[TokenPath]]:
        """The orders that a target waits for, or else the prompts that are to be read."""
        tasks = self._tasks.values()
        return {task: [()] for task in [task for task in tasks if task.is_awaited] or tasks}

    def _schedule_trees(self) -> dict[DraftTask, list[TokenPath]]:
        """The tips of this step. An order always has its row, and rows that run ahead go by each target's share."""
        is_any_awaited = any(task.is_awaited for task in self._tasks.values())
        wanted: defaultdict[Peer, list[tuple[int, DraftTask, TokenPath]]] = defaultdict(list)
        for task in list(self._tasks.values()):
            has_prompt_to_read = task.sequence.num_pending_tokens > (MAX_TOKENS_AHEAD if task.is_ahead else 0)
            if is_any_awaited and has_prompt_to_read and not task.is_awaited:
                continue
            if not (tips := task.tips(self.runner.info.context_length)):
                del self._tasks[task.sequence]
            for rank, tip in enumerate(tips):
                wanted[task.peer].append((-1 if task.pending and not rank else rank, task, tip))
        work: defaultdict[DraftTask, list[TokenPath]] = defaultdict(list)
        for peer, num_rows in divide_rows({peer: len(rows) for peer, rows in wanted.items()}).items():
            for index, (rank, task, tip) in enumerate(sorted(wanted[peer], key=lambda row: row[0])):
                if rank < 0 or index < num_rows:
                    work[task].append(tip)
        for task in work:
            self._tasks[task.sequence] = self._tasks.pop(task.sequence)
        return work

    def _rows(self, work: dict[DraftTask, list[TokenPath]]) -> list[Row]:
        rows: list[Row] = []
        room = DRAFT_PREFILL_CHUNK
        for task, tips in work.items():
            while not (inputs := self._inputs(task, tips, room + 1)):
                if not self._free_some_kv(task, {row.task.sequence for row in rows}):
                    self._give_up(task)
                    break
            for path, each in inputs.items():
                rows.append(Row(task, path, each))
                room = max(0, room - len(each.token_ids) + 1)
        return rows

    def _inputs(self, task: DraftTask, tips: list[TokenPath], max_tokens: int) -> dict[TokenPath, ForwardInput]:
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

    def _forward(self, rows: list[Row]) -> tuple[list[Row], torch.Tensor]:
        """Returns the rows that have no committed tokens left to read, and their logits."""
        if not rows:
            return [], torch.empty(0)
        # Reading a timer waits for the device, so only forwards that no target waits for are timed.
        stopwatch = None if any(row.task.order.depth or row.task.is_ahead for row in rows) else Stopwatch()
        logits = self.runner.forward([row.input for row in rows]).logits
        token_s = stopwatch.elapsed_s() / sum(len(row.input.token_ids) for row in rows) if stopwatch else 0.0
        ready = {index: row for index, row in enumerate(rows) if not row.task.sequence.num_pending_tokens}
        for index, row in enumerate(rows):
            if (pending := row.task.pending) and not row.path:
                width = len(row.input.token_ids)
                pending.num_caught_up += width - 1 if index in ready else width  # the last token is the first step's
                pending.catch_up_s += token_s * width
        if len(ready) < len(rows):
            logits = logits[upload_ids(list(ready), logits.device)]
        return list(ready.values()), logits

    def _draft_chains(self, tasks: list[DraftTask], logits: torch.Tensor) -> None:
        if not tasks[0].order.depth:  # then all were only to be read
            for task in tasks:
                self._tasks.pop(task.sequence).answer({})
            return
        chains = [task.start_chain() for task in tasks]
        num_steps = draft_chains(self.runner, logits, chains)
        library.rest()  # a target on these cores is about to need them
        for task, chain in zip(tasks, chains, strict=True):
            del self._tasks[task.sequence]
            task.sequence.note_chain(chain.token_ids[:-1])
            task.num_steps = num_steps
            self.num_drafted_tokens += len(chain.token_ids)
            task.answer(chain.columns())

    def _grow_trees(self, rows: list[Row], logits: torch.Tensor) -> None:
        logits = mask_padding(logits, [row.task.peer.vocab_size for row in rows])
        queries = [Query(row.task.sequence.sampling, row.path) for row in rows]
        for row, choices in zip(rows, best_tokens(logits, queries, NUM_CHOICES), strict=True):
            row.task.sequence.tree.add(row.path, list(map(ScoredToken._make, choices)))
        self.num_drafted_tokens += len(rows)
        for task in {row.task for row in rows}:
            task.num_steps += 1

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
        guesses = columns(task.chain()[0])
        task.sequence.drop_kv()
        if task.is_ahead:
            growth = wire.Growth(handle=task.order.handle, base_length=len(task.sequence.token_ids))
            task.peer.send(wire.DraftMessage(push=wire.Push(growths=[growth])))
        task.answer(guesses, is_refused=True)
