"""How each failure shows on each API."""

import logging
from dataclasses import dataclass
from typing import Any

import grpc

from deployments.api.common.backend import Outcome
from deployments.api.common.calls import current_call
from deployments.api.common.limits import MAX_ERROR_CHARS
from specdec_core.errors import ContextOverflow, InvalidRequest, Overloaded, SpecdecError, Unavailable

logger = logging.getLogger("ray.serve.specdec")  # beside the call's log line


class NotFound(InvalidRequest):
    """The request names something that the service does not have."""


class UnknownModel(NotFound):
    """The request names a model other than the one served."""


class TooLarge(InvalidRequest):
    """The request is longer than the limit in bytes."""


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
    type: str  # as OpenAI calls it
    code: str | None = None
    outcome: Outcome = "invalid"


_STATUSES: dict[type[Exception], ErrorStatus] = {  # a subclass comes before its base
    UnknownModel: ErrorStatus(404, grpc.StatusCode.NOT_FOUND, "invalid_request_error", "model_not_found", "not_found"),
    NotFound: ErrorStatus(404, grpc.StatusCode.NOT_FOUND, "invalid_request_error", outcome="not_found"),
    ContextOverflow: ErrorStatus(
        400, grpc.StatusCode.INVALID_ARGUMENT, "invalid_request_error", "context_length_exceeded"
    ),
    TooLarge: ErrorStatus(413, grpc.StatusCode.INVALID_ARGUMENT, "invalid_request_error", "request_too_large"),
    InvalidRequest: ErrorStatus(400, grpc.StatusCode.INVALID_ARGUMENT, "invalid_request_error"),
    WrongKey: ErrorStatus(
        401, grpc.StatusCode.UNAUTHENTICATED, "authentication_error", "invalid_api_key", "unauthorized"
    ),
    Forbidden: ErrorStatus(403, grpc.StatusCode.PERMISSION_DENIED, "permission_error", outcome="unauthorized"),
    Overloaded: ErrorStatus(429, grpc.StatusCode.RESOURCE_EXHAUSTED, "rate_limit_error", "overloaded", "overloaded"),
    Unavailable: ErrorStatus(503, grpc.StatusCode.UNAVAILABLE, "server_error", "unavailable", "unavailable"),
    Exception: ErrorStatus(500, grpc.StatusCode.INTERNAL, "server_error", outcome="error"),
}


def status_of(error: Exception) -> ErrorStatus:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def report(error: Exception) -> str:
    """What the client is told. The call's log line learns of it here, and an unexpected failure is logged whole."""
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


def openai_error(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    field = error.field[:MAX_ERROR_CHARS] if isinstance(error, InvalidRequest) and error.field else None
    return {"message": report(error), "type": status.type, "param": field, "code": status.code}
