"""A ragged batch, packed into one run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

import torch

from specdec_core.runner.interface import Feed
from specdec_core.runner.pages import PAGE_SIZE

if TYPE_CHECKING:
    from specdec_core.runner.recurrent import RecurrentStep


@dataclass(frozen=True, kw_only=True, slots=True)
class Batch:
    """The index tensors are int64. They are built on the host, and a network moves them where it needs them."""

    token_ids: torch.Tensor  # [num_tokens]
    positions: torch.Tensor  # [num_tokens]
    slots: torch.Tensor  # [num_tokens]: where each token's KV goes, as page * PAGE_SIZE + offset
    starts: torch.Tensor  # [num_sequences + 1]: each sequence's first token
    page_table: torch.Tensor  # [num_sequences, max_pages], padded with 0
    logit_rows: torch.Tensor  # the tokens whose logits are wanted
    hidden: torch.Tensor | None = None  # [num_tokens, hidden_size], for an MTP head
    recurrent: Sequence["RecurrentStep"] = ()  # one for each sequence, in a hybrid model


def pack(
    feeds: Sequence[Feed],
    lengths: Sequence[int],
    pages: Sequence[list[int]],
    recurrent: Sequence["RecurrentStep"] = (),
) -> Batch:
    """Lay out feeds whose sequences hold `lengths` tokens so far, in `pages`."""
    starts = list(accumulate((len(feed.token_ids) for feed in feeds), initial=0))
    spans = [range(length, length + len(feed.token_ids)) for feed, length in zip(feeds, lengths, strict=True)]
    slots = [
        own[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for span, own in zip(spans, pages, strict=True) for p in span
    ]
    rows = [row for feed, end in zip(feeds, starts[1:], strict=True) for row in range(end - feed.num_logits, end)]
    max_pages = max(map(len, pages))
    hidden = [feed.hidden for feed in feeds if feed.hidden is not None]
    return Batch(
        token_ids=torch.tensor([token for feed in feeds for token in feed.token_ids]),
        positions=torch.tensor([position for span in spans for position in span]),
        slots=torch.tensor(slots),
        starts=torch.tensor(starts),
        page_table=torch.tensor([own + [0] * (max_pages - len(own)) for own in pages]),
        logit_rows=torch.tensor(rows, dtype=torch.int64),
        hidden=torch.cat(hidden) if hidden else None,
        recurrent=recurrent,
    )
