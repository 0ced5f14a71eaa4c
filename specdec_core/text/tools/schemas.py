"""Fitting a JSON schema to what llguidance can enforce. A keyword is restated where it can be, and otherwise named.

Nothing here is cached, since the time of a request would then tell whether another caller has sent the same schema.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specdec_core.text.cpu_limit import check_cpu_time
from specdec_core.text.lark import check_rule, json_rule, rule_error
from specdec_core.text.tools.alternatives import REGEX_ATOM, Schema, SchemaDocument, SchemaError, pattern_terminal

MAX_OPTIONAL_PROPERTIES = 1200  # of one object: the most that the sampler's parser has room for

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_STRUCTURE = {*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, "$ref", "$id", "type", "required"} - {"patternProperties"}
_REMARKS = {"title", "description", "default", "examples"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


class Fitted(NamedTuple):
    schema: Schema
    unenforced: tuple[str, ...]  # such as "uniqueItems at /properties/tags"


def fit(schema: Schema) -> Fitted:
    root = _rewrite(json.loads(json.dumps(schema)), _without_remarks)
    _rewrite(root, _check_size)
    if not any(check_rule(json_rule(root))):
        return Fitted(root, ())
    unenforced: list[str] = []

    def fit_node(node: dict[str, Any], path: str) -> dict[str, Any]:
        node, dropped = _without_unenforceable(_restated(node, root))
        unenforced.extend(f"{keyword} at {path or '/'}" for keyword in dropped)
        return node

    fitted = _rewrite(root, fit_node)
    error, warning = check_rule(json_rule(fitted))
    if error:
        raise SchemaError(error)
    if warning:
        unenforced.append("oneOf, which is enforced as anyOf" if "oneOf" in warning else warning)
    return Fitted(fitted, tuple(unenforced))


def fit_parameters(parameters: Schema, *, is_strict: bool = False) -> Fitted:
    """For a tool. One faulty parameter, as tools gathered from many servers often have, is left open unless strict."""
    parameters = {**parameters, "type": "object"}
    try:
        return fit(parameters)
    except SchemaError as error:
        properties = parameters.get("properties", {})
        if is_strict or not isinstance(properties, Mapping):
            raise
        reason = str(error)
    with contextlib.suppress(SchemaError):
        if len(properties) <= MAX_OPTIONAL_PROPERTIES:
            opened = dict.fromkeys(properties, True)
            faulty = [
                name for name in properties if not _fits(parameters | {"properties": opened | {name: properties[name]}})
            ]
            schema, unenforced = fit(parameters | {"properties": {**properties, **dict.fromkeys(faulty, True)}})
            return Fitted(schema, (*unenforced, *(f"/properties/{name} ({reason})" for name in faulty)))
    return Fitted({"type": "object"}, (f"all of it ({reason})",))


def _fits(schema: Schema) -> bool:
    try:
        fit(schema)
    except SchemaError:
        return False
    return True


def restate(schema: Schema) -> Schema:
    """The first step of `fit` alone, which is quick."""
    return _rewrite(schema, lambda node, _: _restated(node, schema))


def _rewrite(node: Any, change: Callable[[dict[str, Any], str], dict[str, Any]], path: str = "") -> Any:
    """Apply `change` to a schema and its path, and then to each schema inside the result."""
    if not isinstance(node, Mapping):
        return node
    check_cpu_time()
    node = dict(change(dict(node), path))
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, Mapping):
            node[key] = {name: _rewrite(item, change, f"{path}/{key}/{name}") for name, item in value.items()}
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            node[key] = [_rewrite(item, change, f"{path}/{key}/{i}") for i, item in enumerate(value)]
        elif key in _ONE_SCHEMA:
            node[key] = _rewrite(value, change, f"{path}/{key}")
    return node


def _without_remarks(node: dict[str, Any], _: str) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key not in _REMARKS}


def _check_size(node: dict[str, Any], path: str) -> dict[str, Any]:
    properties, required = node.get("properties"), node.get("required")
    if isinstance(properties, dict):
        count = len(properties) - (len(required) if isinstance(required, list) else 0)
        if count > MAX_OPTIONAL_PROPERTIES:
            limit = f"the limit of {MAX_OPTIONAL_PROPERTIES}"
            raise SchemaError(f"the object at {path or '/'} has {count} optional properties, over {limit}")
    return node


def _restated(node: dict[str, Any], root: Schema) -> dict[str, Any]:
    """Rewrite keywords to equal or slightly stricter ones that llguidance knows."""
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
    """Rewrite `propertyNames` as `properties` or `patternProperties`, where that is possible."""
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    values = node.get("additionalProperties", True)
    keys = [each for each in SchemaDocument(root).alternatives([node["propertyNames"]]) if each.type == "string"]
    if len(keys) != 1:
        return node
    demands = {key for part in keys[0].parts for key in part} - _REMARKS - {"type", "$ref", "allOf", "anyOf"}
    patterns = keys[0].all("pattern", str)
    if not demands:
        return rest
    if demands == {"pattern"} and len(patterns) == 1 and pattern_terminal(patterns[0]):
        return rest | {"patternProperties": {patterns[0]: values}, "additionalProperties": False}
    if demands <= {"const", "enum"} and keys[0].constants:
        return rest | {"properties": dict.fromkeys(keys[0].constants, values), "additionalProperties": False}
    return node


def _without_unenforceable(node: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Drop the keywords that llguidance refuses, and name them. Each is tried with the subschemas left open."""

    def compiles(trial: dict[str, Any]) -> bool:
        return not rule_error(json_rule(trial))

    def opened(key: str) -> Any:
        return dict.fromkeys(node[key], True) if key in _SCHEMA_MAPS and isinstance(node[key], dict) else node[key]

    demands = [key for key in node if key not in _STRUCTURE]
    kept: dict[str, Any] = {key: opened(key) for key in ("type", "properties", "required") if key in node}
    if not demands or compiles(kept | {key: opened(key) for key in demands}) or not compiles(kept):
        return node, []
    dropped = []
    for key in demands:
        if compiles(kept | {key: opened(key)}):
            kept[key] = opened(key)
            continue
        value = node.pop(key)
        if key == "pattern" and compiles(kept | {key: (looser := _without_lookaround(value))}):
            node[key] = kept[key] = looser
            dropped.append("the look-around of the pattern")
        else:
            dropped.append(f"format {value}" if key == "format" else key)
        if key == "patternProperties":  # or the keys that it describes would have to match this
            node.pop("additionalProperties", None)
    return node, dropped


def _without_lookaround(pattern: Any) -> Any:
    """Drop look-arounds and word boundaries, which leaves a pattern that matches at least as much."""
    if not isinstance(pattern, str):
        return pattern
    kept, depth = [], 0
    for atom in REGEX_ATOM.findall(pattern):
        if depth or (atom[0] == "(" and len(atom) > 1):
            if atom[0] == "(":
                depth += 1
            elif atom == ")":
                depth -= 1
        elif atom not in (r"\b", r"\B"):
            kept.append(atom)
    return "".join(kept)
