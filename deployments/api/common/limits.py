"""What one request may hold. Each limit is far above real use, and keeps one request from stalling the others."""

from specdec_core.errors import InvalidRequest

MAX_BODY_BYTES = 8 * 2**20  # parsing holds the GIL; this is a prompt of a million token ids
MAX_NESTING = 64  # templates and the grammar compiler recurse
MAX_MESSAGES = 10_000
MAX_N = 128
MAX_CHOICES = 256  # prompts times `n`: more would fill a replica's queue alone
MAX_STOPS = 64  # each is searched for after each token
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 4096  # in `logit_bias` or `stop_token_ids`, which are applied at each position
MAX_LOGPROBS = 20
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 256 * 2**10  # over the response format and all tools; compiling this takes about a second
MAX_DEPTH = 1024  # a slip of the finger must not make a forward of a million tokens
MAX_NAME_CHARS = 1024  # a model's name or a cache salt
MAX_ERROR_CHARS = 600  # an error may quote the request, and gRPC's trailers hold 8 KB


class TooLarge(InvalidRequest):
    """The request is longer than the limit in bytes."""


class TooSlow(InvalidRequest):
    """The request did not arrive within the limit in seconds."""
