"""What callers may make a proxy or a gateway hold. docs/limits.md lists these, and those on a request's fields.

Serve's proxy loads this module, so it imports little.
"""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Iterator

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

MAX_PROXY_BYTES = 256 * 2**20  # of requests as they were sent
MAX_GATEWAY_BYTES = 2**30  # of requests once parsed, by estimate
REQUEST_OVERHEAD_BYTES = 32 * 2**10  # charged to each, so that the two limits above also bound their number
HEADROOM_RATIO = 8  # a request must leave this many times its size free, so a flood shuts out no smaller request
INTERRUPT_DELAY_S = 0.05  # a read that has in fact ended gets this long to say so


class TooLarge(InvalidRequest):
    """The request is longer than the limit in bytes."""


class TooSlow(InvalidRequest):
    """The request did not arrive within the limit in seconds."""


def max_connections() -> int:
    """Fewer than the limit where the process may open few files, since HTTP, gRPC and Ray share those."""
    num_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_CONNECTIONS if num_files == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, num_files * 2 // 5)


class MemoryBudget:
    """The bytes that all open requests may hold together. Those that are still arriving give way to smaller ones."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self.arriving: dict[Reservation, asyncio.Timeout] = {}  # oldest first

    @contextlib.contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        reservation = Reservation(self)
        try:
            reservation.add(REQUEST_OVERHEAD_BYTES)
            yield reservation
        finally:
            reservation.release()

    def make_room(self, reservation: "Reservation", num_bytes: int) -> None:
        size = reservation.num_bytes + num_bytes
        headroom = min(HEADROOM_RATIO * size, self.max_bytes // 4)
        while self.num_bytes + num_bytes + headroom > self.max_bytes:
            limit = f"{self.max_bytes // 2**20} MiB"
            error = Overloaded(f"open requests are at the server's memory limit of {limit}; try again shortly")
            largest = max(self.arriving, key=lambda other: other.num_bytes, default=None)
            if largest is None or largest.num_bytes < size:
                raise error
            largest.interrupt(error)
            largest.release()


class Reservation:
    """One request's part of a budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.num_bytes = 0
        self._budget = budget
        self._interruption: Exception | None = None

    def add(self, num_bytes: int) -> None:
        """Raises `Overloaded` if they do not fit."""
        if self._interruption:
            raise self._interruption
        self._budget.make_room(self, num_bytes)
        self._budget.num_bytes += num_bytes
        self.num_bytes += num_bytes

    def release(self) -> None:
        self._budget.num_bytes -= self.num_bytes
        self.num_bytes = 0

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
