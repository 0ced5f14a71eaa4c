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


class ContextOverflow(InvalidRequest):
    """The prompt leaves no room for an answer. Clients look for the message's words to know that they should cut it."""

    def __init__(self, num_tokens: int, limit: int, field: str) -> None:
        problem = f"the prompt has at least {num_tokens}, and the answer needs room too"
        super().__init__(f"this model's maximum context length is {limit} tokens, but {problem}", field)
        self.args = (num_tokens, limit, field)
        self.num_tokens, self.limit = num_tokens, limit


class Overloaded(SpecdecError):
    """The queue is full: HTTP 429, gRPC RESOURCE_EXHAUSTED."""


class Unavailable(SpecdecError):
    """No replica can serve the request now: HTTP 503, gRPC UNAVAILABLE."""


class RequestFailed(Unavailable):
    """A model that works fails on this one request, so no other replica is given it."""


class ModelError(SpecdecError):
    """A model cannot be found, loaded or paired."""


class ConfigError(SpecdecError):
    """A setting, flag or input file is wrong."""
