"""A ragged batch, packed into one run of tokens."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import PAGE_SIZE
from specdec_core.backends.recurrent import RecurrentStep
from specdec_core.runner.interface import Feed


def pack(
    feeds: Sequence[Feed],
    lengths: Sequence[int],
    pages: Sequence[list[int]],
    recurrent: Sequence[RecurrentStep] = (),
) -> ForwardBatch:
    """Lay out feeds whose sequences hold `lengths` tokens so far, in `pages`."""
    starts = list(accumulate((len(feed.token_ids) for feed in feeds), initial=0))
    spans = [range(length, length + len(feed.token_ids)) for feed, length in zip(feeds, lengths, strict=True)]
    slots = [
        own[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for span, own in zip(spans, pages, strict=True) for p in span
    ]
    rows = [row for feed, end in zip(feeds, starts[1:], strict=True) for row in range(end - feed.num_logits, end)]
    max_pages = max(map(len, pages))
    hidden = [feed.hidden for feed in feeds if feed.hidden is not None]
    return ForwardBatch(
        token_ids=torch.tensor([token for feed in feeds for token in feed.token_ids]),
        positions=torch.tensor([position for span in spans for position in span]),
        slots=torch.tensor(slots),
        starts=torch.tensor(starts),
        page_table=torch.tensor([own + [0] * (max_pages - len(own)) for own in pages]),
        logit_rows=torch.tensor(rows, dtype=torch.int64),
        hidden=torch.cat(hidden) if hidden else None,
        recurrent=recurrent,
    )
