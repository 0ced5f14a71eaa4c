"""How each failure shows on each API."""

import logging
from dataclasses import dataclass
from typing import Any

import grpc

from deployments.api.common.backend import RequestOutcome
from deployments.api.common.calls import current_call
from deployments.api.common.limits import MAX_ERROR_CHARS, TooLarge, TooSlow
from specdec_core.errors import ContextOverflow, InvalidRequest, Overloaded, SpecdecError, Unavailable

logger = logging.getLogger("ray.serve.specdec")  # beside the call's log line


class NotFound(InvalidRequest):
    """The request names something that the service does not have."""


class UnknownModel(NotFound):
    """The request names a model other than the one served."""


class WrongKey(SpecdecError):
    """The API key is missing or wrong."""


class Forbidden(SpecdecError):
    """The key is one of the service's, but not the one for this."""


class WrongPeer(Forbidden):
    """The service is for this machine alone, and the caller is on another."""


@dataclass(frozen=True, slots=True)
class ErrorStatus:
    http: int
    grpc: grpc.StatusCode
    type: str = "invalid_request_error"  # as OpenAI calls it
    code: str | None = None
    outcome: RequestOutcome = "invalid"


_STATUSES: dict[type[Exception], ErrorStatus] = {  # a subclass comes before its base
    UnknownModel: ErrorStatus(404, grpc.StatusCode.NOT_FOUND, code="model_not_found", outcome="not_found"),
    NotFound: ErrorStatus(404, grpc.StatusCode.NOT_FOUND, outcome="not_found"),
    ContextOverflow: ErrorStatus(400, grpc.StatusCode.INVALID_ARGUMENT, code="context_length_exceeded"),
    TooLarge: ErrorStatus(413, grpc.StatusCode.INVALID_ARGUMENT, code="request_too_large"),
    TooSlow: ErrorStatus(408, grpc.StatusCode.DEADLINE_EXCEEDED, code="request_timeout"),
    InvalidRequest: ErrorStatus(400, grpc.StatusCode.INVALID_ARGUMENT),
    WrongKey: ErrorStatus(
        401, grpc.StatusCode.UNAUTHENTICATED, "authentication_error", "invalid_api_key", "unauthorized"
    ),
    Forbidden: ErrorStatus(403, grpc.StatusCode.PERMISSION_DENIED, "permission_error", outcome="unauthorized"),
    Overloaded: ErrorStatus(429, grpc.StatusCode.RESOURCE_EXHAUSTED, "rate_limit_error", "overloaded", "overloaded"),
    Unavailable: ErrorStatus(503, grpc.StatusCode.UNAVAILABLE, "server_error", "unavailable", "unavailable"),
    Exception: ErrorStatus(500, grpc.StatusCode.INTERNAL, "server_error", outcome="error"),
}
_ANTHROPIC_TYPES = {  # by HTTP status
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_MISSING_ROUTES = {  # by a part of the path; the first that matches
    **dict.fromkeys(("embeddings", "embedding", "embed"), "this service generates text, and gives no embeddings"),
    **dict.fromkeys(("rerank", "reranking", "moderations"), "this service generates text, and does not rank it"),
    **dict.fromkeys(("audio", "images", "videos", "realtime"), "this service reads and writes only text"),
    **dict.fromkeys(("batches", "files"), "nothing is stored here; `specdec batch` answers a file of requests"),
    "conversations": "nothing is stored here; send the whole history with each request",
    "api": "this service lacks Ollama's own API; choose OpenAI's in the client, with the base URL ending in /v1",
    **dict.fromkeys(("chat", "completions", "completion", "models"), "OpenAI's base URL should end in one /v1"),
    "messages": "Anthropic's base URL should have no /v1, and the routes are /v1/messages and its count_tokens",
    "responses": "responses are made at /v1/responses, and none is stored",
}


def status_of(error: Exception) -> ErrorStatus:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def record_error(error: Exception) -> str:
    """Note the error in the call's log line, and return the message for the client. An unexpected one is logged."""
    call = current_call()
    call.outcome = status_of(error).outcome
    call.details["error"] = type(error).__name__
    if isinstance(error, InvalidRequest) and error.field:  # not its message, which may quote the request
        call.details["param"] = error.field
    elif isinstance(error, Overloaded | Unavailable):
        call.details["cause"] = str(error)
    if isinstance(error, SpecdecError):
        return str(error)[:MAX_ERROR_CHARS]
    logger.error("Request %r failed unexpectedly", call.id, exc_info=error)
    return "the request failed unexpectedly; the gateway's log has the cause"


def missing_route(method: str, path: str) -> NotFound:
    """The error for a route that the service lacks."""
    names = path.lower().split("/")
    reason = next((reason for name, reason in _MISSING_ROUTES.items() if name in names), None)
    return NotFound(f"there is no route {method} {path[:200]}: {reason or '/docs lists those that there are'}")


def openai_error(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    field = error.field[:MAX_ERROR_CHARS] if isinstance(error, InvalidRequest) and error.field else None
    return {"message": record_error(error), "type": status.type, "param": field, "code": status.code}


def anthropic_error(error: Exception, http_status: int) -> dict[str, Any]:
    message = record_error(error)
    if isinstance(error, ContextOverflow):  # agents look for these words, and then shorten their history
        message = f"prompt is too long: {error.num_tokens} tokens > {error.limit} maximum ({message})"
    return {
        "type": "error",
        "error": {"type": _ANTHROPIC_TYPES.get(http_status, "invalid_request_error"), "message": message},
    }
