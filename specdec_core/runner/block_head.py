"""The runner of a head that guesses a whole block of tokens in one forward, as DFlash does."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from specdec_core.backends.interface import Output
from specdec_core.runner.interface import ForwardInput, Leaf
from specdec_core.runner.paged import PagedRunner


class BlockRunner(PagedRunner):
    """Implements `HeadLayer`. A draft's first step runs the network, and each later one takes the block's next row.

    So a drafter treats it as any other head: it can follow a grammar, and stop where the guesses become unlikely.
    """

    def __init__(self, network: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(network, *arguments, **options)
        self.guesses_per_forward = network.block_size - 1
        self._blocks: dict[str, Iterator[torch.Tensor]] = {}  # the rows of logits that are yet to be taken

    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output:
        if committed := [each for each in inputs if not each.num_guesses]:
            blocks = super().forward(committed).logits.split(self.guesses_per_forward)
            wanted = [each.sequence_id for each in committed if each.num_logits]
            self._blocks.update(zip(wanted, map(iter, blocks), strict=False))
        no_guess = torch.zeros(self.info.vocab_size, device=self.device)  # past the block, all tokens are as likely
        rows = [next(self._blocks[each.sequence_id], no_guess) for each in inputs if each.num_logits]
        hidden = torch.zeros(sum(len(each.token_ids) for each in inputs), 1)  # no step reads the one before's
        return Output(torch.stack(rows) if rows else no_guess[None][:0], hidden)

    def truncate(self, sequence_id: str, length: int, leaf: Leaf | None = None) -> None:
        self._blocks.pop(sequence_id, None)
        super().truncate(sequence_id, length, leaf)

    def close(self, sequence_id: str) -> None:
        self._blocks.pop(sequence_id, None)
        super().close(sequence_id)
