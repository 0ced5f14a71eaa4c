"""The bodies of vLLM's routes for tokens. Completions and chat take an `HttpRequest` as it is."""

from deployments.api.common.request import HttpRequest
from specdec_core.frontend.fields import Fields, Name, TokenIds


class TokenizeRequest(HttpRequest):
    """Takes a `prompt` or `messages`, and reads its options as the routes that generate do."""

    return_token_strs: bool = False


class DetokenizeRequest(Fields):
    model: Name | None = None
    tokens: TokenIds
