"""The interface between the runner, which keeps track of sequences, and a network, which computes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from specdec_core.backends.kv_cache import KvCache, KvShape

SUPPRESSED_LOGIT = -1e9  # finite, so that log-probabilities stay numbers, and far below what any bias can make up
# The rows of `ForwardBatch.state_table`. Tensors are given by their addresses.
STATE_FIELDS = tuple(
    f"{state}_{name}"
    for state in ("before", "after", "snapshot")
    for name in ("matrix", "inputs", "num_rows", "length")
)


class Paging(NamedTuple):
    """Where a batch's KV lies, in one group of layers."""

    slots: torch.Tensor  # [num_tokens]: where each token's KV goes, as page * PAGE_SIZE + offset
    table: torch.Tensor  # a row of pages for each sequence, on the device. Those that no token sees may be stale


@dataclass(frozen=True, slots=True)
class LayerState:
    """One sequence's state in one recurrent layer. `backends/recurrent.py` says how it rolls back."""

    length: int  # the tokens folded into `matrix`
    matrix: torch.Tensor
    inputs: torch.Tensor  # of the last conv_size - 1 of those tokens, then of the tokens that wait


State = dict[int, LayerState]  # by layer index. Never changed once a forward has built it, so it can be shared.


@dataclass(frozen=True, slots=True)
class RecurrentStep:
    """What one forward does to one sequence's state. The network fills in `after` and `snapshot`."""

    before: State
    final_length: int  # fold the tokens up to here
    snapshot_length: int | None  # also keep the state at this length, for the prefix cache
    after: State = field(default_factory=dict)
    snapshot: State = field(default_factory=dict)


@dataclass(kw_only=True, slots=True)
class ForwardBatch:
    """The input of one forward. Its index tensors are int64 and on the host; a network moves them if it must.

    A sequence's tokens fill consecutive slots in its pages. A leaf of a draft tree has a position before its slot's:
    it sees the tokens before its position, and itself. Only a batch-invariant network is given leaves.
    """

    token_ids: torch.Tensor  # [num_tokens]. These alone may be on the device already
    positions: torch.Tensor  # [num_tokens]
    starts: torch.Tensor  # [num_sequences + 1]: each sequence's first token
    logit_rows: torch.Tensor  # the tokens whose logits are wanted
    pagings: Sequence[Paging]  # by `KvLayer.group`
    table_rows: torch.Tensor | None = None  # [num_sequences]: each one's row of the tables; None if they are in order
    hidden: torch.Tensor | None = None  # [num_tokens, size], for a head
    recurrent: Sequence[RecurrentStep] = ()  # one for each sequence, in a hybrid model
    state_table: torch.Tensor | None = None  # the same for the GPU's kernels: `STATE_FIELDS` by sequence
    host: "ForwardBatch | None" = None  # the batch before it was moved to the device; None inside a graph


@dataclass(slots=True)
class Output:
    logits: torch.Tensor  # float32 [sum of num_logits, vocab_size], in the order of the inputs
    hidden: torch.Tensor | None  # [all tokens fed, size], if asked for: what a head reads


class TokenSuppressor:
    """Rules out the tokens that a checkpoint says must never be generated, by changing logits in place."""

    def __init__(self, token_ids: Sequence[int], device: torch.device) -> None:
        self._token_ids = torch.tensor(token_ids, device=device) if token_ids else None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        return logits if self._token_ids is None else logits.index_fill_(1, self._token_ids, SUPPRESSED_LOGIT)


class Network(Protocol):
    state_bytes: int  # of one sequence's recurrent state; 0 for a model that only attends

    @property
    def kv_shapes(self) -> Sequence[KvShape]:
        """One for each group of layers that share a page table."""

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        """Write the batch's KV, and return the logits of its chosen rows and the hidden states of all."""
