"""Failures that a user can act on. Each is shown as one message, never as a traceback."""


class SpecdecError(Exception):
    """The base of every expected failure."""


class InvalidRequest(SpecdecError):
    """The request can never succeed: HTTP 400, gRPC INVALID_ARGUMENT."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message, field)  # both in `args`, so that the error survives pickling
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class Overloaded(SpecdecError):
    """The queue is full: HTTP 429, gRPC RESOURCE_EXHAUSTED."""


class Unavailable(SpecdecError):
    """No replica can serve the request now: HTTP 503, gRPC UNAVAILABLE."""


class ModelError(SpecdecError):
    """A model cannot be found, loaded or paired."""


class ConfigError(SpecdecError):
    """A setting, flag or input file is wrong."""
