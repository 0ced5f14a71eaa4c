"""HTTP's plumbing: bounded bodies, each dialect's errors and event streams, and noticing a client that has left."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from deployments.api.anthropic import reply as anthropic_reply
from deployments.api.common import limits
from deployments.api.common.access import http_need
from deployments.api.common.calls import current_call
from deployments.api.common.errors import TooLarge, openai_error, status_of
from deployments.api.common.events import Delta
from deployments.api.common.service import Service
from deployments.api.common.strict_json import parse_json
from deployments.api.common.threads import run_by_size
from deployments.api.openai.request import explain
from specdec_core.errors import InvalidRequest

RETRY_AFTER_S = 1  # a place in the queue opens whenever any sequence ends
CLIENT_LEFT = 499  # only logs see it


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


def guarded_router() -> APIRouter:
    return APIRouter(
        route_class=GuardedRoute,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # only gives the OpenAPI page its box for the key
        responses={"4XX": {"description": "Refused. `error.message` names the field and says why."}},
    )


class GuardedRoute(APIRoute):
    """Checks the key before it reads a byte of the body, and the body's size before it parses it."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                peer, call = request.client.host if request.client else "", current_call()
                need = http_need(request.method, self.path)
                caller = request.app.state.service.access.check(request.headers, peer, need)
                call.caller, call.is_operator = caller.id, caller.is_operator
                return await handle(await _ParsedRequest.read(request) if self.body_field else request)
            except ClientDisconnect:
                return Response(status_code=CLIENT_LEFT)
            except RequestValidationError as error:
                first = error.errors()[0]
                return error_response(explain(first | {"loc": first["loc"][1:]}), request)
            except Exception as error:
                return error_response(error, request)

        return guarded


class _ParsedRequest(Request):
    """Hands FastAPI a body that was read within the limit, and if large, parsed off the event loop."""

    content: bytes
    parsed: Any

    @classmethod
    async def read(cls, request: Request) -> "_ParsedRequest":
        # A browser lets any page post a form to a local service, but not JSON.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise InvalidRequest("should be application/json", "Content-Type")
        content = bytearray()
        async for piece in request.stream():
            content += piece
            if len(content) > limits.MAX_BODY_BYTES:
                raise TooLarge(f"is longer than the limit of {limits.MAX_BODY_BYTES} bytes", "body")
        self = cls(request.scope, request.receive)
        self.content = bytes(content)
        current_call().num_bytes = len(content)
        self.parsed = await run_by_size(len(content), parse_json, self.content)
        return self

    async def body(self) -> bytes:
        return self.content

    async def json(self) -> Any:
        return self.parsed


def speaks_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]


def error_response(error: Exception, request: Request) -> Response:
    status = status_of(error).http
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_S)
    return JSONResponse(_error_body(error, status, request), status, headers)


async def routing_error_response(request: Request, error: HTTPException) -> Response:
    body = _error_body(InvalidRequest(error.detail), error.status_code, request)
    return JSONResponse(body, error.status_code, error.headers)


def _error_body(error: Exception, status: int, request: Request) -> dict[str, Any]:
    return anthropic_reply.error_body(error, status) if speaks_anthropic(request) else {"error": openai_error(error)}


class Writer(Protocol):
    """Writes the reply to one request, in one dialect."""

    def body(self, deltas: list[Delta]) -> dict[str, Any]: ...

    def chunks(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[Any]: ...


class GenerationResponse(Response):
    """Sends nothing until the request is admitted, so that a refusal keeps its status, streamed or not."""

    def __init__(self, deltas: AsyncGenerator[Delta, None], writer: Writer, *, stream: bool) -> None:
        super().__init__()
        self._deltas = deltas
        self._writer = writer
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _until_disconnect(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._deltas):
            try:
                if self._stream:
                    events = self._events(self._writer.chunks(self._with_first(await anext(self._deltas))))
                else:
                    deltas = [delta async for delta in self._deltas]
                    whole = await asyncio.to_thread(lambda: JSONResponse(self._writer.body(deltas)))
            except Exception as error:
                return await error_response(error, Request(scope))(scope, receive, send)
            if not self._stream:
                return await whole(scope, receive, send)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx in front holds chunks back
            await StreamingResponse(events, headers=headers, media_type="text/event-stream").stream_response(send)

    async def _with_first(self, first: Delta) -> AsyncIterator[Delta]:
        yield first
        async for delta in self._deltas:
            yield delta

    async def _events(self, chunks: AsyncIterator[Any]) -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield _event(chunk)
        except Exception as error:
            yield _event({"error": openai_error(error)})
        else:
            yield "data: [DONE]\n\n"


class TypedEventsResponse(GenerationResponse):
    """For a dialect that names each event, and has events of its own for the end and for a failure."""

    async def _events(self, chunks: AsyncIterator[Any]) -> AsyncIterator[str]:
        async for chunk in chunks:
            yield f"event: {chunk['type']}\n{_event(chunk)}"


def _event(data: Mapping[str, Any] | str) -> str:
    """A `str` is JSON already."""
    # ASCII only, since some clients also end a line at U+2028 or U+0085.
    text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
    return f"data: {text}\n\n"


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        watching.cancel()
