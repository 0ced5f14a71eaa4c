"""Moving a batch to its device, without waiting for the kernels that are already queued."""

from dataclasses import replace

import torch

from specdec_core.backends.interface import ForwardBatch, Paging
from specdec_core.backends.kv_cache import PAGE_SIZE


def pin_for_copy(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Pin host values that are to go to a GPU. torch reuses a pinned buffer once its last copy has run."""
    return values.pin_memory() if device.type == "cuda" else values


def to_device(batch: ForwardBatch, device: torch.device) -> ForwardBatch:
    """Move a batch's indices in one copy. The page tables are on the device already, so their rows are picked there."""
    if batch.table_rows is None:
        return batch
    num_pages = int(batch.positions.max()) // PAGE_SIZE + 1
    vectors = [batch.positions, batch.starts, batch.logit_rows, batch.table_rows]
    vectors += [paging.slots for paging in batch.pagings]
    vectors += [] if batch.state_table is None else [batch.state_table.flatten()]
    moved = pin_for_copy(torch.cat(vectors), device).to(device, non_blocking=True)
    positions, starts, logit_rows, rows, *slots = moved.split([len(each) for each in vectors])
    ids = batch.token_ids
    return replace(
        batch,
        token_ids=pin_for_copy(ids, device).to(device, non_blocking=True) if ids.is_cpu else ids,
        positions=positions,
        starts=starts,
        logit_rows=logit_rows,
        pagings=[Paging(own, each.table[rows, :num_pages]) for own, each in zip(slots, batch.pagings, strict=False)],
        table_rows=None,
        host=batch,
        state_table=None if batch.state_table is None else slots[-1].view(batch.state_table.shape),
    )
