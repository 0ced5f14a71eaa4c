"""The arithmetic of a model, apart from the bookkeeping of its sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from specdec_core.backends.kv_cache import KvCache, KvShape
from specdec_core.backends.recurrent import RecurrentStep


@dataclass(frozen=True, kw_only=True, slots=True)
class ForwardBatch:
    """The index tensors are int64. They are built on the host, and a network moves them where it needs them.

    A sequence's tokens fill consecutive places in its pages. A token whose position is less than its place is a leaf:
    it sees the places before its position, and itself. Only a batch-invariant network is given leaves.
    """

    token_ids: torch.Tensor  # [num_tokens]
    positions: torch.Tensor  # [num_tokens]
    slots: torch.Tensor  # [num_tokens]: where each token's KV goes, as page * PAGE_SIZE + offset
    starts: torch.Tensor  # [num_sequences + 1]: each sequence's first token
    page_table: torch.Tensor  # [num_sequences, max_pages], padded with 0
    logit_rows: torch.Tensor  # the tokens whose logits are wanted
    hidden: torch.Tensor | None = None  # [num_tokens, hidden_size], for an MTP head
    recurrent: Sequence[RecurrentStep] = ()  # one for each sequence, in a hybrid model


@dataclass(frozen=True, slots=True)
class Output:
    logits: torch.Tensor  # float32 [sum of num_logits, vocab_size], in the order of the feeds
    hidden: torch.Tensor | None  # [all tokens fed, hidden_size], after the last norm, if asked for


class Network(Protocol):
    kv_shape: KvShape
    state_bytes: int  # of one sequence's recurrent state; 0 for a model that only attends

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        """Write the batch's KV, and return the logits of its chosen rows and the hidden states of all."""
