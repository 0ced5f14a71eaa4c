"""The types of a request's compound fields. Each takes OpenAI's shape, and that of protos/inference.proto."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from typing_extensions import TypedDict  # pydantic refuses that of `typing` before Python 3.12

from specdec_core.errors import InvalidRequest
from specdec_core.frontend import limits
from specdec_core.frontend.strict_json import Json, field_name, parse_json
from specdec_core.settings import Ahead, DrafterName
from specdec_core.text.history import split_parts

TOOL_MODES = ("auto", "none", "required")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "reasoning", "redacted_thinking")


def explain(error: Mapping[str, Any]) -> InvalidRequest:
    """Turn one of pydantic's errors into ours, without the input that it quotes."""
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace(" after validation", "")
    if error["type"] in ("model_type", "model_attributes_type", "dict_type"):
        message = "should be a JSON object"
    return InvalidRequest(message, field_name([key for key in error["loc"] if key != "[key]"]))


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
        Annotated[int, Field(ge=0, le=limits.MAX_DEPTH)] | None,
        BeforeValidator(lambda depth: None if depth == "auto" else depth, json_schema_input_type=Literal["auto"] | int),
    ] = Field(default=None, description="Draft tokens in each round. 0 is plain decoding.")
    drafters: Annotated[list[DrafterName], Field(max_length=8, fail_fast=True), BeforeValidator(_as_list)] | None = None
    ahead: Ahead | None = Field(default=None, description="Whether the draft goes on while the target verifies.")

    @classmethod
    def normalise(cls, data: Json) -> Json:
        if isinstance(data.get("ahead"), bool):
            data["ahead"] = "on" if data["ahead"] else "off"
        return data


class Metadata(Fields):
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


# Tools and messages stay plain dicts, since chat templates take them as such.


def _nest_function(data: Any) -> Any:
    """OpenAI nests the fields of a tool or a call under `function`, and the proto does not."""
    match data := drop_nulls(data):
        case {"type": str(kind)} if kind != "function":
            raise ValueError(f"is of the type {kind[:100]!r}, but this service has only tools of the type 'function'")
    return {"function": data} | data if isinstance(data, dict) else data


def _or_json_text(name: str) -> Any:
    """The proto holds such a field as text, and adds "_json" to its name."""
    return Field(validation_alias=AliasChoices(name, f"{name}_json"))


class Function(TypedDict):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: NotRequired[str]
    parameters: NotRequired[Annotated[JsonObject, _or_json_text("parameters")]]
    strict: NotRequired[bool]


class ToolFields(TypedDict):
    type: NotRequired[Literal["function"]]
    function: Annotated[Function, BeforeValidator(drop_nulls)]


Tools = Annotated[
    list[Annotated[ToolFields, BeforeValidator(_nest_function)]], Field(max_length=limits.MAX_TOOLS, fail_fast=True)
]


class AllowedTools(TypedDict):
    mode: NotRequired[Literal["auto", "required"]]
    tools: Tools


class ToolChoiceFields(TypedDict):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: NotRequired[Function]
    allowed_tools: NotRequired[AllowedTools]


def _read_tool_choice(choice: Any) -> Any:
    match choice := drop_nulls(choice):
        case str() if choice in TOOL_MODES:
            return {"type": choice}
        case {"type": kind} if kind in TOOL_MODES:
            return {"type": kind}
        case str(name) | {"function": {"name": name}}:
            return {"type": "function", "function": {"name": name}}
        case {"allowed_tools": allowed}:
            return {"type": "allowed_tools", "allowed_tools": drop_nulls(allowed)}
    raise ValueError('should be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}')


ToolChoice = Annotated[
    ToolChoiceFields, BeforeValidator(_read_tool_choice, json_schema_input_type=str | ToolChoiceFields)
]


class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[Annotated[str | Json, _or_json_text("arguments")]]


class PastCallFields(TypedDict):
    id: NotRequired[str]
    function: Annotated[CalledFunction, BeforeValidator(drop_nulls)]


PastCall = Annotated[PastCallFields, BeforeValidator(_nest_function)]


def join_parts(content: Any, separator: str = "\n") -> Any:
    """The text of a list of text parts. Anything else is returned as it is."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"has a part of the type {kind[:100]!r}, but the model reads only text")
            case _:
                raise ValueError('should be text, or a list of parts such as {"type": "text", "text": ...}')
    return separator.join(texts)


class MessageFields(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(join_parts, json_schema_input_type=str | list[Json])]
    name: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Annotated[list[PastCall], Field(fail_fast=True)]]
    tool_call_id: NotRequired[str]


def _read_message(data: Any) -> Any:
    """Gather the reasoning, which clients send in three ways, and take a refusal for the content."""
    if not isinstance(data := drop_nulls(data), dict):
        return data
    if "content" not in data and data.get("role") not in ("assistant", "tool"):
        raise ValueError("needs a content")
    content, thought = data.get("content") or data.get("refusal") or "", None
    if isinstance(content, list):
        content, thought = split_parts(content)
    reasoning = data.get("reasoning") or data.get("reasoning_content") or thought or None
    if data.get("images"):
        raise ValueError("has images, but the model reads only text")
    if "function_call" in data:  # OpenAI's earlier form
        data.setdefault("tool_calls", [data["function_call"]])
    return drop_nulls(data | {"content": content, "reasoning": reasoning})


Message = Annotated[MessageFields, BeforeValidator(_read_message)]


def leave_out(kind: str, path: str, warnings: list[str]) -> str:
    """Warn of content that the model cannot read, and return the text that tells the model of it."""
    warnings.append(f"{path}: left out, since the model cannot read the type {kind[:100]!r}")
    return f"[Left out: content of the type {kind[:100]}, which you cannot read.]"


def without_media(message: Any, path: str, warnings: list[str]) -> Any:
    """A message that is not validated yet, with a note in place of each image, sound or file."""
    if not isinstance(message, dict):
        return message
    parts = message.get("content") or ""
    if message.get("images") and isinstance(parts, str):  # Ollama's form
        note = leave_out("image", f"{path}.images", warnings)
        return message | {"content": f"{parts}\n{note}", "images": None}
    if not isinstance(parts, list):
        return message
    parts = parts.copy()
    for i, part in enumerate(parts):
        match part:
            case {"type": str(kind)} if kind not in _TEXT_PARTS:
                parts[i] = {"type": "text", "text": leave_out(kind, f"{path}.content[{i}]", warnings)}
    return message | {"content": parts}
