"""Arguments as Gemma 4 writes them: JSON with bare keys, and with raw strings between two of a token of their own."""

import json
import re
from collections.abc import Callable
from typing import Any

from specdec_core.text.tools.parameter_tags import ParameterRules
from specdec_core.text.tools.schemas import Schema, branches, json_rule, standing_alone

QUOTE = '<|"|>'
MAX_DEPTH = 6  # of a schema that is enforced; one that refers to itself has no end

_QUOTED = f"{re.escape(QUOTE)}(?P<raw>.*?){re.escape(QUOTE)}"
STRING = rf'{_QUOTED}|(?P<json>"(?:[^"\\]|\\.)*+")'  # models also fall into JSON's own
_PIECE = re.compile(rf'{STRING}|(?P<key>[^\s{{}}\[\],:"<][^{{}}\[\],:"<]*?)(?=\s*:)|(?P<other>None|.)', re.DOTALL)


def write(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{write(value[key])}' for key in sorted(value, key=str.lower))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(write, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


def read(text: str, start: int) -> tuple[str, int]:
    """The object at `start` as JSON, and where it ends. Raises `ValueError` if it does not."""
    pieces, depth = [], 0
    for piece in _PIECE.finditer(text, start):
        kind = piece.lastgroup or ""
        pieces.append(json.dumps(piece[kind]) if kind in ("raw", "key") else "null" if piece[0] == "None" else piece[0])
        depth += (piece[0] == "{") - (piece[0] == "}")
        if not depth:
            return "".join(pieces), piece.end()
    raise ValueError


class BareKeyRules(ParameterRules):
    def __init__(self, parameters: Schema, add_rule: Callable[..., str], quote: str) -> None:
        """`quote` is the grammar's spelling of that tag."""
        super().__init__(parameters, add_rule)
        self._quote, self._any = quote, ""

    def rule(self) -> str:
        return self._value(self._root, "", 0)

    def _value(self, schema: Any, name: str, depth: int) -> str:
        if depth > MAX_DEPTH:
            self.unenforced.append(f"what lies deeper than {MAX_DEPTH} levels, in {name}")
            return self._anything()
        return self._add_rule(
            "value",
            " | ".join(self._branch(each, name, depth) for each in branches(schema, self._root)) or self._anything(),
        )

    def _branch(self, schema: Schema, name: str, depth: int) -> str:
        kind = schema.get("type")
        if kind == "string":
            return self._string(self._text(schema, name))
        if kind == "object":
            return self._members(schema, name, depth)
        if kind != "array":
            return self._add_rule("plain", json_rule(standing_alone(schema, self._root))) if kind else self._anything()
        fixed = [self._value(each, name, depth + 1) for each in schema.get("prefixItems", ())]
        if fixed:
            return '"[" ' + ' "," '.join(fixed) + ' "]"'
        item, least, most = (
            self._value(schema.get("items", True), name, depth + 1),
            schema.get("minItems", 0),
            schema.get("maxItems"),
        )
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' * (most != 1)
        return '"[]"' if most == 0 else f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _members(self, schema: Schema, name: str, depth: int) -> str:
        required, others = schema.get("required") or (), schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) | dict(schema.get("properties", {}))
        self.unenforced += [
            f"{key} in {name or '/'}"
            for key in ("patternProperties", "minProperties", "maxProperties")
            if key in schema
        ]
        if not properties and others is not False:
            return self._open_object(self._value(others, name, depth + 1))
        first = later = '""'  # the members from some key on, where none came before, and where one did
        for key in sorted((key for key in properties if properties[key] is not False), key=str.lower, reverse=True):
            member = (
                f"{json.dumps(f'{key}:', ensure_ascii=False)} {self._value(properties[key], key, depth + 1)} {later}"
            )
            is_optional = key not in required
            first = self._add_rule("first", member + f" | {first}" * is_optional)
            later = self._add_rule("later", f'"," {member}' + f" | {later}" * is_optional)
        return f'"{{" {first} "}}"'

    def _open_object(self, value: str) -> str:
        member = f"/[A-Za-z0-9_.-]{{1,128}}:/ {value}"
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _string(self, text: str) -> str:
        body = self._add_rule("text", f"{text} {self._quote}", "" if self._quote.startswith("<[") else "[lazy]")
        return f"{self._quote} {body}"

    def _anything(self) -> str:
        if not self._any:
            scalars = self._add_rule("plain", json_rule({"type": ["number", "boolean", "null"]}))
            inner = self._any = self._add_rule("any", f"{scalars} | {self._string('/(?s:.*)/')}")
            for _ in range(MAX_DEPTH // 2):
                self._any = self._add_rule(
                    "any", f'{inner} | "[" ({self._any} ("," {self._any})*)? "]" | {self._open_object(self._any)}'
                )
        return self._any
