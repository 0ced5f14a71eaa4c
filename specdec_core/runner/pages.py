"""Allocates KV pages by reference count, and finds a cached prefix's pages by hash. It holds no tensors."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def root_key(cache_salt: str) -> bytes:
    return hashlib.sha256(b"salt:" + cache_salt.encode(errors="surrogatepass")).digest()


def page_key(previous_key: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a page by everything up to its end. A collision would serve another's text, hence SHA-256."""
    return hashlib.sha256(previous_key + array("q", token_ids).tobytes()).digest()


class PagePool:
    """A page is live (held by sequences), cached (held by none, but findable by its key) or free.

    Untouched pages cost no host memory. Past `num_eager_pages`, the pool evicts before it grows, so the
    prefix cache alone never drives memory up to the budget.
    """

    def __init__(self, num_pages: int, num_eager_pages: int) -> None:
        self.num_pages = num_pages
        self._num_eager_pages = num_eager_pages
        self._num_touched = 0
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._num_holders: dict[int, int] = {}
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def num_live(self) -> int:
        return len(self._num_holders)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_available(self) -> int:
        return self.num_pages - self.num_live

    def allocate(self) -> int:
        """Take a page. The caller has checked `num_available`."""
        if self._free:
            page = self._free.pop()
        elif self._cached and self._num_touched >= self._num_eager_pages:
            page, _ = self._cached.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        else:
            page = self._num_touched
            self._num_touched += 1
        self._num_holders[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a page that is full and will not change. The first with a given key stays the one that is found."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def is_writable(self, page: int) -> bool:
        """Whether its holder is the only one who can read it."""
        return self._num_holders[page] == 1 and page not in self._keys

    def share(self, page: int) -> None:
        self._cached.pop(page, None)
        self._num_holders[page] = self._num_holders.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix is no use without its start, so its end is evicted first
            self._num_holders[page] -= 1
            if self._num_holders[page] == 0:
                del self._num_holders[page]
                if page in self._keys:
                    self._cached[page] = None
                else:
                    self._free.append(page)
