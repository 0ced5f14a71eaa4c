"""Refuses in Serve's HTTP proxy what the gateways would, since a refusal there costs far less.

Without it every request is passed on to a gateway, whose health checks then queue behind them. Gateways tell the proxy
the service's capacity with each response, and it tells them with the next request how many it has refused. The proxy
loads this module, so it imports little.
"""

import json
import logging
import uuid
from collections import Counter
from collections.abc import Callable, Hashable

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.api.common import limits
from deployments.api.common.body import read_body
from deployments.api.common.limits import MemoryBudget, TooLarge, TooSlow
from deployments.service.gateway.http_server import error_body
from specdec_core.errors import Overloaded

logger = logging.getLogger("ray.serve.specdec.requests")

GENERATION_ROUTES = frozenset({"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/infill"})
CAPACITY_HEADER, REFUSED_HEADER = "x-specdec-capacity", "x-specdec-refused"
FIRST_CAPACITY = 1024  # until a gateway has answered anything, a health check included
CAPACITY_FOR_ALL_CALLERS = 2  # times that for one, so that one caller's flood leaves the others a way in

_STATUSES: dict[type[Exception], int] = {TooSlow: 408, TooLarge: 413, Overloaded: 429}


class LoadShedder:
    """The proxy's side. It passes a request on once its body is whole, so a slow upload costs a gateway nothing."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._budget = MemoryBudget(limits.MAX_PROXY_BYTES)
        self._capacity = FIRST_CAPACITY
        self._num_generating = Counter[Hashable]()  # by caller
        self._num_unreported = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            with self._budget.reserve(limits.unverified_caller(headers)) as reservation:
                receive = _replaying(await read_body(headers, receive, reservation), receive)
                if scope["method"] == "POST" and scope["path"] in GENERATION_ROUTES:
                    await self._generate(reservation.caller, scope, receive, send)
                else:
                    await self._pass_on(scope, receive, send)
        except ClientDisconnect:
            pass
        except (TooSlow, TooLarge, Overloaded) as error:
            await self._refuse(error, scope, receive, send)

    async def _generate(self, caller: Hashable, scope: Scope, receive: Receive, send: Send) -> None:
        counts = self._num_generating
        if counts[caller] >= self._capacity or counts.total() >= CAPACITY_FOR_ALL_CALLERS * self._capacity:
            raise Overloaded(f"the service is at its limit of {self._capacity} requests; try again shortly")

        def count(change: int) -> None:
            counts[caller] += change
            if not counts[caller]:
                del counts[caller]

        async def send_uncounted(message: Message) -> None:
            """A request that waits for a slow client holds no place in a target, so it holds none here."""
            count(-1)
            try:
                await send(message)
            finally:
                count(+1)

        count(+1)
        try:
            await self._pass_on(scope, receive, send_uncounted)
        finally:
            count(-1)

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

    async def _refuse(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
        status = _STATUSES[type(error)]
        request_id = Headers(scope=scope).get("x-request-id", "")[:200] or uuid.uuid4().hex
        line = {"id": request_id, "api": "http", "route": f"{scope['method']} {scope['path'][:200]}", "status": status}
        headers = {"X-Request-ID": request_id}
        if isinstance(error, Overloaded):
            self._num_unreported += 1
            headers["Retry-After"] = "1"
        elif isinstance(error, TooSlow):
            headers["Connection"] = "close"
        await Response(error_body(str(error), status), status, headers, "application/json")(scope, receive, send)
        logger.info(json.dumps(line | {"outcome": "overloaded" if isinstance(error, Overloaded) else "invalid"}))


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


class CapacityReporter:
    """The gateway's side. Use it only behind a `LoadShedder`, which keeps clients from setting the header."""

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
