"""Turns gRPC's errors into the package's own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from specdec_core.errors import ContextOverflow, InvalidRequest, Overloaded, SpecdecError, Unavailable
from specdec_core.frontend.wire import OWN_FAILURE

_OVERFLOW = re.compile(r"(?P<field>\w+): this model's maximum context length is (?P<limit>\d+) \D+(?P<length>\d+)")


class CallFailed(SpecdecError):
    """A failure other than `InvalidRequest`, `Overloaded` and `Unavailable`: a wrong key, a passed deadline."""

    def __init__(self, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


@contextmanager
def translating_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _translate(error, address) from None


def _translate(error: grpc.RpcError, address: str) -> SpecdecError:
    code, details = error.code(), (error.details() or "").removeprefix(OWN_FAILURE)
    match code:
        case grpc.StatusCode.INVALID_ARGUMENT:
            if overflow := _OVERFLOW.match(details):
                return ContextOverflow(int(overflow["length"]), int(overflow["limit"]), overflow["field"])
            return InvalidRequest(details)
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details:  # gRPC's own words
            return InvalidRequest(f"is longer than the service's limit ({details})", "request")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Overloaded(details)
        case grpc.StatusCode.UNAVAILABLE:
            return Unavailable(f"the service at {address} is unavailable: {details}")
        case _:
            return CallFailed(details or code.name, code)
