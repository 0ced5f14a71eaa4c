"""Tracks which prompt prefixes a target has seen of late, and so probably has in its prefix cache."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from specdec_core.request import SequenceRequest

TOKENS_PER_HASH = 32


def prefix_hashes(request: SequenceRequest) -> list[int]:
    """A hash of each prefix of the prompt, the same in every process. The salt, and so the caller, is part of each."""
    prefix_hash = int.from_bytes(hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest())
    ids, hashes = request.prompt_ids, []
    for end in range(TOKENS_PER_HASH, len(ids) + 1, TOKENS_PER_HASH):
        hashes.append(prefix_hash := hash((prefix_hash, ids[end - TOKENS_PER_HASH : end])))
    return hashes


class PrefixIndex:
    def __init__(self, max_hashes: int) -> None:
        self.max_hashes = max_hashes
        self._hashes: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def add(self, hashes: Sequence[int]) -> None:
        for prefix_hash in reversed(hashes):  # as in the cache, a prefix loses its end first
            self._hashes[prefix_hash] = None
            self._hashes.move_to_end(prefix_hash)
        while len(self._hashes) > self.max_hashes:
            self._hashes.popitem(last=False)

    def num_cached_tokens(self, hashes: Sequence[int]) -> int:
        return TOKENS_PER_HASH * next((i for i, each in enumerate(hashes) if each not in self._hashes), len(hashes))

    def all_hashes(self) -> list[int]:
        """Adding these to an empty index copies this one."""
        return list(reversed(self._hashes))
