"""HTTP's plumbing: bounded bodies, each dialect's errors and event streams, and noticing a client that has left."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.api.common import limits
from deployments.api.common.access import http_need
from deployments.api.common.calls import current_call
from deployments.api.common.errors import TooLarge, anthropic_error, openai_error, status_of
from deployments.api.common.service import Service
from deployments.api.common.threads import run_by_size
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.fields import explain
from specdec_core.frontend.strict_json import parse_json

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
    return anthropic_error(error, status) if speaks_anthropic(request) else {"error": openai_error(error)}
