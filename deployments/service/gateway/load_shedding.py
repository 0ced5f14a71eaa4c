"""Refuses a flood in Serve's HTTP proxy, where a refusal costs a tenth of what it does in a gateway.

Without it every request is passed on to a gateway, and that gateway's health checks queue behind them. The door only
turns away what the gateways would: they tell it the service's capacity with each response, and it tells them with the
next request how many it has refused. The proxy loads this module, so it imports little.
"""

import json
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("ray.serve.specdec.requests")
T = TypeVar("T")

ROUTES = frozenset({"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"})
CAPACITY_HEADER, REFUSED_HEADER = "x-specdec-capacity", "x-specdec-refused"
FIRST_CAPACITY = 1024  # until a gateway has answered anything, a health check included

_CAUSE = "the target replicas hold all the requests that they can; try again shortly"
_ERROR = {"message": _CAUSE, "type": "rate_limit_error", "param": None, "code": "overloaded"}
_BODY = json.dumps({"type": "error", "error": _ERROR})  # both OpenAI's shape and Anthropic's


def middlewares() -> list[Middleware]:
    """Serve's proxy calls this, by the name in `placement.CLUSTER_ENV`."""
    return [Middleware(LoadShedder)]


class LoadShedder:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._capacity = FIRST_CAPACITY
        self._num_inside = 0
        self._num_unreported = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif scope["method"] != "POST" or scope["path"] not in ROUTES:
            await self._pass_on(scope, receive, send)
        elif self._num_inside < self._capacity:
            await self._let_in(scope, receive, send)
        else:
            await self._refuse(scope, receive, send)

    async def _let_in(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_body = False

        async def receive_body() -> Message:
            nonlocal has_body
            message = await (receive() if has_body else self._outside(receive()))
            has_body = not message.get("more_body")
            return message

        self._num_inside += 1
        try:
            await self._pass_on(scope, receive_body, lambda message: self._outside(send(message)))
        finally:
            self._num_inside -= 1

    async def _outside(self, client: Awaitable[T]) -> T:
        """A request that waits for a slow client holds no place in a target, so it holds none here."""
        self._num_inside -= 1
        try:
            return await client
        finally:
            self._num_inside += 1

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def learn_capacity(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                self._capacity = int(headers.get(CAPACITY_HEADER, self._capacity))
                del headers[CAPACITY_HEADER]
            await send(message)

        if not scope["path"].startswith("/-/"):  # Serve answers these itself
            MutableHeaders(scope=scope)[REFUSED_HEADER], self._num_unreported = str(self._num_unreported), 0
        await self._app(scope, receive, learn_capacity)

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._num_unreported += 1
        request_id = Headers(scope=scope).get("x-request-id", "")[:200] or uuid.uuid4().hex
        headers = {"Retry-After": "1", "X-Request-ID": request_id}
        await Response(_BODY, 429, headers, "application/json")(scope, receive, send)
        line = {"id": request_id, "api": "http", "route": f"POST {scope['path']}", "status": 429}
        logger.info(json.dumps(line | {"outcome": "overloaded"}))


class CapacityReporter:
    """The gateway's side. Use it only behind a door, which keeps clients from setting the header."""

    def __init__(self, app: ASGIApp, capacity: Callable[[], int], on_refused: Callable[[int], None]) -> None:
        self._app = app
        self._capacity = capacity
        self._on_refused = on_refused

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def tell_capacity(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[CAPACITY_HEADER] = str(self._capacity())
            await send(message)

        if scope["type"] == "http" and (num_refused := int(Headers(scope=scope).get(REFUSED_HEADER, 0))):
            self._on_refused(num_refused)
        await self._app(scope, receive, tell_capacity)
