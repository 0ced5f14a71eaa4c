"""A ragged batch, packed into one run of tokens."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from specdec_core.backends.interface import ForwardBatch, Paging, RecurrentStep
from specdec_core.backends.kv_cache import PAGE_SIZE
from specdec_core.runner.interface import ForwardInput


class GroupPages(NamedTuple):
    by_sequence: Sequence[Sequence[int]]
    table: torch.Tensor


def slot_of(pages: Sequence[int], place: int) -> int:
    return pages[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE


def pack(
    inputs: Sequence[ForwardInput],
    lengths: Sequence[int],
    table_rows: Sequence[int],
    groups: Sequence[GroupPages],
    recurrent: Sequence[RecurrentStep] = (),
) -> ForwardBatch:
    """Lay out inputs whose sequences hold `lengths` tokens so far."""
    token_ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    starts, places = [0], []
    for item, length in zip(inputs, lengths, strict=True):
        end = length + len(item.token_ids)
        token_ids += item.token_ids
        positions += range(length, end)
        for leaf in item.leaves:
            token_ids.append(leaf.token_id)
            positions.append(end - item.num_guesses + leaf.guess_index)
        places.append(range(length, end + len(item.leaves)))
        logit_rows += range(len(token_ids) - len(item.leaves) - item.num_logits, len(token_ids))
        starts.append(len(token_ids))
    pagings = [
        Paging(_tensor([slot_of(own, at) for own, span in zip(pages, places, strict=True) for at in span]), table)
        for pages, table in groups
    ]
    hidden = [item.hidden for item in inputs if item.hidden is not None]
    return ForwardBatch(
        token_ids=_tensor(token_ids),
        positions=_tensor(positions),
        starts=_tensor(starts),
        logit_rows=_tensor(logit_rows),
        pagings=pagings,
        table_rows=_tensor(table_rows),
        hidden=torch.cat(hidden).to(groups[0].table.device) if hidden else None,
        recurrent=recurrent,
    )


def pack_steps(
    lengths: Sequence[int], table_rows: Sequence[int], groups: Sequence[GroupPages], num_steps: int
) -> list[ForwardBatch]:
    """A batch for each of the next steps, with one token for each sequence. The caller fills in `token_ids`."""
    size, steps = len(lengths), range(num_steps)
    values = [length + step for step in steps for length in lengths]
    for pages, _ in groups:
        values += [slot_of(own, length + step) for step in steps for own, length in zip(pages, lengths, strict=True)]
    by_step = _tensor(values).split(size)  # the positions of each step, then each group's slots
    starts, logit_rows, rows = _tensor(range(size + 1)), _tensor(range(size)), _tensor(table_rows)
    return [
        ForwardBatch(
            token_ids=rows,
            positions=by_step[step],
            starts=starts,
            logit_rows=logit_rows,
            pagings=[Paging(by_step[(1 + i) * num_steps + step], group.table) for i, group in enumerate(groups)],
            table_rows=rows,
        )
        for step in steps
    ]


def _tensor(values: Sequence[int]) -> torch.Tensor:
    """Many times faster than `torch.tensor`, which inspects each element."""
    return torch.frombuffer(array("q", values), dtype=torch.int64) if values else torch.empty(0, dtype=torch.int64)
