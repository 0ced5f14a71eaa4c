"""Reading tool calls from a reply. What stands between a format's tags is taken in any family's syntax."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from specdec_core.text.codec import repair
from specdec_core.text.tools import bare_keys
from specdec_core.text.tools.formats import HERMES, CallFormat
from specdec_core.text.tools.schemas import Schema, branches, json_type

Function = tuple[Any, Any]  # a name and arguments, as the model wrote them

_SPACE = r"[ \t\r\n]{0,20}"
_JSON = json.JSONDecoder(strict=False)  # which lets a raw line break into a string
_NEXT_JSON = re.compile(r"[\s;,]*(?=[{\[])")
_NAMED = re.compile(r"\s*([\w.:/-]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
_CALL_PREFIX = re.compile(r"\s*call:([\w.:/-]+)\s*(?=\{)")
_FUNCTION_TAG = re.compile(r"\s*<function=([^>\n]+)>")
# A value may hold any tag, so it ends only where what follows fits. Models sometimes leave out the last closing tag.
_PARAMETER_TAG = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?(?:</parameter>(?=\s*(?:<parameter=|</function>|\Z))|(?=</function>\s*\Z))",
    re.DOTALL,
)
_FUNCTION_END = re.compile(r"\s*</function>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)


def bare_call_pattern(names: Iterable[str]) -> str:
    """How a call without tags starts, in the syntax that Python's and llguidance's regular expressions share."""
    any_name = "|".join(name.replace(".", r"\.").replace("/", r"\/") for name in names)
    return r'\{ ("type": "function", )?"name": "(NAME)"'.replace(" ", _SPACE).replace("NAME", any_name)


class CallReader:
    def __init__(self, tools: Mapping[str, Schema], call_format: CallFormat = HERMES, *, is_held: bool = False) -> None:
        """`tools` has the parameters by name. If a grammar holds the calls, only the form that it holds counts."""
        self._tools = tools
        formats = [call_format] if is_held else [HERMES, call_format]  # fine-tunes of every family fall into Hermes'
        self.closings = {each.opening: each.closing for each in formats if each.opening}
        self.bare_pattern = None
        if not call_format.opening or (call_format.is_list and not is_held):
            self.bare_pattern = rf"(\[{_SPACE})?" + bare_call_pattern(tools)

    def read(self, body: str, closing: str = "") -> tuple[list[ToolCall], int]:
        """The calls that `body` starts with, and where they end. None if one is malformed or to no known tool."""
        try:
            if _FUNCTION_TAG.match(body):
                functions, end = self._read_tags(body, closing)
            elif named := _CALL_PREFIX.match(body):
                arguments, end = bare_keys.read(body, named.end())
                functions = [(named[1], arguments)]
            else:
                functions, end = _read_json(body) if _NEXT_JSON.match(body) else _read_named(body)
            calls = [self._call(*function) for function in functions]
        except (ValueError, TypeError, AttributeError, RecursionError):
            return [], 0
        if closing and body[end:].lstrip().startswith(closing):
            end = body.index(closing, end) + len(closing)
        return calls, end

    def _call(self, name: Any, arguments: Any) -> ToolCall:
        if isinstance(arguments, str):  # as OpenAI's API has them
            arguments = _JSON.decode(arguments or "{}")
        if name not in self._tools or not isinstance(arguments, dict):
            raise ValueError
        return ToolCall(name, repair(json.dumps(arguments, ensure_ascii=False, allow_nan=False)))

    def _read_tags(self, body: str, closing: str) -> tuple[list[Function], int]:
        inside = body.removesuffix(closing)
        functions, end = [], 0
        while function := _FUNCTION_TAG.match(inside, end):
            name, arguments, end = function[1].strip(), {}, function.end()
            while parameter := _PARAMETER_TAG.match(inside, end):
                key, end = parameter[1].strip(), parameter.end()
                arguments[key] = _typed(parameter[2], key, self._tools.get(name, {}))
            if closed := _FUNCTION_END.match(inside, end):
                end = closed.end()
            elif inside == body or inside[end:].strip():
                raise ValueError
            functions.append((name, arguments))
        return functions, end


def find_closing(body: str, closing: str) -> int | None:
    """The end of the first closing tag that is in no string and no parameter."""
    tag = re.escape(closing)
    if body.lstrip().startswith("<"):
        value_end = rf"(?:</parameter>(?=\s*(?:<parameter=|</function>|{tag}))|</function>(?=\s*{tag}))"
        inside = rf"<parameter=.*?{value_end}|(?!{tag}|<parameter=)."
    elif _CALL_PREFIX.match(body):
        inside = rf'{bare_keys.STRING}|(?!{tag}|{re.escape(bare_keys.QUOTE)})[^"]'
    else:
        inside = rf'"(?:[^"\\]|\\.)*+"|(?!{tag})[^"]'
    match = re.match(rf"(?:{inside})*+{tag}", body, re.DOTALL)
    return match.end() if match else None


def _read_json(body: str) -> tuple[list[Function], int]:
    """An object or a list of them, and any more that follow."""
    functions: list[Function] = []
    end = 0
    while start := _NEXT_JSON.match(body, end):
        try:
            value, stop = _JSON.raw_decode(body, start.end())
            more = [_function_of(call) for call in (value if isinstance(value, list) else [value])]
        except (ValueError, TypeError, AttributeError, KeyError):
            break
        functions, end = functions + more, stop
    return functions, end


def _function_of(call: dict[str, Any]) -> Function:
    call = call["function"] if isinstance(call.get("function"), dict) else call
    for key in ("arguments", "parameters"):
        if key in call:
            return call["name"], {} if call[key] is None else call[key]
    beside_the_name = {key: value for key, value in call.items() if key != "name" and value != "function"}
    return call["name"], beside_the_name


def _read_named(body: str) -> tuple[list[Function], int]:
    if not (named := _NAMED.match(body)):
        raise ValueError
    arguments, end = _JSON.raw_decode(body, named.end())
    return [(named[1], arguments)], end


def _typed(text: str, key: str, parameters: Schema) -> Any:
    """Between tags a string has no quotes, so only the schema tells 42 from "42"."""
    listed = [
        each["properties"] for each in branches(parameters, parameters) if isinstance(each.get("properties"), dict)
    ]
    schemas = [properties[key] for properties in listed if key in properties] or [
        parameters.get("additionalProperties")
    ]
    types = {branch.get("type") for schema in schemas for branch in branches(schema, parameters)}
    try:
        value = _JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    if "string" in types:
        kind = json_type(value)
        return value if kind != "string" and (kind in types or (kind == "integer" and "number" in types)) else text
    return text if isinstance(value, str) else value
