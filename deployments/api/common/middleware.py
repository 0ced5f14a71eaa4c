"""What surrounds every HTTP route: the call's log line, CORS, who may call, and its share of memory."""

import contextlib

from fastapi import FastAPI, Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.api.common import limits
from deployments.api.common.backend import RequestOutcome
from deployments.api.common.calls import Call, CallLog, current_call
from deployments.api.common.service import Service
from deployments.api.common.transport import CLIENT_LEFT, authorize, error_response
from specdec_core.errors import SpecdecError

ID_HEADER = "x-request-id"  # Serve's proxy makes one for a request that has none, and returns it
TIMEOUT_HEADER = "x-request-timeout-seconds"  # Serve's proxy enforces it
HEALTH_PATH = "/health"
POLLS = ("GET /metrics", "GET /v1/speculation")
# A page in which a key is typed loads nothing from elsewhere, and no other page may frame it.
PAGE_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"
DOCS_POLICY = f"{PAGE_POLICY}; script-src 'self' 'unsafe-inline'"  # FastAPI starts Swagger UI from an inline script


def add_middleware(app: FastAPI, service: Service) -> None:
    """Wrap the app in access checks, CORS and logging. The last that is added is the outermost."""
    app.add_middleware(_AccessMiddleware)
    if origins := service.settings.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,  # or Chrome keeps a public page from a service on this machine
            expose_headers=[ID_HEADER, "retry-after"],
        )
    app.add_middleware(_LoggingMiddleware, log=service.calls)


class _AccessMiddleware:
    """Checks the peer, reserves memory and sets the security headers on every path, even those that need no key."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["X-Content-Type-Options"] = "nosniff"
                if headers.get("content-type", "").startswith("text/html"):
                    is_docs = scope["path"].endswith("/docs")
                    headers["Content-Security-Policy"] = DOCS_POLICY if is_docs else PAGE_POLICY
            await send(message)

        try:
            authorize(request, None)
        except SpecdecError as error:
            return await error_response(error, request)(scope, receive, send)
        with limits.GATEWAY_MEMORY.reserve(current_call().caller) as request.state.reservation:
            await self._app(scope, receive, send_with_policy)


class _LoggingMiddleware:
    def __init__(self, app: ASGIApp, log: CallLog) -> None:
        self._app = app
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        call = _new_call(scope, headers)

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                if ID_HEADER not in headers:
                    message["headers"] = [*message.get("headers", ()), (ID_HEADER.encode(), call.id.encode())]
            await send(message)

        with self._log.recording(call, headers):
            await self._app(scope, receive, send_and_note)
            call.outcome = _outcome(call)


def _outcome(call: Call) -> RequestOutcome | None:
    """The outcome, by HTTP status. Our errors set their own, as does a generation, whose 200 may precede a failure."""
    if call.status == 404:
        return "not_found"
    if call.outcome or call.meter or not isinstance(call.status, int) or call.status == CLIENT_LEFT:
        return call.outcome
    return "ok" if call.status < 400 else "invalid"


def _new_call(scope: Scope, headers: Headers) -> Call:
    route = f"{scope['method']} {scope['path']}"
    call = Call(api="http", route=route, is_poll=route in POLLS, is_health_check=scope["path"] == HEALTH_PATH)
    call.id = headers.get(ID_HEADER) or call.id
    with contextlib.suppress(KeyError, ValueError):
        if (timeout_s := float(headers[TIMEOUT_HEADER])) > 0:
            call.set_timeout(timeout_s)
    return call
