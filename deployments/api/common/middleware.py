"""What surrounds every HTTP route: the call's log line, and CORS."""

import contextlib

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.api.common.backend import Outcome
from deployments.api.common.calls import Call, CallLog
from deployments.api.common.service import Service
from deployments.api.common.transport import CLIENT_LEFT
from deployments.api.grpc.deadlines import earliest_expiry_s

ID_HEADER = "x-request-id"  # Serve's proxy makes one for a request that has none, and returns it
TIMEOUT_HEADER = "x-request-timeout-seconds"  # Serve's proxy enforces it
HEALTH_PATH = "/health"
POLLS = ("GET /metrics", "GET /v1/speculation")


def add_middleware(app: FastAPI, service: Service) -> None:
    if origins := service.settings.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,  # or Chrome keeps a public page from a service on this machine
            expose_headers=[ID_HEADER, "retry-after"],
        )
    app.add_middleware(_Logged, log=service.calls)


class _Logged:
    def __init__(self, app: ASGIApp, log: CallLog) -> None:
        self._app = app
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == HEALTH_PATH:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        call = _new_call(scope, headers)

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                if ID_HEADER not in headers:
                    message["headers"] = [*message.get("headers", ()), (ID_HEADER.encode(), call.id.encode())]
            await send(message)

        with self._log.following(call, headers):
            await self._app(scope, receive, send_and_note)
            call.outcome = _outcome(call)


def _outcome(call: Call) -> Outcome | None:
    """A generation sets its own, since a stream's 200 does not say how it ended. So does any error of ours."""
    if call.status == 404:
        return "not_found"
    if call.outcome or call.meter or not isinstance(call.status, int) or call.status == CLIENT_LEFT:
        return call.outcome
    return "ok" if call.status < 400 else "invalid"


def _new_call(scope: Scope, headers: Headers) -> Call:
    route = f"{scope['method']} {scope['path']}"
    call = Call(api="http", route=route, is_poll=route in POLLS)
    call.id = headers.get(ID_HEADER) or call.id
    with contextlib.suppress(KeyError, ValueError):
        if (timeout_s := float(headers[TIMEOUT_HEADER])) > 0:
            call.deadline_s = call.arrival_s + earliest_expiry_s(timeout_s)
    return call
