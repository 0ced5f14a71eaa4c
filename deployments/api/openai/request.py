"""The bodies of vLLM's routes for tokens. Completions and chat take an `HttpRequest` as it is."""

from specdec_core.frontend.fields import Fields, Name, TokenIds
from specdec_core.frontend.request import Request


class TokenizeRequest(Request):
    """Takes a `prompt` or `messages`."""

    return_token_strs: bool = False


class DetokenizeRequest(Fields):
    model: Name | None = None
    tokens: TokenIds
