"""The runner: it keeps each sequence's tokens, pages and state, and hands batches to a network."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from specdec_core.backends.interface import Network, Output
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer
from specdec_core.backends.recurrent import RecurrentStep, State
from specdec_core.errors import Overloaded
from specdec_core.runner.batch import pack
from specdec_core.runner.interface import Feed, KvUsage, RunnerInfo
from specdec_core.runner.pages import PagePool, page_key, root_key
from specdec_core.runner.snapshots import Snapshots

HOST_CACHE_SHARE = 1 / 3  # of the budget: on the host, only live sequences make the pool grow past this
STATES_PER_SEQUENCE = 2  # the current one, and that at the last page boundary


@dataclass(slots=True)
class _Sequence:
    token_ids: list[int]
    num_final: int
    pages: list[int]
    keys: list[bytes]  # the salt's, then that of each published page
    state: State = field(default_factory=dict)
    snapshot: tuple[bytes, State] | None = None


class PagedRunner:
    """See `Runner`. KV is written by position, so cutting a sequence back only changes its length."""

    def __init__(
        self, network: Network, info: RunnerInfo, device: torch.device, budget_bytes: int, *, prefix_cache: bool = True
    ) -> None:
        self.network = network
        self.info = info
        self.device = device
        self.has_prefix_cache = prefix_cache
        self._sequences: dict[str, _Sequence] = {}
        self._snapshots: Snapshots | None = None
        if network.state_bytes:
            budget_bytes //= 2
            self._snapshots = Snapshots(max(STATES_PER_SEQUENCE, budget_bytes // network.state_bytes))
        self._page_bytes = network.kv_shape.page_bytes(info.kv_dtype)
        num_pages = max(1, budget_bytes // self._page_bytes)
        self._pool = PagePool(num_pages, int(num_pages * HOST_CACHE_SHARE) if device.type == "cpu" else num_pages)
        self.cache = {i: KvLayer(network.kv_shape, info.kv_dtype, num_pages, device) for i in network.kv_shape.layers}

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int:
        if sequence_id in self._sequences:
            raise ValueError(f"sequence {sequence_id} is already open")
        keys, pages = [root_key(cache_salt)], []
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

    def length(self, sequence_id: str) -> int:
        return len(self._sequences[sequence_id].token_ids)

    def reserve(self, sequence_id: str, length: int) -> bool:
        pages = self._sequences[sequence_id].pages
        num_missing = -(-length // PAGE_SIZE) - len(pages)
        if num_missing > self._pool.num_available or not (pages or self._has_room_for_state()):
            return False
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
            self._finalise(sequence, feed.token_ids, _final_length(sequence, feed))
            if steps:
                self._keep_state(sequence, steps[index], is_prefill=len(feed.token_ids) - feed.num_guesses > 1)
        return output if keep_hidden else Output(output.logits, None)

    def truncate(self, sequence_id: str, length: int) -> None:
        sequence = self._sequences[sequence_id]
        if not sequence.num_final <= length <= len(sequence.token_ids):
            raise ValueError(f"cannot cut {len(sequence.token_ids)} tokens, {sequence.num_final} final, to {length}")
        del sequence.token_ids[length:]
        self._finalise(sequence, (), length)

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

    def _make_room(self, sequence: _Sequence, feed: Feed) -> None:
        length = len(sequence.token_ids) + len(feed.token_ids)
        if not feed.token_ids or length > self.info.context_length:
            raise ValueError(f"cannot feed {len(feed.token_ids)} tokens to a sequence of {len(sequence.token_ids)}")
        if not self.reserve(feed.sequence_id, length):
            raise Overloaded("The KV cache is full.")

    def _finalise(self, sequence: _Sequence, new_ids: Sequence[int], num_final: int) -> None:
        """Append tokens, and offer each page that no longer holds a guess to the prefix cache."""
        sequence.token_ids.extend(new_ids)
        sequence.num_final = num_final
        if self.has_prefix_cache:
            for index in range(len(sequence.keys) - 1, num_final // PAGE_SIZE):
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


def _final_length(sequence: _Sequence, feed: Feed) -> int:
    """A feed of guesses alone leaves earlier guesses open too."""
    num_certain = len(feed.token_ids) - feed.num_guesses
    return len(sequence.token_ids) + num_certain if num_certain > 0 else sequence.num_final
