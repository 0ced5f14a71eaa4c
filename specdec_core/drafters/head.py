"""Draft with a head that reads the target's hidden states: its MTP layers, EAGLE-3, or a Gemma 4 assistant.

Entry t of a head's first layer joins the target's hidden state of token t with token t + 1, and predicts token t + 2.
Entry t of layer k joins that of layer k - 1 with token t + 1 + k. So layer k makes guess k, and past the last layer,
that one goes on with its own output in place of the state that the target has not computed yet.
"""

import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from specdec_core.control.interface import DraftTiming, DraftTokens, Offer, Order
from specdec_core.drafters.chain import Chain, add_guesses
from specdec_core.drafters.interface import Drafted, Drafter, SequenceView
from specdec_core.runner.interface import ForwardInput, HeadLayer
from specdec_core.settings import DrafterName

# Hidden states wait until a draft is ordered, so that depth 0 costs next to nothing. Without this bound, a long
# prompt or a long pause would hold as much memory as several layers of KV, and stall the round that ends it.
MAX_BACKLOG = 256
# The target computes no hidden states for a cached prefix, and the head's cache may end short of it. For up to this
# many tokens, the target starts earlier. Where a recurrent model cannot, their states are taken as zeros.
MAX_GAP = 32


@dataclass
class LayerQueue:
    """The inputs that one layer has yet to read for one sequence."""

    start: int  # the entry whose input is first in the backlog
    backlog: list[torch.Tensor] = field(default_factory=list)  # inputs that no guess went into, not yet read


@dataclass
class HeadSequence:
    sequence: SequenceView
    queues: list[LayerQueue] = field(default_factory=list)  # none until the first hidden state comes


@dataclass
class HeadChain(Chain):
    states: list[torch.Tensor] = field(default_factory=list)  # the last step's outputs that rest on guesses


class HeadDrafter(Drafter):
    reads_hidden = True

    def __init__(self, name: DrafterName, layers: Sequence[HeadLayer]) -> None:
        self.name, self.layers = name, layers
        self._sequences: dict[str, HeadSequence] = {}

    def reusable_length(self, sequence: SequenceView, length: int) -> int:
        own = self._num_cached(sequence, length)
        return own if length - own <= MAX_GAP else length

    def open(self, sequence: SequenceView) -> None:
        self._sequences[sequence.request.sequence_id] = HeadSequence(sequence)

    def close(self, sequence_id: str) -> None:
        if head := self._sequences.pop(sequence_id, None):
            try:
                if self.layers[0].has_kv:
                    self._catch_up(head, num_kept=0)  # so that the next turn finds it in the head's cache too
            finally:
                self._drop_kv(head)

    def read_hidden(self, sequence_id: str, start: int, hidden: torch.Tensor) -> None:
        head = self._sequences[sequence_id]
        if not self.layers[0].has_kv:
            head.queues = [LayerQueue(start + len(hidden) - 1, [hidden[-1].clone()])]
            return
        if not head.queues:
            self._begin(head, start, hidden)
        head.queues[0].backlog.extend(hidden.clone())  # a view would keep the whole batch's states alive
        if any(len(queue.backlog) > MAX_BACKLOG for queue in head.queues):
            self._catch_up(head, num_kept=1)  # a draft starts from the logits of the last entry

    def offer(self, sequence_id: str, max_depth: int) -> Offer | None:
        queues = self._sequences[sequence_id].queues
        if not (queues and queues[0].backlog):
            return None
        block = self.layers[0].guesses_per_forward
        return Offer(max_depth=min(max_depth, block) if block > 1 else max_depth, num_behind=len(queues[0].backlog) - 1)

    def draft(self, orders: Mapping[str, Order], deadline_s: float) -> Drafted:
        started_s = time.perf_counter()
        going = chains = [
            HeadChain(sequence_id, self._sequences[sequence_id].sequence.sampling, order.depth, order.min_confidence)
            for sequence_id, order in orders.items()
            if self._reserve(self._sequences[sequence_id], order.depth)
        ]
        num_caught_up = sum(len(self._sequences[chain.runner_id].queues[0].backlog) - 1 for chain in chains)
        final_lengths: dict[tuple[int, str], int] = {}
        num_steps = 0
        while going:
            going = self._step(num_steps, going, final_lengths)
            num_steps += 1
        # Even an accepted guess is read again, with the target's hidden state in place of the head's own.
        for (index, sequence_id), length in final_lengths.items():
            self.layers[index].truncate(sequence_id, length)

        block = self.layers[0].guesses_per_forward
        timing = DraftTiming(
            drafter=self.name,
            num_sequences=len(chains),
            num_steps=math.ceil(num_steps / block),
            num_caught_up=num_caught_up,
            guesses_per_step=block,
            draft_s=time.perf_counter() - started_s,
        )
        return Drafted({chain.runner_id: DraftTokens(drafter=self.name, **chain.columns()) for chain in chains}, timing)

    def _step(self, step: int, chains: list[HeadChain], final_lengths: dict[tuple[int, str], int]) -> list[HeadChain]:
        """Guess one more token for each sequence. Returns those that go on."""
        index = min(step, len(self.layers) - 1)
        layer, inputs = self.layers[index], [self._input(step, chain) for chain in chains]
        for tokens in inputs if step == index else ():
            num_final = len(tokens.token_ids) - tokens.num_guesses
            final_lengths[index, tokens.sequence_id] = layer.length(tokens.sequence_id) + num_final
        output = layer.forward(inputs, keep_hidden=True)
        assert output.hidden is not None
        states = output.hidden.split([len(tokens.token_ids) for tokens in inputs])
        for chain, tokens, own in zip(chains, inputs, states, strict=True):
            num_final = len(own) - tokens.num_guesses
            chain.states = list(own[num_final:] if step + 1 < len(self.layers) else own[-1:])
            self._pass_on(self._sequences[chain.runner_id], index, own[:num_final])
        return add_guesses(output.logits, chains)

    def _input(self, step: int, draft: HeadChain) -> ForwardInput:
        sequence_id, head = draft.runner_id, self._sequences[draft.runner_id]
        if step >= len(self.layers):
            return ForwardInput(sequence_id, draft.token_ids[-1:], num_guesses=1, hidden=draft.states[-1][None])
        queue, committed = head.queues[step], head.sequence.token_ids
        states = queue.backlog + draft.states
        token_ids = (committed[-len(states) :] + draft.token_ids)[-len(states) :]
        return ForwardInput(sequence_id, token_ids, num_guesses=min(step, len(states)), hidden=torch.stack(states))

    def _pass_on(self, head: HeadSequence, index: int, outputs: torch.Tensor) -> None:
        """Move the entries that layer `index` has read for good from its queue to that of the next."""
        queue = head.queues[index]
        queue.backlog = [state.clone() for state in queue.backlog[len(outputs) :]]
        queue.start += len(outputs)
        if index + 1 < len(self.layers):
            head.queues[index + 1].backlog.extend(outputs.clone())

    def _catch_up(self, head: HeadSequence, num_kept: int) -> None:
        sequence_id, committed = head.sequence.request.sequence_id, head.sequence.token_ids
        for index, queue in enumerate(head.queues if self._reserve(head, depth=0) else ()):
            first = queue.start + 1 + index
            if token_ids := committed[first : first + len(queue.backlog) - (0 if index else num_kept)]:
                tokens = ForwardInput(
                    sequence_id, token_ids, num_logits=0, hidden=torch.stack(queue.backlog[: len(token_ids)])
                )
                outputs = self.layers[index].forward([tokens], keep_hidden=True).hidden
                assert outputs is not None
                self._pass_on(head, index, outputs)

    def _begin(self, head: HeadSequence, start: int, hidden: torch.Tensor) -> None:
        """Open a sequence whose first known hidden state is that of token `start`."""
        num_cached = self._num_cached(head.sequence, start)
        is_far = start - num_cached > MAX_GAP
        for index, layer in enumerate(self.layers):
            if is_far:  # go without the prefix: RoPE sees only distances, so a sequence may begin anywhere
                layer.open(head.sequence.request.sequence_id, (), secrets.token_hex(16))
            else:
                self._open(head.sequence, index, num_cached)
            head.queues.append(LayerQueue(start if is_far else num_cached))
        head.queues[0].backlog = list(hidden.new_zeros(start - head.queues[0].start, hidden.shape[1]))

    def _num_cached(self, sequence: SequenceView, most: int) -> int:
        for index, layer in enumerate(self.layers if most else ()):
            most = self._open(sequence, index, most)
            layer.close(sequence.request.sequence_id)
        return most

    def _open(self, sequence: SequenceView, index: int, most: int) -> int:
        """Open a layer at its cached prefix. The first tokens are in no entry yet shape all, so they join the salt."""
        request, token_ids = sequence.request, sequence.token_ids
        salt = f"{token_ids[: index + 1]}{request.cache_salt}"
        return self.layers[index].open(request.sequence_id, token_ids[index + 1 : index + 1 + most], salt)

    def _reserve(self, head: HeadSequence, depth: int) -> bool:
        """Make room for the backlogs and a draft. Failing that, give all up, and begin again after the next forward."""
        sequence_id, queues = head.sequence.request.sequence_id, head.queues
        end = queues[0].start + len(queues[0].backlog) + max(depth - 1, 0) if queues else 0
        pairs = zip(self.layers, queues, strict=False)
        if all(layer.reserve(sequence_id, layer.length(sequence_id) + end - queue.start) for layer, queue in pairs):
            return True
        self._drop_kv(head)
        return False

    def _drop_kv(self, head: HeadSequence) -> None:
        for layer in self.layers if head.queues else ():
            layer.close(head.sequence.request.sequence_id)
        head.queues = []
