"""A ragged batch, packed into one run of tokens."""

from array import array
from collections.abc import Sequence

import torch

from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import PAGE_SIZE
from specdec_core.backends.recurrent import RecurrentStep
from specdec_core.runner.interface import Feed


def slot_of(pages: Sequence[int], place: int) -> int:
    return pages[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE


def pack(
    feeds: Sequence[Feed],
    lengths: Sequence[int],
    pages: Sequence[Sequence[int]],
    recurrent: Sequence[RecurrentStep] = (),
) -> ForwardBatch:
    """Lay out feeds whose sequences hold `lengths` tokens so far, in `pages`."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    starts = [0]
    max_pages = max(map(len, pages))
    table, padding = array("q"), array("q", [0]) * max_pages
    for feed, length, own in zip(feeds, lengths, pages, strict=True):
        end = length + len(feed.token_ids)
        token_ids += feed.token_ids
        positions += range(length, end)
        for leaf in feed.leaves:
            token_ids.append(leaf.token_id)
            positions.append(end - feed.num_guesses + leaf.guess_index)
        for place in range(length, end + len(feed.leaves)):
            slots.append(slot_of(own, place))
        logit_rows += range(len(token_ids) - len(feed.leaves) - feed.num_logits, len(token_ids))
        starts.append(len(token_ids))
        table.extend(own)
        table += padding[len(own) :]
    hidden = [feed.hidden for feed in feeds if feed.hidden is not None]
    return ForwardBatch(
        token_ids=_tensor(token_ids),
        positions=_tensor(positions),
        slots=_tensor(slots),
        starts=_tensor(starts),
        page_table=_tensor(table).view(len(feeds), max_pages),
        logit_rows=_tensor(logit_rows),
        hidden=torch.cat(hidden) if hidden else None,
        recurrent=recurrent,
    )


def _tensor(values: Sequence[int]) -> torch.Tensor:
    """Many times faster than `torch.tensor`, which inspects each element."""
    return torch.frombuffer(array("q", values), dtype=torch.int64) if values else torch.empty(0, dtype=torch.int64)
