"""The runner: it keeps each sequence's tokens, pages and state, and hands batches to a network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from specdec_core.backends.cuda.graphs import Record
from specdec_core.backends.expert_cache import ExpertCache
from specdec_core.backends.interface import ForwardBatch, Network, Output, RecurrentStep, State
from specdec_core.backends.kv_cache import PAGE_SIZE
from specdec_core.errors import Overloaded
from specdec_core.runner.batch import GroupPages, pack, pack_steps, slot_of
from specdec_core.runner.interface import ForwardInput, KvUsage, Leaf, RunnerInfo
from specdec_core.runner.page_group import (
    CPU_WINDOW_CHUNK,
    GPU_WINDOW_CHUNK,
    BlockTable,
    PageGroup,
    count_pages,
    divide_budget,
)
from specdec_core.runner.pages import page_key, root_key
from specdec_core.runner.snapshots import STATES_PER_SEQUENCE, Snapshots, count_states

# Of a prompt's snapshots, the latest are kept longest. The very last may hold tokens that the next turn leaves out.
KEPT_SNAPSHOTS = 2


@dataclass(slots=True)
class _Sequence:
    token_ids: list[int]
    num_final: int
    block_tables: list[BlockTable]  # one for each group of layers
    row: int  # of the page tables
    keys: list[bytes]  # the salt's, then that of each published page
    state: State = field(default_factory=dict)
    snapshot: tuple[bytes, State] | None = None  # at the last page boundary, with that page's key
    prompt_snapshots: tuple[bytes, ...] = ()  # the keys of the latest that its prefill published
    leaves: Sequence[Leaf] = ()  # of the last input; their KV lies after that of `token_ids`
    is_forked: bool = False  # so the page that it writes next may be another's too


class PagedRunner:
    """A `Runner` on a paged KV cache. KV is written by position, so cutting a sequence back only changes its length."""

    has_kv = True
    guesses_per_forward = 1
    experts: ExpertCache | None = None  # if they are streamed
    load_key: str | None = None  # the same for two loads that compute the same bits, if that is known
    record: Record | None = None  # if the network has graphs

    def __init__(
        self, network: Network, info: RunnerInfo, device: torch.device, budget_bytes: int, *, prefix_cache: bool = True
    ) -> None:
        self.network = network
        self.info = info
        self.device = device
        self.has_prefix_cache = prefix_cache
        self.takes_leaves = info.is_batch_invariant and not network.state_bytes
        self._sequences: dict[str, _Sequence] = {}
        self._chunk = GPU_WINDOW_CHUNK if device.type == "cuda" else CPU_WINDOW_CHUNK
        self._snapshots: Snapshots | None = None
        if network.state_bytes:
            page_bytes = sum(shape.page_bytes(info.kv_dtype) for shape in network.kv_shapes)
            num_states = count_states(budget_bytes, count_pages(info.context_length) * page_bytes, network.state_bytes)
            self._snapshots = Snapshots(num_states)
            budget_bytes = max(budget_bytes - num_states * network.state_bytes, budget_bytes // 2)
        counts = divide_budget(network.kv_shapes, info.kv_dtype, budget_bytes, info.context_length, self._chunk)
        self._groups = [
            PageGroup(shape, info.kv_dtype, count, device, index)
            for index, (shape, count) in enumerate(zip(network.kv_shapes, counts, strict=True))
        ]
        self._sliding = [(index, group) for index, group in enumerate(self._groups) if group.window]
        self._free_rows: list[int] = []
        self._max_length = min(map(self._longest_in, self._groups))
        self.cache = {index: layer for group in self._groups for index, layer in group.store.layers.items()}

    def add_notes(self, *notes: str) -> None:
        self.info = replace(self.info, notes=(*self.info.notes, *notes))

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int:
        self._check_unused(sequence_id)
        keys, state = self._cached_prefix(reusable_ids, cache_salt)
        length = (len(keys) - 1) * PAGE_SIZE
        block_tables = [
            group.share([group.pool.find(key) or 0 for key in keys[1:]], group.first_needed(length))
            for group in self._groups
        ]
        token_ids = list(reusable_ids[:length])
        self._sequences[sequence_id] = _Sequence(token_ids, length, block_tables, self._row(), keys, state)
        return length

    def fork(self, sequence_id: str, branch_id: str, length: int | None = None) -> bool:
        self._check_unused(branch_id)
        trunk = self._sequences[sequence_id]
        length = len(trunk.token_ids) if length is None else length
        _check_cut(trunk, length)
        if not self._has_room_for_state():
            return False
        pairs = zip(self._groups, trunk.block_tables, strict=True)
        block_tables = [group.share(held.pages[: count_pages(length)], held.first) for group, held in pairs]
        trunk.is_forked = True
        self._sequences[branch_id] = replace(
            trunk,
            token_ids=trunk.token_ids[:length],
            block_tables=block_tables,
            row=self._row(),
            keys=trunk.keys.copy(),
            leaves=(),
        )
        return True

    def length(self, sequence_id: str) -> int:
        return len(self._sequences[sequence_id].token_ids)

    def num_reserved(self, sequence_id: str) -> int:
        return len(self._sequences[sequence_id].block_tables[0].pages) * PAGE_SIZE

    def reserve(self, sequence_id: str, length: int, max_chunk: int | None = None) -> bool:
        sequence = self._sequences[sequence_id]
        block_tables, num_held = sequence.block_tables, len(sequence.token_ids)
        room = min(len(block_tables[0].pages), len(block_tables[-1].pages)) * PAGE_SIZE
        if not sequence.is_forked and 0 < length <= room:
            return True
        growths = []
        for group, held in zip(self._groups, block_tables, strict=True):
            own = min(length, num_held + max_chunk) if group.window and max_chunk else length
            to_copy = group.unwritable(held, num_held, own)
            if max(0, count_pages(own) - len(held.pages)) + len(to_copy) > group.pool.num_available:
                return False
            growths.append((group, held, to_copy, own))
        if not (block_tables[0].pages or self._has_room_for_state()):
            return False
        for group, held, to_copy, own in growths:
            group.grow(held, to_copy, own)
        return True

    @torch.inference_mode()
    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output:
        sequences = [self._sequences[item.sequence_id] for item in inputs]
        pairs = list(zip(sequences, inputs, strict=True))
        for item in inputs:
            self._make_room(item.sequence_id, len(item.token_ids), len(item.leaves))
        steps = [self._recurrent_step(s, _final_length(s, item)) for s, item in pairs] if self._snapshots else []
        batch = pack(inputs, [len(s.token_ids) for s in sequences], *self._page_tables(sequences), steps)
        output = self.network.forward(batch, self.cache)
        for index, (sequence, item) in enumerate(pairs):  # only now, so that a failed forward changes nothing
            num_final = _final_length(sequence, item)
            sequence.token_ids += item.token_ids
            sequence.leaves = item.leaves
            self._finalise(sequence, num_final)
            if steps:
                self._keep_state(sequence, steps[index], is_prefill=len(item.token_ids) - item.num_guesses > 1)
        return output if keep_hidden else Output(output.logits, None)

    @torch.inference_mode()
    def begin_steps(self, sequence_ids: Sequence[str], max_steps: int) -> "_Steps":
        sequences = [self._sequences[sequence_id] for sequence_id in sequence_ids]
        for sequence_id in sequence_ids:
            self._make_room(sequence_id, max_steps)
        lengths = [len(sequence.token_ids) for sequence in sequences]
        return _Steps(self, sequences, iter(pack_steps(lengths, *self._page_tables(sequences), max_steps)))

    def batch_for_kv_reader(self, inputs: Sequence[ForwardInput]) -> ForwardBatch:
        """A batch for a network that reads this one's KV: each input's one token sees all of its sequence."""
        sequences = [self._sequences[item.sequence_id] for item in inputs]
        return pack(inputs, [len(sequence.token_ids) - 1 for sequence in sequences], *self._page_tables(sequences))

    def finalise(self, sequence_id: str, length: int) -> None:
        sequence = self._sequences[sequence_id]
        if length > sequence.num_final:
            _check_cut(sequence, length)
            self._finalise(sequence, length)

    def truncate(self, sequence_id: str, length: int, leaf: Leaf | None = None) -> None:
        sequence = self._sequences[sequence_id]
        _check_cut(sequence, length)
        if leaf:
            if sequence.is_forked:
                raise ValueError("a forked sequence cannot keep a leaf")
            place = len(sequence.token_ids) + sequence.leaves.index(leaf)
            for group, held in zip(self._groups, sequence.block_tables, strict=True):
                group.store.copy_token(slot_of(held.pages, place), slot_of(held.pages, length - 1))
            sequence.token_ids[length - 1] = leaf.token_id
        del sequence.token_ids[length:]
        sequence.leaves = ()
        self._finalise(sequence, length)

    def close(self, sequence_id: str) -> None:
        if sequence := self._sequences.pop(sequence_id, None):
            for group, held in zip(self._groups, sequence.block_tables, strict=True):
                group.pool.release(held.pages[held.first :])
            self._free_rows.append(sequence.row)
            self._publish_snapshot(sequence)

    def usage(self) -> KvUsage:
        pool = self._groups[0].pool
        return KvUsage(
            num_sequences=len(self._sequences),
            num_pages=pool.num_pages,
            num_live_pages=pool.num_live,
            num_cached_pages=pool.num_cached,
            page_size=PAGE_SIZE,
            page_bytes=self._groups[0].page_bytes,
            max_length=self._max_length,
        )

    def _longest_in(self, group: PageGroup) -> int:
        room = group.pool.num_pages * PAGE_SIZE
        return max(room, self.info.context_length) if 0 < group.window <= room - self._chunk else room

    def _row(self) -> int:
        return self._free_rows.pop() if self._free_rows else len(self._sequences)

    def _cached_prefix(self, token_ids: Sequence[int], cache_salt: str) -> tuple[list[bytes], State]:
        """The keys up to the last place where every group has the pages that it needs, and any state was kept."""
        keys, firsts, ends = [root_key(cache_salt)], [0] * len(self._groups), []
        for start in range(0, len(token_ids) - PAGE_SIZE + 1, PAGE_SIZE):
            keys.append(page_key(keys[-1], token_ids[start : start + PAGE_SIZE]))
            pairs = zip(self._groups, firsts, strict=True)
            firsts = [len(keys) - 1 if group.pool.find(keys[-1]) is None else first for group, first in pairs]
            if firsts[0] and not self._groups[0].window:
                break
            pairs = zip(self._groups, firsts, strict=True)
            if all(first <= group.first_needed(start + PAGE_SIZE) for group, first in pairs):
                ends.append(len(keys))
        for end in reversed(ends):
            if not self._snapshots:
                return keys[:end], {}
            if self._has_room_for_state() and (state := self._snapshots.get(keys[end - 1])):
                return keys[:end], state
        return keys[:1], {}

    def _page_tables(self, sequences: list[_Sequence]) -> tuple[list[int], list[GroupPages]]:
        """Each sequence's row of the page tables, and each group's pages with its table brought up to date."""
        rows, groups = [sequence.row for sequence in sequences], []
        for index, group in enumerate(self._groups):
            block_tables = [sequence.block_tables[index] for sequence in sequences]
            groups.append(GroupPages([held.pages for held in block_tables], group.table(rows, block_tables)))
        return rows, groups

    def _check_unused(self, sequence_id: str) -> None:
        if sequence_id in self._sequences:
            raise ValueError(f"sequence {sequence_id} is already open")

    def _make_room(self, sequence_id: str, num_tokens: int, num_leaves: int = 0) -> None:
        length = self.length(sequence_id)
        if not num_tokens or length + num_tokens > self.info.context_length:
            raise ValueError(f"cannot feed {num_tokens} tokens to a sequence of {length}")
        if num_leaves and not self.takes_leaves:
            raise ValueError(f"{self.info.model} takes no leaves")
        if not self.reserve(sequence_id, length + num_tokens + num_leaves):
            raise Overloaded("The KV cache is full.")

    def _finalise(self, sequence: _Sequence, num_final: int) -> None:
        """Offer each page that no longer holds a guess to the prefix cache, and free those behind a window."""
        sequence.num_final = num_final
        while self.has_prefix_cache and len(sequence.keys) * PAGE_SIZE <= num_final:
            index = len(sequence.keys) - 1
            token_ids = sequence.token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
            sequence.keys.append(page_key(sequence.keys[-1], token_ids))
            for group, held in zip(self._groups, sequence.block_tables, strict=True):
                group.pool.publish(held.pages[index], sequence.keys[-1])
        for index, group in self._sliding:
            group.slide(sequence.block_tables[index], num_final)

    def _recurrent_step(self, sequence: _Sequence, final_length: int) -> RecurrentStep:
        num_folded = next((layer.length for layer in sequence.state.values()), 0)
        boundary = (final_length - 1) // PAGE_SIZE * PAGE_SIZE  # short of the end: a reused prompt feeds its last token
        if not self.has_prefix_cache or boundary < max(num_folded, PAGE_SIZE):
            return RecurrentStep(sequence.state, final_length, None)
        sequence.snapshot = None  # so that its memory is free before the next one takes any
        return RecurrentStep(sequence.state, final_length, boundary)

    def _keep_state(self, sequence: _Sequence, step: RecurrentStep, *, is_prefill: bool) -> None:
        sequence.state = step.after
        if step.snapshot_length:
            sequence.snapshot = sequence.keys[step.snapshot_length // PAGE_SIZE], step.snapshot
            if is_prefill:  # while decoding, one for every page would crowd out the rest: the last goes in on closing
                self._supersede_snapshots(sequence, sequence.snapshot[0])
                self._publish_snapshot(sequence)

    def _supersede_snapshots(self, sequence: _Sequence, newest: bytes) -> None:
        assert self._snapshots
        keys = (*sequence.prompt_snapshots, newest)
        for key in keys[:-KEPT_SNAPSHOTS]:
            self._snapshots.supersede(key)
        sequence.prompt_snapshots = keys[-KEPT_SNAPSHOTS:]

    def _publish_snapshot(self, sequence: _Sequence) -> None:
        if self._snapshots and sequence.snapshot:
            self._snapshots.put(*sequence.snapshot)
            self._snapshots.leave_room_for(self._num_live_states())

    def _has_room_for_state(self) -> bool:
        if not self._snapshots:
            return True
        num_states = self._num_live_states() + STATES_PER_SEQUENCE
        self._snapshots.leave_room_for(num_states)
        return num_states <= self._snapshots.capacity

    def _num_live_states(self) -> int:
        return STATES_PER_SEQUENCE * sum(bool(sequence.block_tables[0].pages) for sequence in self._sequences.values())


@dataclass(slots=True)
class _Steps:
    """Implements `Steps`."""

    runner: PagedRunner
    sequences: list[_Sequence]
    batches: Iterator[ForwardBatch]

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        runner, batch = self.runner, next(self.batches)
        batch.token_ids = token_ids.contiguous()
        if runner.network.state_bytes:
            batch.recurrent = [runner._recurrent_step(sequence, sequence.num_final) for sequence in self.sequences]
        with torch.inference_mode():
            logits = runner.network.forward(batch, runner.cache).logits
        for sequence, step in zip(self.sequences, batch.recurrent, strict=False):
            runner._keep_state(sequence, step, is_prefill=False)
        batch.recurrent = ()
        return logits

    def end(self, token_ids: Sequence[Sequence[int]]) -> None:
        for sequence, fed in zip(self.sequences, token_ids, strict=True):
            sequence.token_ids += fed
            sequence.leaves = ()


def _check_cut(sequence: _Sequence, length: int) -> None:
    if not sequence.num_final <= length <= len(sequence.token_ids):
        raise ValueError(f"cannot cut {len(sequence.token_ids)} tokens, {sequence.num_final} final, to {length}")


def _final_length(sequence: _Sequence, item: ForwardInput) -> int:
    """How many tokens are final after this input. One of guesses alone leaves earlier guesses open too."""
    num_certain = len(item.token_ids) - item.num_guesses
    return len(sequence.token_ids) + num_certain if num_certain > 0 else sequence.num_final
