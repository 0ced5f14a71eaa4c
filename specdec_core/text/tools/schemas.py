"""Fitting a JSON schema to what llguidance can enforce. A keyword is restated where it can be, and otherwise named."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = Mapping[str, Any]

# With white space unbounded, a model that wants to say something else writes it until its tokens run out.
WHITESPACE = r"[ \t\r\n]{1,20}"
MAX_OPTIONAL_PROPERTIES = 1200  # of one object: the most that the sampler's parser has room for
MAX_ERROR_CHARS = 300  # llguidance may quote the whole schema
MAX_REFERENCES = 200  # followed for one value, since they can form a loop

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_STRUCTURE = {*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, "$ref", "$id", "type", "required"} - {"patternProperties"}
_REMARKS = {"title", "description", "default", "examples"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_REGEX_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


class SchemaError(ValueError):
    """The schema is malformed, or too large."""


class Fitted(NamedTuple):
    schema: Schema
    unenforced: tuple[str, ...]  # such as "uniqueItems at /properties/tags"


def fit(schema: Schema) -> Fitted:
    """Agents send the same schemas with every request, so the result is cached. Do not change it."""
    return _fit(json.dumps(schema))


def json_rule(schema: Schema, whitespace: str = WHITESPACE) -> str:
    style = {"whitespace_pattern": whitespace, "coerce_one_of": True}
    return "%json " + json.dumps({**schema, "x-guidance": style})


def grammar_error(rule: str) -> str:
    """Why llguidance refuses a rule, or nothing."""
    return _check(rule)[0]


def json_type(value: Any) -> str:
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The alternatives of a schema, with references followed. Each has one `type` or none."""
    pending = [schema]
    for _ in range(MAX_REFERENCES):
        if not pending:
            return
        node = pending.pop()
        node = dict(node) if isinstance(node, Mapping) else {}
        if "$ref" in node:
            pending.append(_joined(_resolve(node.pop("$ref"), root), node))
        elif isinstance(node.get("allOf"), list):
            pending.append(functools.reduce(_joined, [*node.pop("allOf"), node]))
        elif key := next((key for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)), None):
            pending += [_joined(option, node) for option in reversed(node.pop(key))]
        elif isinstance(node.get("type"), list):
            pending += [node | {"type": kind} for kind in node["type"]]
        elif not isinstance(node.get("type"), str):
            values = [node["const"]] if "const" in node else node.get("enum")
            kinds = dict.fromkeys(map(json_type, values)) if isinstance(values, list) else ()
            node.pop("type", None)
            yield from [node | {"type": kind} for kind in kinds] or [node]
        else:
            yield node


def moved(schema: Schema, path: str) -> Schema:
    """The schema as it must be written at `path` of another, for its references to hold."""

    def move(node: dict[str, Any], _: str) -> dict[str, Any]:
        reference = node.get("$ref")
        return node | {"$ref": f"#{path}{reference[1:]}"} if str(reference)[:2] in ("#", "#/") and reference else node

    return _rewrite(schema, move)


def standing_alone(schema: Any, root: Schema) -> Schema:
    """A part of `root`, with all that its references lead to."""
    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    return {"allOf": [moved(schema, "/$defs/root")], "$defs": {"root": moved(root, "/$defs/root")}}


@functools.lru_cache(maxsize=256)
def _fit(text: str) -> Fitted:
    root = json.loads(text)
    _rewrite(root, _check_size)
    if not any(_check(json_rule(root))):
        return Fitted(root, ())
    unenforced: list[str] = []

    def fit_node(node: dict[str, Any], path: str) -> dict[str, Any]:
        node, dropped = _without_unenforceable(_restated(node, root))
        unenforced.extend(f"{keyword} at {path or '/'}" for keyword in dropped)
        return node

    fitted = _rewrite(root, fit_node)
    error, warning = _check(json_rule(fitted))
    if error:
        raise SchemaError(error)
    if warning:
        unenforced.append("oneOf, which is held as anyOf" if "oneOf" in warning else warning)
    return Fitted(fitted, tuple(unenforced))


def _check(rule: str) -> tuple[str, str]:
    """llguidance's error and its first warning."""
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    message = re.split(r"\n +\d+ \|", messages[0])[0] if messages else ""  # the rest quotes the grammar
    message = " ".join(message.rpartition("failed to compile JSON schema: ")[2].split())[:MAX_ERROR_CHARS]
    return (message, "") if is_error else ("", message)


def _rewrite(node: Any, change: Callable[[dict[str, Any], str], dict[str, Any]], path: str = "") -> Any:
    """Apply `change` to a schema and its path, and then to each schema inside the result."""
    if not isinstance(node, Mapping):
        return node
    node = dict(change(dict(node), path))
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, Mapping):
            node[key] = {name: _rewrite(item, change, f"{path}/{key}/{name}") for name, item in value.items()}
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            node[key] = [_rewrite(item, change, f"{path}/{key}/{i}") for i, item in enumerate(value)]
        elif key in _ONE_SCHEMA:
            node[key] = _rewrite(value, change, f"{path}/{key}")
    return node


def _check_size(node: dict[str, Any], path: str) -> dict[str, Any]:
    properties, required = node.get("properties"), node.get("required")
    if isinstance(properties, dict):
        count = len(properties) - (len(required) if isinstance(required, list) else 0)
        if count > MAX_OPTIONAL_PROPERTIES:
            limit = f"the limit of {MAX_OPTIONAL_PROPERTIES}"
            raise SchemaError(f"the object at {path or '/'} has {count} optional properties, over {limit}")
    return node


def _restated(node: dict[str, Any], root: Schema) -> dict[str, Any]:
    """The same demands, or slightly stricter ones, in words that llguidance knows."""
    if isinstance(node.get("type"), str):
        node["type"] = node["type"].lower()  # Gemini's clients write STRING
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if (version := re.fullmatch(r"uuid([1-8])", str(node.get("format")))) and "pattern" not in node:
        node["pattern"] = _UUID % version[1]
        del node["format"]
    tag = node["discriminator"].get("propertyName") if isinstance(node.get("discriminator"), dict) else None
    if isinstance(tag, str) and isinstance(node.get("oneOf"), list) and "anyOf" not in node:
        # A tag with a default is not listed as required, but pydantic needs it to choose the member.
        node["anyOf"] = [{"allOf": [option, {"required": [tag]}]} for option in node.pop("oneOf")]
    if "propertyNames" in node and not node.get("properties") and not node.get("patternProperties"):
        return _with_named_keys(node, root)
    return node


def _with_named_keys(node: dict[str, Any], root: Schema) -> dict[str, Any]:
    """A map whose keys are limited, as an object with those properties."""
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    values = node.get("additionalProperties", True)
    keys, *others = [*branches(node["propertyNames"], root)] or [{"not": {}}]
    demands = keys.keys() - _REMARKS - {"type"}
    if others:
        return node
    if not demands:
        return rest
    if demands == {"pattern"} and not grammar_error(json_rule({"type": "string", "pattern": keys["pattern"]})):
        return rest | {"patternProperties": {keys["pattern"]: values}, "additionalProperties": False}
    if demands == {"const"} or (demands == {"enum"} and isinstance(keys["enum"], list)):
        names = map(str, keys["enum"] if "enum" in keys else [keys["const"]])
        return rest | {"properties": dict.fromkeys(names, values), "additionalProperties": False}
    return node


def _without_unenforceable(node: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Try the node's own keywords one at a time, with the schemas inside it left open."""

    def holds(trial: dict[str, Any]) -> bool:
        return not grammar_error(json_rule(trial))

    def opened(key: str) -> Any:
        return dict.fromkeys(node[key], True) if key in _SCHEMA_MAPS and isinstance(node[key], dict) else node[key]

    demands = [key for key in node if key not in _STRUCTURE and key not in _REMARKS]
    kept: dict[str, Any] = {key: opened(key) for key in ("type", "properties", "required") if key in node}
    if not demands or holds(kept | {key: opened(key) for key in demands}) or not holds(kept):
        return node, []
    dropped = []
    for key in demands:
        if holds(kept | {key: opened(key)}):
            kept[key] = opened(key)
            continue
        value = node.pop(key)
        if key == "pattern" and isinstance(value, str) and holds(kept | {key: (looser := _without_lookaround(value))}):
            node[key] = kept[key] = looser
            dropped.append("the look-around of the pattern")
        else:
            dropped.append(f"format {value}" if key == "format" else key)
        if key == "patternProperties":  # or the keys that it describes would be held to this
            node.pop("additionalProperties", None)
    return node, dropped


def _without_lookaround(pattern: str) -> str:
    """A pattern that matches all that this one does."""
    kept, depth = [], 0
    for atom in _REGEX_ATOM.findall(pattern):
        if depth or (atom[0] == "(" and len(atom) > 1):
            depth += (atom[0] == "(") - (atom == ")")
        elif atom not in (r"\b", r"\B"):
            kept.append(atom)
    return "".join(kept)


def _resolve(reference: Any, root: Schema) -> Any:
    """Anything, if it leads nowhere."""
    node: Any = root
    try:
        for key in unquote(reference).removeprefix("#").split("/")[1:]:
            node = node[int(key)] if isinstance(node, list) else node[key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return {}
    return node


def _joined(first: Any, second: Any) -> dict[str, Any]:
    """The keywords of both."""
    first, second = (dict(each) if isinstance(each, Mapping) else {} for each in (first, second))
    both = first | second
    for key, kind in (("properties", dict), ("required", list)):
        if isinstance(first.get(key), kind) and isinstance(second.get(key), kind):
            both[key] = first[key] | second[key] if kind is dict else first[key] + second[key]
    return both
