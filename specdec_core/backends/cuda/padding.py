"""The static input buffers of the CUDA graphs, and the width buckets that a batch is padded to."""

import torch

from specdec_core.backends.interface import STATE_FIELDS, ForwardBatch, Paging
from specdec_core.backends.kv_cache import PAGE_SIZE
from specdec_core.backends.transfer import pin_for_copy

# Up to 256, each bucket is a step in the cost of a forward, and the controller's cost curve has a knot on both sides of
# it. From there on a token of padding costs as much as a real one, so the buckets lie close together.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 40, 48, 64, 96, 128, 192, 256, 288, 320, 352, 384, 448, 512)
NO_SLOT = -1  # of a padding token. Any slot from 0 up may belong to a live or a cached page.

# The rows of the buffer. Each further group of layers adds a row of slots, and the state table follows those.
_TOKEN_IDS, _POSITIONS, _STARTS, _LOGIT_ROWS, _TABLE_ROWS, _SLOTS = range(6)


def bucket_for(width: int) -> int | None:
    """The narrowest bucket that holds so many tokens, if any does."""
    return next((bucket for bucket in BUCKETS if bucket >= width), None)


class StaticBatch:
    """The inputs of every graph, at fixed addresses. A bucket has as many sequences as tokens; spare ones are empty."""

    def __init__(self, context_length: int, num_groups: int, device: torch.device, *, has_states: bool = False) -> None:
        num_state_rows = len(STATE_FIELDS) if has_states else 0
        # One column more for `starts`, and another to keep each row aligned to 16 bytes, as Triton prefers.
        self._host = torch.zeros((_SLOTS + num_groups + num_state_rows, BUCKETS[-1] + 2), dtype=torch.int64)
        self._slots = slice(_SLOTS, _SLOTS + num_groups)
        self._host[self._slots] = NO_SLOT  # until the first `fill`, all is padding
        self._device = self._host.to(device, copy=True)
        table_shape = (BUCKETS[-1], -(-context_length // PAGE_SIZE))
        self._tables = [torch.zeros(table_shape, dtype=torch.int64, device=device) for _ in range(num_groups)]

    def view(self, bucket: int, hidden: torch.Tensor | None = None) -> ForwardBatch:
        """The buffers as a batch of this width."""
        rows, states = self._device, self._device[self._slots.stop :]
        pairs = zip(rows[self._slots], self._tables, strict=True)
        return ForwardBatch(
            token_ids=rows[_TOKEN_IDS, :bucket],
            positions=rows[_POSITIONS, :bucket],
            starts=rows[_STARTS, : bucket + 1],
            logit_rows=rows[_LOGIT_ROWS, :0],
            pagings=[Paging(slots[:bucket], table[:bucket]) for slots, table in pairs],
            hidden=None if hidden is None else hidden[:bucket],
            state_table=states if len(states) else None,
        )

    def fill(self, batch: ForwardBatch) -> torch.Tensor:
        """Copy a batch into the buffers, and return its `logit_rows` on the device."""
        assert batch.table_rows is not None
        host, width = self._host.numpy(), len(batch.token_ids)
        host[_TOKEN_IDS : _POSITIONS + 1], host[_STARTS], host[self._slots] = 0, width, NO_SLOT
        vectors = [batch.positions, batch.starts, batch.logit_rows, batch.table_rows]
        vectors += [paging.slots for paging in batch.pagings]
        vectors += [] if batch.state_table is None else batch.state_table
        for row, vector in zip(host[_POSITIONS:], vectors, strict=False):
            row[: len(vector)] = vector.numpy()
        if batch.token_ids.is_cpu:
            host[_TOKEN_IDS, :width] = batch.token_ids.numpy()
        self._upload()
        if not batch.token_ids.is_cpu:
            self._device[_TOKEN_IDS, :width] = batch.token_ids
        # The rest of a table is stale, and unread: attention stops at a sequence's last position.
        rows, num_pages = self._device[_TABLE_ROWS, : len(batch.table_rows)], host[_POSITIONS].max() // PAGE_SIZE + 1
        for table, paging in zip(self._tables, batch.pagings, strict=True):
            table[: len(rows), :num_pages] = paging.table[:, :num_pages].index_select(0, rows)
        return self._device[_LOGIT_ROWS, : len(batch.logit_rows)]

    def fill_with_dummies(self, width: int, vocab_size: int) -> None:
        """Fill the buffers with sequences of two tokens, which write no KV and no recurrent state."""
        columns = torch.arange(self._host.shape[1])
        self._host.zero_()
        self._host[_TOKEN_IDS], self._host[_POSITIONS] = (columns + width) % vocab_size, columns % 2
        self._host[_STARTS], self._host[self._slots] = (2 * columns).clamp(max=width), NO_SLOT
        self._upload()

    def _upload(self) -> None:
        """Through a pinned copy of its own, so that the next batch can be filled in while this one is still queued."""
        self._device.copy_(pin_for_copy(self._host, self._device.device), non_blocking=True)
