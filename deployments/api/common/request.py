"""A request's body on HTTP: the core's request, with the fields that only OpenAI's API has."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from deployments.api.common.other_fields import ALIASES, check_other_fields, translate_other_fields
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.fields import Fields
from specdec_core.frontend.request import MaxTokens, NumLogprobs, Request
from specdec_core.frontend.strict_json import Json


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class HttpRequest(Request):
    ALIASES: ClassVar[Mapping[str, str]] = {**Request.ALIASES, **ALIASES}

    max_completion_tokens: MaxTokens | None = None
    top_logprobs: NumLogprobs = 0
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_token_origins: bool = False

    @classmethod
    def normalise(cls, data: Json) -> Json:
        warnings = translate_other_fields(data)
        if data.get("suffix") == "":  # as editors send it at the end of a file
            del data["suffix"]
        data = super().normalise(data)
        data["warnings"] += warnings + check_other_fields(data, cls)
        return data

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and self.logprobs is None:
            raise InvalidRequest("needs logprobs to be true", "top_logprobs")
        return self

    def require(self, name: str) -> None:
        """Raise unless this field was given. Each route needs either `prompt` or `messages`."""
        if name not in self.model_fields_set:
            raise InvalidRequest("is required", name)

    def resolved(self, defaults: Mapping[str, Any]) -> Self:
        """A copy with `defaults` for the fields that were left out, and with OpenAI's own fields in the core's."""
        changes = {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        if self.temperature == 0:  # who asks for greedy decoding wants the likeliest token
            changes.pop("repetition_penalty", None)
        if self.max_completion_tokens is not None:
            changes["max_tokens"] = self.max_completion_tokens
        if self.top_logprobs:
            changes["logprobs"] = self.top_logprobs
        return self.model_copy(update=changes)
