"""A JSON schema in disjunctive normal form: a list of alternatives, each of one type.

Keywords are never merged. An alternative keeps every subschema that applies to it, and a value has to satisfy them all.
"""

import builtins
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

from specdec_core.text import lark
from specdec_core.text.cpu_limit import check_cpu_time

T = TypeVar("T")
Schema = Mapping[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
MAX_COMBINATIONS = 2000  # of the options of one value. `allOf` over several `anyOf` multiplies them
REGEX_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)


class SchemaError(ValueError):
    """The schema is malformed, or too large."""


@dataclass(frozen=True, slots=True)
class Alternative:
    type: str
    parts: tuple[Schema, ...]  # their `$ref`, `allOf`, `anyOf` and `oneOf` have been followed already

    def all(self, keyword: str, kind: builtins.type[T]) -> list[T]:
        """Each value that the parts give for a keyword."""
        return [part[keyword] for part in self.parts if type(part.get(keyword)) is kind]

    def bounds(self, noun: str) -> tuple[int, int | None]:
        """The least and the most that `minNOUN` and `maxNOUN` allow."""
        return max(self.all(f"min{noun}", int), default=0), min(self.all(f"max{noun}", int), default=None)

    @property
    def constants(self) -> list[Any] | None:
        """The values of this type that `const` and `enum` leave, or None if there is neither."""
        lists = self.all("enum", list) + [[part["const"]] for part in self.parts if "const" in part]
        if not lists:
            return None
        first, *others = ([each for each in values if self.type in types_of(each)] for values in lists)
        return [each for each in first if all(each in values for values in others)]

    @property
    def required(self) -> list[str]:
        return [*dict.fromkeys(name for names in self.all("required", list) for name in names if isinstance(name, str))]

    @property
    def names(self) -> list[str]:
        """Of the properties that the schema lists, the required ones first."""
        return [*dict.fromkeys([*self.required, *(name for each in self.all("properties", dict) for name in each)])]

    @property
    def patterns(self) -> list[str]:
        return [*dict.fromkeys(pattern for each in self.all("patternProperties", dict) for pattern in each)]

    def property_schemas(self, name: str | None, pattern: str | None = None) -> list[Any]:
        """Those of one property. With no name, those of an unlisted property whose name matches `pattern`, or none."""
        schemas = []
        for part in self.parts:
            listed, by_pattern = (_mapping(part.get(keyword)) for keyword in ("properties", "patternProperties"))
            own = [listed[name]] if name is not None and name in listed else []
            own += [schema for each, schema in by_pattern.items() if each == pattern or _matches(each, name)]
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    @property
    def num_prefix_items(self) -> int:
        return max(map(len, self.all("prefixItems", list) + self.all("items", list)), default=0)

    def item_schemas(self, index: int) -> list[Any]:
        schemas = []
        for part in self.parts:
            prefix, rest = part.get("prefixItems"), part.get("items", True)
            if isinstance(rest, list):  # as drafts before 2020-12 write it
                prefix, rest = rest, part.get("additionalItems", True)
            schemas.append(prefix[index] if isinstance(prefix, list) and index < len(prefix) else rest)
        return schemas


class SchemaDocument:
    """A schema with all that its references lead to."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.unresolved: list[str] = []  # references that were met and not followed
        self._has_references = '"$ref"' in json.dumps(root)

    def alternatives(self, schemas: Sequence[Any]) -> list[Alternative]:
        """The ways in which one value can satisfy all of `schemas`."""
        found = (Alternative(kind, parts) for parts in self._combinations(schemas) for kind in _allowed_types(parts))
        return [each for each in found if each.constants != []]

    def _combinations(self, schemas: Sequence[Any]) -> Iterator[tuple[Schema, ...]]:
        """Each choice of one option from every `anyOf`. A tuple among the pending schemas is such a list of options."""
        stack: list[tuple[list[Any], dict[int, Schema]]] = [(list(schemas), {})]
        num_combinations = 1
        while stack:
            check_cpu_time()
            pending, parts = stack.pop()
            while pending and pending[-1] is not False and not isinstance(pending[-1], tuple):
                node = pending.pop()
                if isinstance(node, Mapping) and id(node) not in parts:
                    parts[id(node)] = node
                    pending += self._applied_by(node)
            if not pending:
                yield tuple(parts.values())
            elif (options := pending.pop()) is not False:
                num_combinations += len(options) - 1
                if num_combinations > MAX_COMBINATIONS:
                    raise SchemaError(f"one value has more than the limit of {MAX_COMBINATIONS} alternatives")
                stack += [([*pending, option], dict(parts)) for option in reversed(options)]

    def _applied_by(self, node: Schema) -> list[Any]:
        applied: list[Any] = [tuple(node[key]) for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)]
        if isinstance(node.get("allOf"), list):
            applied += node["allOf"]
        if isinstance(node.get("$ref"), str):
            applied.append(self._resolve(node["$ref"]))
        if self._has_references and node is not self.root and not str(node.get("$id", "#")).startswith("#"):
            self.unresolved.append(f"$id {node['$id']}")  # it changes what the references below it mean
        for values in (node.get("enum"), [node.get("const")]):
            if isinstance(values, list) and (containers := [each for each in values if isinstance(each, list | dict)]):
                applied.append(({"type": list(TYPES[:5])}, *map(_schema_of_constant, containers)))
        return applied

    def _resolve(self, reference: str) -> Any:
        node: Any = self.root
        start, *keys = unquote(reference).removeprefix(str(node.get("$id", "")).rstrip("#")).split("/")
        try:
            if start not in ("#", ""):
                raise LookupError
            for key in keys:
                node = node[int(key)] if isinstance(node, list) else node[key.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            self.unresolved.append(f"$ref {reference}")
            return True
        return node


def types_of(value: Any) -> tuple[str, ...]:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return "number", "integer"
    return ({bool: "boolean", float: "number", str: "string", list: "array", dict: "object"}.get(type(value), "null"),)


def pattern_terminal(pattern: str) -> str | None:
    """A terminal for the texts in which a schema's `pattern` is found, or None if llguidance cannot match it."""
    from llguidance import regex_to_lark

    branches: list[list[str]] = [[]]
    depth = 0
    for atom in REGEX_ATOM.findall(pattern):
        if atom[0] == "(":
            depth += 1
        elif atom == ")":
            depth -= 1
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    for atoms in branches:  # llguidance matches a whole text, and takes no anchors
        atoms[:] = atoms[1:] if atoms[:1] == ["^"] else ["(?s:.*)", *atoms]
        atoms[:] = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, "(?s:.*)"]
    terminal = f"/({regex_to_lark('|'.join(map(''.join, branches)), 'dw')})/"
    return None if lark.rule_error(terminal) else terminal


def _matches(pattern: str, name: str | None) -> bool:
    if name is None or not (terminal := pattern_terminal(pattern)):
        return False
    return lark.accepts(f'start: NAME "!"\nNAME: {terminal} & {json.dumps(name)}', f"{name}!")


def _allowed_types(parts: Sequence[Schema]) -> list[str]:
    allowed = set(TYPES)
    for part in parts:
        if stated := part.get("type"):
            names = {str(name).lower() for name in (stated if isinstance(stated, list) else [stated])}
            allowed &= (names | {"integer"}) if "number" in names else names
    return [kind for kind in TYPES if kind in allowed and not (kind == "integer" and "number" in allowed)]


def _schema_of_constant(value: Any) -> Schema:
    """The same demand, in keywords that describe the value's structure."""
    if isinstance(value, dict):
        properties = {name: {"const": item} for name, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    items = [{"const": item} for item in value]
    return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}
