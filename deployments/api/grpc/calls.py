"""What surrounds every gRPC method: who may call, parsing its message, the status of a failure, and the log line.

A failure sets the status and sends an empty reply, which carries that status through Serve and is dropped in the proxy.
Raising would do it too, but Serve would then log a traceback in the replica and another in the proxy.
"""

import contextlib
import time
import typing
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from google.protobuf.message import DecodeError

from deployments.api.common import limits
from deployments.api.common.access import Permission, grpc_peer_host
from deployments.api.common.body import PROTOBUF_VALUE_MARKS, estimate_parsed_bytes
from deployments.api.common.calls import Call, current_call
from deployments.api.common.errors import record_error, status_of
from deployments.api.common.service import Service
from deployments.api.common.threads import run_by_size
from specdec_core.errors import InvalidRequest, Overloaded
from specdec_core.frontend.wire import ERROR_CODE_KEY, OWN_FAILURE

ID_KEY = "request_id"  # Serve's proxy makes one for a call that has none. It is returned in the trailing metadata
AMBIGUOUS_CODES = ("INTERNAL", "UNAVAILABLE")  # Serve gives these for a gateway that died, which a client must tell

Unary = Callable[..., Awaitable[Any]]
Streaming = Callable[..., AsyncGenerator[Any, None]]


def unary(reply_type: type, *, need: Permission | None = "use") -> Callable[[Unary], Unary]:
    """For `async def Method(self, request: Type)`. With no `need`, as for health checks, it has no key or log line."""

    def decorate(method: Unary) -> Unary:
        request_type = typing.get_type_hints(method)["request"]

        async def guarded(self: Any, data: bytes, grpc_context: Any) -> Any:  # Serve looks for the last name
            with _handling(self.service, grpc_context, method.__name__, need):
                _check_access(self.service, grpc_context, need)
                with limits.GATEWAY_MEMORY.reserve(current_call().caller) as reservation:
                    return await method(self, await _parse(data, request_type, reservation))
            return reply_type()

        return guarded

    return decorate


def streaming(reply_type: type, *, need: Permission | None = "use") -> Callable[[Streaming], Streaming]:
    """The same, for a method that yields its replies."""

    def decorate(method: Streaming) -> Streaming:
        request_type = typing.get_type_hints(method)["request"]
        open_calls: set[Any] = set()

        async def guarded(self: Any, data: bytes, grpc_context: Any) -> AsyncGenerator[Any, None]:
            with _handling(self.service, grpc_context, method.__name__, need), contextlib.ExitStack() as stack:
                _check_access(self.service, grpc_context, need)
                if need is None and len(open_calls) >= limits.MAX_HEALTH_WATCHES:
                    raise Overloaded(f"the server is at its limit of {limits.MAX_HEALTH_WATCHES} such calls")
                reservation = stack.enter_context(limits.GATEWAY_MEMORY.reserve(current_call().caller))
                open_calls.add(reservation)
                stack.callback(open_calls.remove, reservation)
                async with aclosing(method(self, await _parse(data, request_type, reservation))) as replies:
                    async for reply in replies:
                        yield reply
                return
            yield reply_type()

        return guarded

    return decorate


def _check_access(service: Service, context: Any, need: Permission | None) -> None:
    peer = grpc_peer_host(context.peer())
    service.access.check_grpc_peer(peer)
    service.access.authorize(dict(context.invocation_metadata()), peer, need)


async def _parse(data: bytes, request_type: Any, reservation: limits.Reservation) -> Any:
    current_call().num_bytes = len(data)
    reservation.add(len(data) + estimate_parsed_bytes(data, PROTOBUF_VALUE_MARKS))
    try:
        return await run_by_size(request_type.FromString, data)
    except DecodeError:
        raise InvalidRequest(f"is not a valid {request_type.DESCRIPTOR.full_name}", "request") from None


@contextmanager
def _handling(service: Service, context: Any, route: str, need: Permission | None) -> Iterator[None]:
    """Turns an error into the call's status, and goes on after the block."""
    metadata = dict(context.invocation_metadata())
    call = Call(api="grpc", route=route, is_health_check=need is None)
    proxys_id = dict(context.trailing_metadata() or ()).get(ID_KEY)
    call.id = proxys_id or metadata.get(ID_KEY) or call.id
    trailers = [] if proxys_id else [(ID_KEY, call.id)]  # Serve's context keeps its own
    context.set_trailing_metadata(trailers)
    with contextlib.suppress(KeyError, ValueError):
        call.set_timeout(float(metadata[limits.DEADLINE_KEY]) - time.time())
    with service.calls.recording(call, metadata):
        try:
            yield
        except Exception as error:
            status = status_of(error)
            if status.code:
                context.set_trailing_metadata([*trailers, (ERROR_CODE_KEY, status.code)])
            code = status.grpc
            context.set_code(code)
            context.set_details((OWN_FAILURE if code.name in AMBIGUOUS_CODES else "") + record_error(error))
            call.status = code.name
        else:
            call.status, call.outcome = "OK", "ok"
