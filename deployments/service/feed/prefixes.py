"""Which prompts a target has seen of late, and so probably has in its prefix cache."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from specdec_core.request import SequenceRequest

TOKENS_PER_KEY = 32


def prefix_keys(request: SequenceRequest) -> list[int]:
    """A hash of each prefix of the prompt, the same in every process. The salt, and so the caller, is part of each."""
    key = int.from_bytes(hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest())
    ids, keys = request.prompt_ids, []
    for end in range(TOKENS_PER_KEY, len(ids) + 1, TOKENS_PER_KEY):
        keys.append(key := hash((key, ids[end - TOKENS_PER_KEY : end])))
    return keys


class PrefixIndex:
    def __init__(self, max_keys: int) -> None:
        self.max_keys = max_keys
        self._keys: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # as in the cache, a prefix loses its end first
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self.max_keys:
            self._keys.popitem(last=False)

    def num_cached_tokens(self, keys: Sequence[int]) -> int:
        return TOKENS_PER_KEY * next((i for i, key in enumerate(keys) if key not in self._keys), len(keys))

    def all_keys(self) -> list[int]:
        """Adding these to an empty index copies this one."""
        return list(reversed(self._keys))
