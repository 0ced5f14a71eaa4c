"""Limits on what gRPC calls may hold before any method sees them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from deployments.api.common import limits
from deployments.api.common.limits import MemoryBudget, Reservation, TooSlow
from specdec_core.errors import InvalidRequest, Overloaded

# Their messages go on as bytes. The gateway parses one only once it knows the caller.
_OWN_SERVICES = ("/specdec.", "/grpc.health.v1.")
_CODES: dict[type[Exception], grpc.StatusCode] = {
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    TooSlow: grpc.StatusCode.DEADLINE_EXCEEDED,
}
SLOW_READ_S = 0.5  # before a read that others wait behind counts as slow


def options() -> dict[str, int]:
    return {
        "grpc.max_receive_message_length": limits.MAX_BODY_BYTES,
        "grpc.max_allowed_incoming_connections": limits.max_connections(),
        "grpc.server_handshake_timeout_ms": round(1000 * limits.READ_TIMEOUT_S),
        "grpc.max_connection_idle_ms": round(1000 * limits.KEEP_ALIVE_S),
        # Otherwise gRPC takes in megabytes of each call's message before anyone asks for it.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": limits.REQUEST_OVERHEAD_BYTES,
        "grpc.so_reuseport": 0,  # or a taken port would be shared silently
    }


class CallLimiter(grpc.aio.ServerInterceptor):
    """Bounds each call's memory and time. It declares every method as streaming, so gRPC leaves the reading to it."""

    def __init__(self) -> None:
        self._budget = MemoryBudget(limits.MAX_PROXY_BYTES)
        self._reads = _ReadLimiter()

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        if (method := await continuation(details)) is None:
            return None
        kinds = {False: "unary", True: "stream"}
        handle = getattr(method, f"{kinds[method.request_streaming]}_{kinds[method.response_streaming]}")
        parse = None if details.method.startswith(_OWN_SERVICES) else method.request_deserializer

        async def call(_requests: Any, own_context: Any) -> None:
            context = _Context(own_context)
            try:
                with self._budget.reserve(limits.unverified_caller(dict(context.invocation_metadata()))) as reservation:
                    reservation.add(limits.REQUEST_OVERHEAD_BYTES)
                    async with contextlib.aclosing(self._read(context, reservation, parse)) as messages:
                        request = messages if method.request_streaming else await anext(messages, None)
                        if request is None:  # or gRPC has already refused it for its size
                            raise InvalidRequest("the call ended with no message")
                        if method.response_streaming:
                            await _write_all(handle(request, context), context)
                        else:
                            await _write(await handle(request, context), context)
            except (InvalidRequest, Overloaded) as error:
                context.set_code(_CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT))
                context.set_details(str(error))

        return grpc.stream_stream_rpc_method_handler(call, response_serializer=method.response_serializer)

    async def _read(self, context: Any, reservation: Reservation, parse: Callable[[bytes], Any] | None) -> Any:
        while True:
            async with reservation.receiving(), self._reads.reading(reservation):
                data = await context.read()
            if data is grpc.aio.EOF:
                return
            reservation.add(len(data))
            yield parse(data) if parse else data


async def _write_all(replies: Any, context: Any) -> None:
    async with contextlib.aclosing(replies):
        async for reply in replies:
            await _write(reply, context)


async def _write(reply: Any, context: Any) -> None:
    if context.code() not in (None, 0, grpc.StatusCode.OK):
        return  # the reply only carried a failure's status
    try:
        async with asyncio.timeout(limits.WRITE_TIMEOUT_S):
            await context.write(reply)
    except TimeoutError:
        raise TooSlow(f"no reply was read within the limit of {limits.WRITE_TIMEOUT_S:g} s") from None


class _Context:
    """gRPC's context, with the deadline in its metadata, since Serve passes no deadline on to a gateway."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._peer: str = context.peer()
        self._metadata = list(context.invocation_metadata())
        if (timeout_s := context.time_remaining()) is not None:
            self._metadata += [(limits.DEADLINE_KEY, str(time.time() + timeout_s))]

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return self._metadata

    def peer(self) -> str:
        """Serve asks again after a cancel. gRPC has freed the call by then, and its own answer is a segfault."""
        return self._peer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class _ReadLimiter:
    """Lets only a few messages be read at once, since a message's size is not known until it is whole.

    The newest call goes next, and a slow read gives way to it. So calls that never send their message delay no other.
    """

    def __init__(self) -> None:
        self._reading: dict[Reservation, float] = {}  # and since when, longest first
        self._waiting: dict[Reservation, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def reading(self, call: Reservation) -> AsyncIterator[None]:
        may_read = self._waiting[call] = asyncio.Event()
        try:
            self._hand_out()
            await may_read.wait()
            yield
        finally:
            self._waiting.pop(call, None)
            self._reading.pop(call, None)
            self._hand_out()

    def _hand_out(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting and len(self._reading) < limits.MAX_GRPC_READS:
            call, may_read = self._waiting.popitem()
            self._reading[call] = loop.time()
            may_read.set()
        if self._timer:
            self._timer.cancel()
        if self._waiting:
            call, since_s = next(iter(self._reading.items()))
            error = Overloaded(f"the server is at its limit of {limits.MAX_GRPC_READS} slow uploads; try again shortly")
            self._timer = loop.call_at(since_s + SLOW_READ_S, call.interrupt, error)
