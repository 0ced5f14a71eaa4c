"""The pages of one group of layers: who holds which, their tensors, and the table that kernels find them by."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specdec_core.backends.kv_cache import PAGE_SIZE, KvShape, KvStore
from specdec_core.backends.transfer import pin_for_copy
from specdec_core.runner.pages import PagePool

HOST_CACHE_SHARE = 1 / 3  # of the budget: on the host, only live sequences make the pool grow past this
# Sliding layers are given room for this many sequences, each with its window and a prefill chunk.
WINDOW_SEQUENCES, CPU_WINDOW_CHUNK, GPU_WINDOW_CHUNK = 64, 512, 2048


@dataclass(slots=True)
class BlockTable:
    """One sequence's pages, in order."""

    pages: "array[int]"
    first: int = 0  # those before it have been given back
    num_listed: int = 0  # those before it are in the table


class PageGroup:
    def __init__(self, shape: KvShape, kv_dtype: str, num_pages: int, device: torch.device, index: int) -> None:
        self.window, self.page_bytes = shape.window, shape.page_bytes(kv_dtype)
        self.pool = PagePool(num_pages, int(num_pages * HOST_CACHE_SHARE) if device.type == "cpu" else num_pages)
        self.store = KvStore(shape, kv_dtype, num_pages, device, index)
        self._table = torch.zeros(8, 8, dtype=torch.int64, device=device)

    def first_needed(self, num_final: int) -> int:
        """The first page that the window still needs. A Gemma 4 assistant looks two tokens further back than it."""
        return max(0, num_final - self.window - 1) // PAGE_SIZE if self.window else 0

    def share(self, pages: Sequence[int], first: int) -> BlockTable:
        for page in pages[first:]:
            self.pool.share(page)
        return BlockTable(array("q", pages), first)

    def unwritable(self, blocks: BlockTable, num_held: int, length: int) -> list[int]:
        """The indices of the shared pages that growing from `num_held` tokens would write to, and so must copy."""
        written = range(num_held // PAGE_SIZE, min(len(blocks.pages), count_pages(length))) if length > num_held else ()
        return [place for place in written if not self.pool.is_writable(blocks.pages[place])]

    def grow(self, blocks: BlockTable, to_copy: Sequence[int], length: int) -> None:
        pages = blocks.pages
        for place in to_copy:
            shared, pages[place] = pages[place], self.pool.allocate()
            self.store.copy_page(shared, pages[place])
            self.pool.release([shared])
            blocks.num_listed = min(blocks.num_listed, place)
        pages.extend(self.pool.allocate() for _ in range(count_pages(length) - len(pages)))

    def slide(self, blocks: BlockTable, num_final: int) -> None:
        """Release the pages behind the window. They stay in the prefix cache until their room is needed."""
        if (first := self.first_needed(num_final)) > blocks.first:
            self.pool.release(blocks.pages[blocks.first : first])
            blocks.first = first

    def table(self, rows: Sequence[int], block_tables: Sequence[BlockTable]) -> torch.Tensor:
        """The page table, with these rows updated. Only new entries are written, so the cost ignores the context."""
        pairs = zip(rows, block_tables, strict=True)
        changed = [(row, each) for row, each in pairs if each.num_listed < len(each.pages)]
        if not changed:
            return self._table
        self._widen(max(row for row, _ in changed) + 1, max(len(each.pages) for _, each in changed))
        width, cells, pages = self._table.shape[1], array("q"), array("q")
        for row, each in changed:
            cells.extend(range(row * width + each.num_listed, row * width + len(each.pages)))
            pages += each.pages[each.num_listed :]
            each.num_listed = len(each.pages)
        updates = pin_for_copy(torch.frombuffer(cells + pages, dtype=torch.int64), self._table.device)
        where, what = updates.to(self._table.device, non_blocking=True).chunk(2)
        self._table.put_(where, what)
        return self._table

    def _widen(self, *shape: int) -> None:
        old = self._table
        if shape[0] > old.shape[0] or shape[1] > old.shape[1]:
            sizes = [had if had >= need else 2 * need for had, need in zip(old.shape, shape, strict=True)]
            self._table = old.new_zeros(sizes)
            self._table[: old.shape[0], : old.shape[1]] = old


def count_pages(length: int) -> int:
    return -(-length // PAGE_SIZE)


def divide_budget(
    shapes: Sequence[KvShape], kv_dtype: str, budget_bytes: int, context_length: int, chunk: int
) -> list[int]:
    """Each group's pages. Sliding layers need only so many, and give up to half the budget for one whole context."""
    sizes = [shape.page_bytes(kv_dtype) for shape in shapes]
    even = max(1, budget_bytes // sum(sizes))
    if len(shapes) == 1 or shapes[0].window:
        return [even] * len(shapes)
    for_one = count_pages(shapes[1].window + chunk) + 1
    beside_context = max(budget_bytes - count_pages(context_length) * sizes[0], budget_bytes // 2) // sizes[1]
    sliding = min(even, WINDOW_SEQUENCES * for_one, max(beside_context, for_one))
    return [max(1, (budget_bytes - sliding * sizes[1]) // sizes[0]), sliding]
