"""Limits on a request's fields. Each is far above real use, and keeps one request from stalling the others."""

MAX_NESTING = 64  # templates and the grammar compiler recurse
MAX_MESSAGES = 10_000
MAX_OBJECTS = 100_000  # messages, calls and tools in a gRPC request, where each may take as little as two bytes
MAX_N = 128
MAX_CHOICES = 256  # prompts times `n`: more would fill a replica's queue alone
MAX_STOPS = 64  # each is searched for after each token
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 4096  # in `logit_bias` or `stop_token_ids`, which are applied at each position
MAX_LOGPROBS = 20
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 256 * 2**10  # over the answer's format and all tools, which are compiled to one grammar
MAX_NAME_CHARS = 1024  # a model's name, a cache salt or a user's name
MAX_PROMPT_LOGPROBS = 2**21  # that `echo` puts in a reply: prompt tokens, times `n`, times one more than `logprobs`
MAX_WARNINGS = 32  # in one reply


def max_text_chars(context_length: int) -> int:
    """The longest text that is tokenised. That takes over a hundred times the text's size in memory."""
    return max(2**20, 16 * context_length)


def max_detokenized(context_length: int) -> int:
    """The most tokens that one call turns into text."""
    return max(2**18, context_length)
