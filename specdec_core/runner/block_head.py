"""The runner of a head that guesses a whole block of tokens in one forward, as DFlash does."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import torch

from specdec_core.backends.interface import Output
from specdec_core.runner.interface import ForwardInput, Leaf
from specdec_core.runner.paged import PagedRunner

Slot = tuple[torch.Tensor, torch.Tensor]  # its logits, and the state that they came from


class BlockRunner(PagedRunner):
    """Implements `HeadLayer`. A draft's first step runs the network, and each later one takes the block's next slot.

    So a drafter treats it as any other head: it can follow a grammar, and stop where the guesses become unlikely.
    DFlash2's selector runs at each step, on the guess that the drafter really made before it.
    """

    def __init__(self, network: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(network, *arguments, **options)
        self.guesses_per_forward = network.block_size - 1
        self._selector = network.selector
        self._blocks: dict[str, Iterator[Slot]] = {}  # the slots that are yet to be taken

    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output:
        if committed := [each for each in inputs if not each.num_guesses]:
            self._run_blocks(committed)
        hidden = torch.zeros(sum(len(each.token_ids) for each in inputs), 1)  # no step reads the one before's
        if not (wanted := [each for each in inputs if each.num_logits]):
            return Output(torch.zeros(0, self.info.vocab_size, device=self.device), hidden)
        slots = [next(self._blocks[each.sequence_id]) for each in wanted]
        logits, states = map(torch.stack, zip(*slots, strict=True))
        if self._selector:
            previous_ids = torch.tensor([each.token_ids[-1] for each in wanted], device=self.device)
            logits = self._selector(logits, states, previous_ids)
        return Output(logits, hidden)

    def _run_blocks(self, inputs: Sequence[ForwardInput]) -> None:
        output, size = super().forward(inputs, keep_hidden=True), self.guesses_per_forward
        assert output.hidden is not None
        wanted = [each.sequence_id for each in inputs if each.num_logits]
        blocks = output.logits.split(size), output.hidden.split(size)
        for sequence_id, logits, states in zip(wanted, *blocks, strict=False):
            no_guess = torch.zeros_like(logits[0]), torch.zeros_like(states[0])  # for any step past the block
            self._blocks[sequence_id] = chain(zip(logits, states, strict=True), repeat(no_guess))

    def truncate(self, sequence_id: str, length: int, leaf: Leaf | None = None) -> None:
        self._blocks.pop(sequence_id, None)
        super().truncate(sequence_id, length, leaf)

    def close(self, sequence_id: str) -> None:
        self._blocks.pop(sequence_id, None)
        super().close(sequence_id)
