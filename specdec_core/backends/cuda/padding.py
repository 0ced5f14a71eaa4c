"""Batches on the device: as they are, or padded to a width bucket in buffers that never move."""

import dataclasses

import numpy as np
import torch

from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import PAGE_SIZE

# Each is a step in the cost of a forward, so each needs a knot on both sides in the controller's cost curve.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 40, 48, 64, 96, 128, 192, 256)
NO_SLOT = -1  # of a padding token. Any slot from 0 up may belong to a live or a cached page.

_VECTORS = ("token_ids", "positions", "slots", "logit_rows", "starts")


def bucket_for(width: int) -> int | None:
    return next((bucket for bucket in BUCKETS if bucket >= width), None)


def to_device(batch: ForwardBatch, device: torch.device) -> ForwardBatch:
    """Copies without waiting for the kernels already queued."""
    if batch.slots.device.type == device.type:
        return batch
    moved = {name: getattr(batch, name).to(device, non_blocking=True) for name in (*_VECTORS, "page_table")}
    return dataclasses.replace(batch, **moved)


class StaticBatch:
    """The inputs of every graph. A bucket has as many sequences and logit rows as tokens; the spare ones are empty."""

    def __init__(self, context_length: int, device: torch.device) -> None:
        # One longer for `starts`, and one more to keep each row aligned to 16 bytes, as Triton prefers.
        self._vectors = torch.zeros((len(_VECTORS), BUCKETS[-1] + 2), dtype=torch.int64, device=device)
        self._vectors[_VECTORS.index("slots")] = NO_SLOT  # until the first `fill`, all is padding
        max_pages = -(-context_length // PAGE_SIZE)
        self._page_table = torch.zeros((BUCKETS[-1], max_pages), dtype=torch.int64, device=device)

    def view(self, bucket: int) -> ForwardBatch:
        vectors = {name: row[: bucket + (name == "starts")] for name, row in zip(_VECTORS, self._vectors, strict=True)}
        return ForwardBatch(**vectors, page_table=self._page_table[:bucket], hidden=None, recurrent=())

    def fill(self, batch: ForwardBatch) -> None:
        padding = {"slots": NO_SLOT, "starts": len(batch.token_ids)}
        staged = np.empty(self._vectors.shape, np.int64)  # a new one each time: the last may still be on its way
        for name, row in zip(_VECTORS, staged, strict=True):
            given = getattr(batch, name).numpy()
            row[: len(given)] = given
            row[len(given) :] = padding.get(name, 0)
        self._vectors.copy_(torch.from_numpy(staged), non_blocking=True)
        # The rest of the table is stale, and unread: attention stops at a sequence's last position.
        used = batch.page_table[:, : self._page_table.shape[1]]
        self._page_table[: len(used), : used.shape[1]].copy_(used, non_blocking=True)
