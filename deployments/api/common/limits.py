"""What one request may hold. Each limit is far above real use, and keeps one request from stalling the others."""

from specdec_core.errors import InvalidRequest

MAX_BODY_BYTES = 8 * 2**20  # parsing holds the GIL; this is a prompt of a million token ids
MAX_ERROR_CHARS = 600  # an error may quote the request, and gRPC's trailers hold 8 KB


class TooLarge(InvalidRequest):
    """The request is longer than the limit in bytes."""


class TooSlow(InvalidRequest):
    """The request did not arrive within the limit in seconds."""
