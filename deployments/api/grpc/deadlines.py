"""Tells the gateway when a gRPC stream is over: its deadline, and a cancel that Serve would miss.

`pass_deadlines` runs in Serve's proxy, so this module imports little.
"""

import asyncio
import inspect
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Any

DEADLINE_KEY = "specdec-deadline"  # metadata, in seconds since the epoch
ROUNDING = 0.02  # gRPC rounds a timeout up to three figures
TRANSIT_S = 0.05  # the client's clock began to run before the call got here


def earliest_expiry_s(timeout_s: float) -> float:
    """How soon after a call's arrival a client with this timeout may give up."""
    return timeout_s * (1 - ROUNDING) - TRANSIT_S


def deadline_of(context: Any) -> str | None:
    """`context` is gRPC's own."""
    timeout_s = context.time_remaining()
    return None if timeout_s is None else str(time.time() + earliest_expiry_s(timeout_s))


def pass_deadlines(_servicer: object, server: Any) -> None:
    """One of Serve's `grpc_servicer_functions`. It holds for the services that are listed after it."""
    make_handler = server.service_handler_factory

    def make_wrapped_handler(**method: Any) -> Callable[..., Any]:
        handler = make_handler(**method)

        async def stream(request: Any, context: Any) -> AsyncIterator[bytes]:
            replies = handler(request, _Context(context))
            async for reply in replies:
                try:
                    yield reply
                except GeneratorExit:
                    await _cancel(replies)
                    raise

        return stream if inspect.isasyncgenfunction(handler) else handler

    server.service_handler_factory = make_wrapped_handler


async def _cancel(replies: AsyncGenerator[bytes, None]) -> None:
    """Serve stops a replica's work only if the cancel finds it waiting for a reply, and not while one is being sent."""
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            async for _ in replies:
                pass


class _Context:
    """gRPC's context, with the deadline in its metadata."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._deadline = deadline_of(context)
        self._peer: str = context.peer()

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return [*self._context.invocation_metadata(), *([(DEADLINE_KEY, self._deadline)] if self._deadline else [])]

    def peer(self) -> str:
        """Serve asks again after a cancel. gRPC has freed the call by then, and its own answer is a segfault."""
        return self._peer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
