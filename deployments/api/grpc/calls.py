"""What surrounds every gRPC method: who may call, the status of a failure, and the call's log line.

A failure sets the status and sends an empty reply, which carries that status through Serve. Raising would do it too,
but Serve would then log a traceback in the replica and another in the proxy, for every refusal.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from deployments.api.common.access import Need, grpc_peer_host
from deployments.api.common.calls import Call, current_call
from deployments.api.common.errors import report, status_of
from deployments.api.common.service import Service
from deployments.api.grpc.deadlines import DEADLINE_KEY
from specdec_core.frontend.wire import OWN_FAILURE

ID_KEY = "request_id"  # Serve's proxy makes one for a call that has none, and returns it in the trailing metadata
SERVES_CODES = ("INTERNAL", "UNAVAILABLE")  # also those of a gateway that died, which a client must tell apart

Unary = Callable[..., Awaitable[Any]]
Streaming = Callable[..., AsyncGenerator[Any, None]]


def unary(reply_type: type, *, need: Need | None = "use") -> Callable[[Unary], Unary]:
    """For `async def Method(self, request)`. With no `need`, as for health checks, there is no key and no log line."""

    def decorate(method: Unary) -> Unary:
        async def guarded(self: Any, request: Any, grpc_context: Any) -> Any:  # Serve looks for that name
            with _handling(self.service, grpc_context, method.__name__, need):
                _check_access(self.service, grpc_context, need)
                return await method(self, request)
            return reply_type()

        return guarded

    return decorate


def streaming(reply_type: type, *, need: Need | None = "use") -> Callable[[Streaming], Streaming]:
    """The same, for a method that yields its replies."""

    def decorate(method: Streaming) -> Streaming:
        async def guarded(self: Any, request: Any, grpc_context: Any) -> AsyncGenerator[Any, None]:
            with _handling(self.service, grpc_context, method.__name__, need):
                _check_access(self.service, grpc_context, need)
                async with aclosing(method(self, request)) as replies:
                    async for reply in replies:
                        yield reply
                return
            yield reply_type()

        return guarded

    return decorate


def _check_access(service: Service, context: Any, need: Need | None) -> None:
    peer, call = grpc_peer_host(context.peer()), current_call()
    service.access.check_grpc_peer(peer)
    caller = service.access.check(dict(context.invocation_metadata()), peer, need)
    call.caller, call.is_operator = caller.id, caller.is_operator


@contextmanager
def _handling(service: Service, context: Any, route: str, need: Need | None) -> Iterator[None]:
    """Turns an error into the call's status, and goes on after the block."""
    metadata = dict(context.invocation_metadata())
    call = Call(api="grpc", route=route)
    call.id = dict(context.trailing_metadata() or ()).get(ID_KEY) or metadata.get(ID_KEY) or call.id
    with contextlib.suppress(KeyError, ValueError):
        call.deadline_s = call.arrival_s + float(metadata[DEADLINE_KEY]) - time.time()
    with service.calls.following(call, metadata) if need else contextlib.nullcontext():
        try:
            yield
        except Exception as error:
            code = status_of(error).grpc
            context.set_code(code)
            context.set_details((OWN_FAILURE if code.name in SERVES_CODES else "") + report(error))
            call.status = code.name
        else:
            call.status, call.outcome = "OK", "ok"
