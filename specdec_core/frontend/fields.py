"""The base of every validated object, and the types of a request's fields but for messages and tools."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from specdec_core.errors import InvalidRequest
from specdec_core.frontend import limits
from specdec_core.frontend.strict_json import Json, field_name, parse_json
from specdec_core.settings import Ahead, Depth, DrafterName


def explain(error: Mapping[str, Any]) -> InvalidRequest:
    """Turn one of pydantic's errors into ours, without the input that it quotes."""
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace(" after validation", "")
    if error["type"] in ("model_type", "model_attributes_type", "dict_type"):
        message = "should be a JSON object"
    return InvalidRequest(message, field_name(tuple(key for key in error["loc"] if key != "[key]")))


def drop_nulls(data: Any) -> Any:
    """Null means the same as a field left out."""
    if not isinstance(data, dict):
        return data
    return {name: value for name, value in data.items() if value is not None}


def _whole(value: Any) -> Any:
    """Some languages write every number with a point, so 4.0 is taken for 4."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Fields(BaseModel):
    """The base of a request and of the objects in it."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, data: Json) -> Self:
        """Validate JSON values. Raises `InvalidRequest`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise explain(error.errors()[0]) from None

    @model_validator(mode="before")
    @classmethod
    def _before_validation(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: _whole(value) for name, value in cls.normalise(drop_nulls(data)).items()}

    @classmethod
    def normalise(cls, data: Json) -> Json:
        """Rewrite other spellings of the fields as the declared ones."""
        return data


def _parse_if_text(value: Any, info: ValidationInfo) -> Any:
    return parse_json(value, info.field_name) if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, Field(max_length=limits.MAX_NAME_CHARS)]
UserName = Annotated[Name, BeforeValidator(lambda name: str(name) if isinstance(name, int) else name)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
JsonObject = Annotated[Json, BeforeValidator(_parse_if_text, json_schema_input_type=Json | str)]
ONE_OR_MANY = BeforeValidator(_as_list, json_schema_input_type=str | list[str])


class Speculation(Fields):
    model_config = ConfigDict(extra="forbid")

    depth: Annotated[
        Depth | None,
        BeforeValidator(lambda depth: None if depth == "auto" else depth, json_schema_input_type=Literal["auto"] | int),
    ] = Field(default=None, description="Draft tokens in each round. 0 is plain decoding.")
    drafters: Annotated[list[DrafterName], Field(max_length=8, fail_fast=True), BeforeValidator(_as_list)] | None = None
    ahead: Ahead | None = Field(default=None, description="Whether the draft goes on while the target verifies.")

    @classmethod
    def normalise(cls, data: Json) -> Json:
        if isinstance(data.get("ahead"), bool):
            data["ahead"] = "on" if data["ahead"] else "off"
        return data


class RequestMetadata(Fields):
    user_id: UserName = ""


class OtherFile(Fields):
    filename: Name = ""
    text: str = ""


class ResponseFormat(Fields):
    """OpenAI nests the schema and `strict` under `json_schema`. Clients of llama.cpp put them here."""

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool = False

    @classmethod
    def normalise(cls, data: Json) -> Json:
        if isinstance(data.get("json_schema"), dict):
            data = drop_nulls(data["json_schema"]) | {"type": data.get("type", "json_schema")}
        if data.get("type") == "text":
            return {"type": "text"}
        if data.get("type", "json_schema") == "json_schema" and "schema" not in data:
            raise ValueError("the type json_schema needs a json_schema with a schema")
        return data


class AnswerFormat(Fields):
    """What the answer must match. This is vLLM's `structured_outputs`."""

    model_config = ConfigDict(extra="forbid")

    json_schema: JsonObject | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choices: list[str] | None = Field(default=None, alias="choice", min_length=1, fail_fast=True)
    grammar: str | None = Field(default=None, description="GBNF or Lark.")
    strict: bool = Field(default=False, description="Refuse a schema that cannot be enforced in full.")
    whitespace_pattern: Name | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: Literal[False] = False
    disable_fallback: bool = False  # there is only one back end

    @property
    def num_constraints(self) -> int:
        return sum(each is not None for each in (self.json_schema, self.regex, self.choices, self.grammar))

    @model_validator(mode="after")
    def _check_kinds(self) -> Self:
        if self.num_constraints > (0 if self.json_object else 1):
            raise ValueError("takes only one of json, json_object, regex, choice and grammar")
        return self
