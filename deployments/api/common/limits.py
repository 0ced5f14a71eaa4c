"""What callers may make a proxy or a gateway hold. docs/limits.md lists these, and those on a request's fields.

Serve's proxy loads this module, so it imports little.
"""

import asyncio
import contextlib
import resource
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterable, Iterator, Mapping

from specdec_core.errors import InvalidRequest, Overloaded

MAX_CONNECTIONS = 8192  # on each port
MAX_HEADER_BYTES = 32 * 2**10  # with the URL. Browsers send all of localhost's cookies
MAX_PIPELINED_REQUESTS = 16
MAX_BODY_BYTES = 8 * 2**20  # parsing holds the GIL; this is a prompt of a million token ids
MAX_GRPC_READS = 32  # messages on their way in, each of which may be as long as a body
MAX_HEALTH_WATCHES = 256  # they need no key, and never end
MAX_ERROR_CHARS = 600  # an error may quote the request, and gRPC's trailers hold 8 KB

READ_TIMEOUT_S = 20.0  # for a request's headers, and for each pause in its body
UPLOAD_TIMEOUT_S = 120.0  # for a whole body
WRITE_TIMEOUT_S = 300.0  # for a client that has stopped reading
KEEP_ALIVE_S = 90  # for a connection with no request
DEADLINE_KEY = "specdec-deadline"  # metadata with a gRPC call's own limit, in seconds since the epoch

MAX_PROXY_BYTES = 256 * 2**20  # of requests as they were sent
MAX_GATEWAY_BYTES = 2**30  # of requests once parsed, by estimate
REQUEST_OVERHEAD_BYTES = 32 * 2**10  # charged to each that has a body, so that the budgets also bound their number
HEADROOM_RATIO = 8  # a request must leave this many times its size free, which keeps room for smaller ones
INTERRUPT_DELAY_S = 0.05  # a read that has in fact ended gets this long to say so


class TooLarge(InvalidRequest):
    """The request is longer than the limit in bytes."""


class TooSlow(InvalidRequest):
    """The request did not arrive within the limit in seconds."""


def max_connections() -> int:
    """The limit for one port. It is lower where the process may open few files, which HTTP, gRPC and Ray share."""
    num_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_CONNECTIONS if num_files == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, num_files * 2 // 5)


def unverified_caller(headers: Mapping[str, str]) -> Hashable:
    """Identify a caller by the API keys that it sent. For a proxy, which cannot check them."""
    return headers.get("authorization"), headers.get("x-api-key")


class MemoryBudget:
    """The bytes that open requests may hold, of which one caller gets half. Uploads give way to smaller requests."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.by_caller = Counter[Hashable]()
        self.arriving: dict[Reservation, asyncio.Timeout] = {}  # oldest first

    @property
    def num_bytes(self) -> int:
        return self.by_caller.total()

    @contextlib.contextmanager
    def reserve(self, caller: Hashable) -> Iterator["Reservation"]:
        reservation = Reservation(self, caller)
        try:
            yield reservation
        finally:
            reservation.release()

    def make_room(self, caller: Hashable, num_bytes: int, size: int) -> None:
        """Evict uploads until `num_bytes` more fit, which bring one of the caller's requests to `size`."""
        share = self.max_bytes // 2
        headroom = min(HEADROOM_RATIO * size, share // 4)
        if size + headroom > share:
            raise TooLarge(f"would take more than the limit of {(share - headroom) / 2**20:g} MiB once parsed", "body")
        while self.by_caller[caller] + num_bytes + headroom > share:
            self._evict([each for each in self.arriving if each.caller == caller], size, share)
        while self.num_bytes + num_bytes + headroom > self.max_bytes:
            self._evict(self.arriving, size, self.max_bytes)

    def _evict(self, uploads: Iterable["Reservation"], min_bytes: int, limit: int) -> None:
        error = Overloaded(f"open requests are at the memory limit of {limit // 2**20} MiB; try again shortly")
        largest = max(uploads, key=lambda upload: upload.num_bytes, default=None)
        if largest is None or largest.num_bytes < min_bytes:
            raise error
        largest.interrupt(error)
        largest.release()


class Reservation:
    """One request's part of a budget."""

    def __init__(self, budget: MemoryBudget, caller: Hashable) -> None:
        self.caller = caller
        self.num_bytes = 0
        self._budget = budget
        self._interruption: Exception | None = None

    def add(self, num_bytes: int) -> None:
        """Reserve more bytes. Raises `Overloaded` if they do not fit now, and `TooLarge` if they never would."""
        if self._interruption:
            raise self._interruption
        if num_bytes:
            self._budget.make_room(self.caller, num_bytes, self.num_bytes + num_bytes)
            self._budget.by_caller[self.caller] += num_bytes
            self.num_bytes += num_bytes

    def release(self) -> None:
        by_caller = self._budget.by_caller
        by_caller[self.caller] -= self.num_bytes
        self.num_bytes = 0
        if not by_caller[self.caller]:
            del by_caller[self.caller]

    @contextlib.asynccontextmanager
    async def receiving(self) -> AsyncIterator[None]:
        """Wait for the client in this block. It ends with an error if that takes too long, or is interrupted."""
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_S) as self._budget.arriving[self]:
                yield
        except TimeoutError:
            too_slow = TooSlow(f"did not arrive within the limit of {UPLOAD_TIMEOUT_S:g} s", "body")
            raise self._interruption or too_slow from None
        finally:
            self._budget.arriving.pop(self, None)
            self._interruption = None

    def interrupt(self, error: Exception) -> None:
        timeout = self._budget.arriving.pop(self, None)
        if timeout and not timeout.expired():
            self._interruption = error
            timeout.reschedule(asyncio.get_running_loop().time() + INTERRUPT_DELAY_S)


GATEWAY_MEMORY = MemoryBudget(MAX_GATEWAY_BYTES)  # memory is the process's, so both APIs share one budget
