"""The runner: it keeps each sequence's tokens, pages and state, and hands batches to a network."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from specdec_core.backends.interface import Network, Output
from specdec_core.backends.kv_cache import PAGE_SIZE, KvStore
from specdec_core.backends.recurrent import RecurrentStep, State
from specdec_core.errors import Overloaded
from specdec_core.runner.batch import pack, slot_of
from specdec_core.runner.interface import Feed, KvUsage, Leaf, RunnerInfo
from specdec_core.runner.pages import PagePool, page_key, root_key
from specdec_core.runner.snapshots import Snapshots

HOST_CACHE_SHARE = 1 / 3  # of the budget: on the host, only live sequences make the pool grow past this
STATES_PER_SEQUENCE = 2  # the current one, and that at the last page boundary


@dataclass(slots=True)
class _Sequence:
    token_ids: list[int]
    num_final: int
    pages: "array[int]"
    keys: list[bytes]  # the salt's, then that of each published page
    state: State = field(default_factory=dict)
    snapshot: tuple[bytes, State] | None = None
    leaves: Sequence[Leaf] = ()  # of the last feed; their KV lies after that of `token_ids`
    is_forked: bool = False  # so the page that it writes next may be another's too


class PagedRunner:
    """See `Runner`. KV is written by position, so cutting a sequence back only changes its length."""

    def __init__(
        self, network: Network, info: RunnerInfo, device: torch.device, budget_bytes: int, *, prefix_cache: bool = True
    ) -> None:
        self.network = network
        self.info = info
        self.device = device
        self.has_prefix_cache = prefix_cache
        self.takes_leaves = info.is_batch_invariant and not network.state_bytes
        self._sequences: dict[str, _Sequence] = {}
        self._snapshots: Snapshots | None = None
        if network.state_bytes:
            budget_bytes //= 2
            self._snapshots = Snapshots(max(STATES_PER_SEQUENCE, budget_bytes // network.state_bytes))
        self._page_bytes = network.kv_shape.page_bytes(info.kv_dtype)
        num_pages = max(1, budget_bytes // self._page_bytes)
        self._pool = PagePool(num_pages, int(num_pages * HOST_CACHE_SHARE) if device.type == "cpu" else num_pages)
        self._store = KvStore(network.kv_shape, info.kv_dtype, num_pages, device)
        self.cache = self._store.layers

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int:
        self._check_unused(sequence_id)
        keys, pages = [root_key(cache_salt)], array("q")
        for start in range(0, len(reusable_ids) - PAGE_SIZE + 1, PAGE_SIZE):
            key = page_key(keys[-1], reusable_ids[start : start + PAGE_SIZE])
            if (page := self._pool.find(key)) is None:
                break
            keys.append(key)
            pages.append(page)
        state = None
        if self._snapshots:  # a recurrent model can start only where its state was kept
            while pages and not (self._has_room_for_state() and (state := self._snapshots.get(keys[-1]))):
                del keys[-1], pages[-1]
        for page in pages:
            self._pool.share(page)
        length = len(pages) * PAGE_SIZE
        self._sequences[sequence_id] = _Sequence(list(reusable_ids[:length]), length, pages, keys, state or {})
        return length

    def fork(self, sequence_id: str, branch_id: str, length: int | None = None) -> bool:
        self._check_unused(branch_id)
        trunk = self._sequences[sequence_id]
        length = len(trunk.token_ids) if length is None else length
        _check_cut(trunk, length)
        if not self._has_room_for_state():
            return False
        pages = trunk.pages[: _count_pages(length)]
        for page in pages:
            self._pool.share(page)
        trunk.is_forked = True
        self._sequences[branch_id] = replace(
            trunk, token_ids=trunk.token_ids[:length], pages=pages, keys=trunk.keys.copy(), leaves=()
        )
        return True

    def length(self, sequence_id: str) -> int:
        return len(self._sequences[sequence_id].token_ids)

    def num_reserved(self, sequence_id: str) -> int:
        return len(self._sequences[sequence_id].pages) * PAGE_SIZE

    def reserve(self, sequence_id: str, length: int) -> bool:
        sequence = self._sequences[sequence_id]
        pages = sequence.pages
        if not sequence.is_forked and 0 < length <= len(pages) * PAGE_SIZE:
            return True
        num_missing = max(0, _count_pages(length) - len(pages))
        to_copy = self._unwritable(sequence, length)
        if num_missing + len(to_copy) > self._pool.num_available or not (pages or self._has_room_for_state()):
            return False
        for index in to_copy:
            shared, pages[index] = pages[index], self._pool.allocate()
            self._store.copy_page(shared, pages[index])
            self._pool.release([shared])
        pages.extend(self._pool.allocate() for _ in range(num_missing))
        return True

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed], *, keep_hidden: bool = False) -> Output:
        sequences = [self._sequences[feed.sequence_id] for feed in feeds]
        pairs = list(zip(sequences, feeds, strict=True))
        for sequence, feed in pairs:
            self._make_room(sequence, feed)
        steps = [self._recurrent_step(*pair) for pair in pairs] if self._snapshots else []
        batch = pack(feeds, [len(s.token_ids) for s in sequences], [s.pages for s in sequences], steps)
        output = self.network.forward(batch, self.cache)
        for index, (sequence, feed) in enumerate(pairs):  # only now, so that a failed forward changes nothing
            num_final = _final_length(sequence, feed)
            sequence.token_ids += feed.token_ids
            sequence.leaves = feed.leaves
            self._finalise(sequence, num_final)
            if steps:
                self._keep_state(sequence, steps[index], is_prefill=len(feed.token_ids) - feed.num_guesses > 1)
        return output if keep_hidden else Output(output.logits, None)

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
            self._store.copy_token(slot_of(sequence.pages, place), slot_of(sequence.pages, length - 1))
            sequence.token_ids[length - 1] = leaf.token_id
        del sequence.token_ids[length:]
        sequence.leaves = ()
        self._finalise(sequence, length)

    def close(self, sequence_id: str) -> None:
        if sequence := self._sequences.pop(sequence_id, None):
            self._pool.release(sequence.pages)
            self._publish_snapshot(sequence)

    def usage(self) -> KvUsage:
        return KvUsage(
            num_sequences=len(self._sequences),
            num_pages=self._pool.num_pages,
            num_live_pages=self._pool.num_live,
            num_cached_pages=self._pool.num_cached,
            page_size=PAGE_SIZE,
            page_bytes=self._page_bytes,
        )

    def _check_unused(self, sequence_id: str) -> None:
        if sequence_id in self._sequences:
            raise ValueError(f"sequence {sequence_id} is already open")

    def _unwritable(self, sequence: _Sequence, length: int) -> list[int]:
        """The indices of the pages that growing to `length` would write to, and that others can read."""
        num_held, pages = len(sequence.token_ids), sequence.pages
        written = range(num_held // PAGE_SIZE, min(len(pages), _count_pages(length))) if length > num_held else ()
        return [index for index in written if not self._pool.is_writable(pages[index])]

    def _make_room(self, sequence: _Sequence, feed: Feed) -> None:
        length = len(sequence.token_ids) + len(feed.token_ids)
        if not feed.token_ids or length > self.info.context_length:
            raise ValueError(f"cannot feed {len(feed.token_ids)} tokens to a sequence of {len(sequence.token_ids)}")
        if feed.leaves and not self.takes_leaves:
            raise ValueError(f"{self.info.model} takes no leaves")
        if not self.reserve(feed.sequence_id, length + len(feed.leaves)):
            raise Overloaded("The KV cache is full.")

    def _finalise(self, sequence: _Sequence, num_final: int) -> None:
        """Offer each page that no longer holds a guess to the prefix cache."""
        sequence.num_final = num_final
        while self.has_prefix_cache and len(sequence.keys) * PAGE_SIZE <= num_final:
            index = len(sequence.keys) - 1
            token_ids = sequence.token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
            sequence.keys.append(page_key(sequence.keys[-1], token_ids))
            self._pool.publish(sequence.pages[index], sequence.keys[-1])

    def _recurrent_step(self, sequence: _Sequence, feed: Feed) -> RecurrentStep:
        final_length = _final_length(sequence, feed)
        num_folded = next((layer.length for layer in sequence.state.values()), 0)
        boundary = (final_length - 1) // PAGE_SIZE * PAGE_SIZE  # short of the end: a reused prompt feeds its last token
        is_new = self.has_prefix_cache and boundary >= max(num_folded, PAGE_SIZE)
        return RecurrentStep(sequence.state, final_length, boundary if is_new else None)

    def _keep_state(self, sequence: _Sequence, step: RecurrentStep, *, is_prefill: bool) -> None:
        sequence.state = step.after
        if step.snapshot_length:
            sequence.snapshot = sequence.keys[step.snapshot_length // PAGE_SIZE], step.snapshot
            if is_prefill:  # while decoding, one for every page would crowd out the rest: the last goes in on closing
                self._publish_snapshot(sequence)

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
        return STATES_PER_SEQUENCE * sum(bool(sequence.pages) for sequence in self._sequences.values())


def _count_pages(length: int) -> int:
    return -(-length // PAGE_SIZE)


def _check_cut(sequence: _Sequence, length: int) -> None:
    if not sequence.num_final <= length <= len(sequence.token_ids):
        raise ValueError(f"cannot cut {len(sequence.token_ids)} tokens, {sequence.num_final} final, to {length}")


def _final_length(sequence: _Sequence, feed: Feed) -> int:
    """A feed of guesses alone leaves earlier guesses open too."""
    num_certain = len(feed.token_ids) - feed.num_guesses
    return len(sequence.token_ids) + num_certain if num_certain > 0 else sequence.num_final
