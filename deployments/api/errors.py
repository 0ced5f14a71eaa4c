"""How each failure shows on each API."""

import logging
from dataclasses import dataclass

import grpc

from deployments.api.backend import Outcome
from deployments.api.limits import MAX_ERROR_CHARS
from specdec_core.errors import InvalidRequest, Overloaded, SpecdecError, Unavailable

logger = logging.getLogger(__name__)


class UnknownModel(InvalidRequest):
    """The request names a model other than the one served."""


class TooLarge(InvalidRequest):
    """The request is longer than the limit in bytes."""


class WrongKey(SpecdecError):
    """The API key is missing or wrong."""


class WrongPeer(SpecdecError):
    """The service is for this machine alone, and the caller is on another."""


@dataclass(frozen=True, slots=True)
class ErrorStatus:
    http: int
    grpc: grpc.StatusCode
    type: str  # as OpenAI calls it
    code: str | None = None
    outcome: Outcome = "invalid"


_STATUSES: dict[type[Exception], ErrorStatus] = {  # a subclass comes before its base
    UnknownModel: ErrorStatus(404, grpc.StatusCode.NOT_FOUND, "invalid_request_error", "model_not_found"),
    TooLarge: ErrorStatus(413, grpc.StatusCode.INVALID_ARGUMENT, "invalid_request_error", "request_too_large"),
    InvalidRequest: ErrorStatus(400, grpc.StatusCode.INVALID_ARGUMENT, "invalid_request_error"),
    WrongKey: ErrorStatus(401, grpc.StatusCode.UNAUTHENTICATED, "authentication_error", "invalid_api_key"),
    WrongPeer: ErrorStatus(403, grpc.StatusCode.PERMISSION_DENIED, "permission_error"),
    Overloaded: ErrorStatus(429, grpc.StatusCode.RESOURCE_EXHAUSTED, "rate_limit_error", "overloaded", "overloaded"),
    Unavailable: ErrorStatus(503, grpc.StatusCode.UNAVAILABLE, "server_error", "unavailable", "unavailable"),
    Exception: ErrorStatus(500, grpc.StatusCode.INTERNAL, "server_error", outcome="error"),
}


def status_of(error: Exception) -> ErrorStatus:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def report(error: Exception) -> str:
    """What the client is told. An unexpected failure goes to the log instead."""
    if isinstance(error, SpecdecError):
        return str(error)[:MAX_ERROR_CHARS]
    logger.error("A request failed unexpectedly", exc_info=error)
    return "the request failed unexpectedly; the gateway's log has the cause"
