"""The types of a request's messages and tools. Each takes OpenAI's shape, and that of protos/inference.proto.

They stay plain dicts, since chat templates take them as such.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import AliasChoices, BeforeValidator, Field
from typing_extensions import TypedDict  # pydantic refuses that of `typing` before Python 3.12

from specdec_core.frontend import limits
from specdec_core.frontend.fields import JsonObject, drop_nulls
from specdec_core.frontend.strict_json import Json

TOOL_MODES = ("auto", "none", "required")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "reasoning", "redacted_thinking")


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


def _split_reasoning(parts: list[Any]) -> tuple[list[Any], str]:
    """A message's content without the parts that hold reasoning, and that reasoning. A refusal is text."""
    others, thoughts = [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("thinking", "reasoning", "redacted_thinking"):  # the last holds nothing that can be read
            thought = part.get(kind) or part.get("text")
            pieces = thought if isinstance(thought, list) else [{"text": thought}]  # Mistral nests text parts
            thoughts += [str(piece["text"]) for piece in pieces if isinstance(piece, dict) and piece.get("text")]
        elif kind in ("refusal", "input_text", "output_text"):
            others.append({"type": "text", "text": part.get("refusal" if kind == "refusal" else "text")})
        else:
            others.append(part)
    return others, "\n".join(thoughts)


def _read_message(data: Any) -> Any:
    """Gather the reasoning, which clients send in three ways, and take a refusal for the content."""
    if not isinstance(data := drop_nulls(data), dict):
        return data
    if "content" not in data and data.get("role") not in ("assistant", "tool"):
        raise ValueError("needs a content")
    content, thought = data.get("content") or data.get("refusal") or "", None
    if isinstance(content, list):
        content, thought = _split_reasoning(content)
    reasoning = data.get("reasoning") or data.get("reasoning_content") or thought or None
    if data.get("images"):
        raise ValueError("has images, but the model reads only text")
    if "function_call" in data:  # OpenAI's earlier form
        data.setdefault("tool_calls", [data["function_call"]])
    return drop_nulls(data | {"content": content, "reasoning": reasoning})


Message = Annotated[MessageFields, BeforeValidator(_read_message)]


def leave_out(kind: str, path: str, warnings: list[str]) -> str:
    """Warn of content that the model cannot read, and return the text that tells the model of it."""
    if len(warnings) <= limits.MAX_WARNINGS:
        warnings.append(f"{path}: left out, since the model cannot read the type {kind[:100]!r}")
    return f"[Left out: content of the type {kind[:100]}, which you cannot read.]"


def leave_out_old_media(messages: list[Any], warnings: list[str]) -> list[Any]:
    """Leave images out of a history, where a refusal would end the conversation. A user's new one is refused later."""
    kept = [_without_media(message, f"messages[{i}]", warnings) for i, message in enumerate(messages[:-1])]
    match messages[-1:]:
        case [{"role": "tool"} as result]:
            return [*kept, _without_media(result, f"messages[{len(kept)}]", warnings)]
    return kept + messages[-1:]


def _without_media(message: Any, path: str, warnings: list[str]) -> Any:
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
