"""Batches padded to a width bucket, in buffers that never move."""

from collections.abc import Sequence

import torch

from specdec_core.backends.interface import STATE_FIELDS, ForwardBatch, Paging
from specdec_core.backends.kv_cache import PAGE_SIZE
from specdec_core.backends.transfer import pinned

# Each is a step in the cost of a forward, so each needs a knot on both sides in the controller's cost curve.
# The last is the default `batch.max_width`, so it holds a prefill chunk beside all that decodes.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 40, 48, 64, 96, 128, 192, 256, 512)
NO_SLOT = -1  # of a padding token. Any slot from 0 up may belong to a live or a cached page.

_TOKEN_IDS, _POSITIONS, _STARTS, _LOGIT_ROWS, _TABLE_ROWS, _SLOTS = range(6)  # rows of the buffer; then more slots


def bucket_for(width: int) -> int | None:
    return next((bucket for bucket in BUCKETS if bucket >= width), None)


class StaticBatch:
    """The inputs of every graph. A bucket has as many sequences as tokens; the spare ones are empty."""

    def __init__(self, context_length: int, num_groups: int, device: torch.device, *, has_states: bool = False) -> None:
        # One longer for `starts`, and one more to keep each row aligned to 16 bytes, as Triton prefers.
        shape = (_SLOTS + num_groups + has_states * len(STATE_FIELDS), BUCKETS[-1] + 2)
        self._host = torch.zeros(shape, dtype=torch.int64)
        self._slots = range(_SLOTS, _SLOTS + num_groups)
        self._host[self._slots.start : self._slots.stop] = NO_SLOT  # until the first `fill`, all is padding
        self._device = self._host.to(device, copy=True)
        table_shape = (BUCKETS[-1], -(-context_length // PAGE_SIZE))
        self._tables = [torch.zeros(table_shape, dtype=torch.int64, device=device) for _ in self._slots]

    def view(self, bucket: int, hidden: torch.Tensor | None = None) -> ForwardBatch:
        rows, states = self._device, self._device[self._slots.stop :]
        return ForwardBatch(
            token_ids=rows[_TOKEN_IDS, :bucket],
            positions=rows[_POSITIONS, :bucket],
            starts=rows[_STARTS, : bucket + 1],
            logit_rows=rows[_LOGIT_ROWS, :0],
            pagings=[
                Paging(rows[at, :bucket], table[:bucket]) for at, table in zip(self._slots, self._tables, strict=True)
            ],
            hidden=None if hidden is None else hidden[:bucket],
            state_table=states if len(states) else None,
        )

    def fill(self, batch: ForwardBatch) -> torch.Tensor:
        """Returns the batch's `logit_rows`, on the device."""
        assert batch.table_rows is not None
        host, slots = self._host.numpy(), [paging.slots for paging in batch.pagings]
        host[_TOKEN_IDS : _POSITIONS + 1], host[_STARTS], host[self._slots] = 0, len(batch.token_ids), NO_SLOT
        host_ids = batch.token_ids if batch.token_ids.is_cpu else batch.positions[:0]
        vectors: Sequence[torch.Tensor] = (host_ids, batch.positions, batch.starts, batch.logit_rows)
        states = () if batch.state_table is None else batch.state_table
        for row, vector in zip(host, (*vectors, batch.table_rows, *slots, *states), strict=False):
            row[: len(vector)] = vector.numpy()
        # From a pinned copy of its own, so that the next batch can be filled in while this one is still queued.
        self._device.copy_(pinned(self._host, self._device.device), non_blocking=True)
        if not batch.token_ids.is_cpu:
            self._device[_TOKEN_IDS, : len(batch.token_ids)] = batch.token_ids
        # The rest of a table is stale, and unread: attention stops at a sequence's last position.
        rows, num_pages = self._device[_TABLE_ROWS, : len(batch.table_rows)], host[_POSITIONS].max() // PAGE_SIZE + 1
        for table, paging in zip(self._tables, batch.pagings, strict=True):
            table[: len(rows), :num_pages] = paging.table[:, :num_pages].index_select(0, rows)
        return self._device[_LOGIT_ROWS, : len(batch.logit_rows)]
