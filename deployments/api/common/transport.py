"""HTTP's plumbing: routes that check the key and bound the body, and errors in each dialect's shape."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.api.common.access import Permission, http_permission
from deployments.api.common.body import JSON_VALUE_MARKS, estimate_parsed_bytes, read_body
from deployments.api.common.calls import current_call
from deployments.api.common.errors import anthropic_error, missing_route, openai_error, status_of
from deployments.api.common.service import Service
from deployments.api.common.threads import run_by_size
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.fields import explain
from specdec_core.frontend.strict_json import parse_json

RETRY_AFTER_S = 1  # a place in the queue opens whenever any sequence ends
CLIENT_LEFT = 499  # only logs see it


async def _service(request: Request) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_service)]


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
                authorize(request, http_permission(request.method, self.path))
                return await handle(await _ParsedRequest.read(request) if self.body_field else request)
            except ClientDisconnect:
                return Response(status_code=CLIENT_LEFT)
            except RequestValidationError as error:
                first = error.errors()[0]
                return error_response(explain(first | {"loc": first["loc"][1:]}), request)
            except Exception as error:
                return error_response(error, request)

        return guarded


def authorize(request: Request, need: Permission | None) -> None:
    request.app.state.service.access.authorize(request.headers, request.client.host if request.client else "", need)


class _ParsedRequest(Request):
    """Hands FastAPI a body that was read within the limits, and if large, parsed off the event loop."""

    content: bytes
    parsed: Any

    @classmethod
    async def read(cls, request: Request) -> "_ParsedRequest":
        # A browser lets any page post a form to a local service, but not JSON.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise InvalidRequest("should be application/json", "Content-Type")
        self, reservation = cls(request.scope, request.receive), request.state.reservation
        self.content = await read_body(request.headers, request.receive, reservation)
        current_call().num_bytes = len(self.content)
        reservation.add(estimate_parsed_bytes(self.content, JSON_VALUE_MARKS))
        self.parsed = await run_by_size(parse_json, self.content)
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
    if status == 408:  # the rest of the body will never be read
        headers["Connection"] = "close"
    return JSONResponse(_error_body(error, status, request), status, headers)


async def routing_error_response(request: Request, error: HTTPException) -> Response:
    is_missing = error.status_code == 404
    cause = missing_route(request.method, request.url.path) if is_missing else InvalidRequest(error.detail)
    body = _error_body(cause, error.status_code, request)
    return JSONResponse(body, error.status_code, error.headers)


def _error_body(error: Exception, status: int, request: Request) -> dict[str, Any]:
    return anthropic_error(error, status) if speaks_anthropic(request) else {"error": openai_error(error)}
