"""Grammar rules for the values that a JSON schema allows, with an object's properties in any order.

llguidance's own rule for a schema fixes the order, so a model that writes a later property first can never write an
earlier one. Here it supplies only numbers and quoted strings. A subclass changes the punctuation for another notation.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from specdec_core.text import lark
from specdec_core.text.tools.alternatives import Alternative, Schema, SchemaDocument, SchemaError, pattern_terminal

# With unbounded white space, a model that wants to say something else writes it until its tokens run out.
SPACES = r"[ \t\r\n]{0,20}"
# A parametric rule has 64 bits of state: one for each property that has been written, and a count of unlisted ones.
MAX_TRACKED_PROPERTIES = 56
MAX_COUNTED_PROPERTIES = 254
MAX_OPTIONAL_PREFIX_ITEMS = 64

_COUNT = f"[{MAX_TRACKED_PROPERTIES}:64]"
_SCALAR_KEYWORDS = {
    *("const", "enum", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_UNQUOTED_FORMATS = {  # llguidance knows formats only inside JSON's quotes
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@([A-Za-z0-9]+(-+[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class ObjectSyntax:
    """How an object is written. The first three are Lark expressions."""

    opening: str
    separator: str
    closing: str
    key_pattern: str  # of the keys that can be written, for both Python and llguidance
    spell_key: Callable[[str], str] = str
    key: Callable[[str], str]  # from a terminal for the key to an expression for all that comes before the value
    value: Callable[[Sequence[Any], str], str | None]  # from its schemas and its path to an expression


class ValueRules:
    """Writes rules for JSON. A method gives None if no value fits the schema. A path names what is not enforced."""

    SPACES = SPACES
    WORDS: ClassVar[dict[bool | None, tuple[str, ...]]] = {True: ("true",), False: ("false",), None: ("null",)}

    def __init__(self, rules: lark.Rules, schema: Schema) -> None:
        self.rules = rules
        self.document = SchemaDocument(schema)
        self._unenforced: list[str] = []
        # By the identity of the schemas. They are kept too, so that no id is used again.
        self._values: dict[frozenset[int], tuple[str | None, Sequence[Any]]] = {}
        self.comma = f"/{self.SPACES},{self.SPACES}/"

    @property
    def unenforced(self) -> list[str]:
        """What the rules made so far do not enforce."""
        return [*dict.fromkeys(self.document.unresolved + self._unenforced)]

    def report(self, keyword: str, path: str) -> None:
        self._unenforced.append(f"{keyword} at {path or '/'}")

    def arguments(self) -> str | None:
        """The rule for a call's arguments, which are the schema's objects."""
        objects = [each for each in self.document.alternatives([self.document.root]) if each.type == "object"]
        return any_of([self._object(each, "", self.arguments_syntax()) for each in objects])

    def value(self, schemas: Sequence[Any], path: str) -> str | None:
        key = frozenset(id(schema) for schema in schemas if schema is not True)
        if key not in self._values:
            name = self.rules.new_name("value")
            self._values[key] = name, schemas  # before the body, which may refer to it
            body = any_of([self.alternative(each, path) for each in self.document.alternatives(schemas)])
            self.rules.define(name, body or lark.NOTHING)
            self._values[key] = body and name, schemas
        return self._values[key][0]

    def alternative(self, schema: Alternative, path: str) -> str | None:
        if schema.type == "object":
            return self._object(schema, path, self.object_syntax())
        if schema.type == "array":
            return self._array(schema, path)
        if schema.type == "string":
            return self.string(schema, path)
        if schema.type in ("boolean", "null"):
            values = schema.constants or ([None] if schema.type == "null" else [True, False])
            return any_of([json.dumps(word) for value in values for word in self.WORDS[value]])
        return self.json_scalar(schema, path)

    def arguments_syntax(self) -> ObjectSyntax:
        return self.object_syntax()

    def object_syntax(self) -> ObjectSyntax:
        return ObjectSyntax(
            opening=rf"/\{{{self.SPACES}/",
            separator=self.comma,
            closing=rf"/{self.SPACES}\}}/",
            key_pattern=r'([^"\\\x00-\x1F]|\\["\\bfnrt])*',  # one spelling for each, so that none hides a listed key
            spell_key=lambda name: json.dumps(name, ensure_ascii=False)[1:-1],
            key=lambda key: f"{self.rules.add('KEY', self.quoted_key(key))} /{self.SPACES}:{self.SPACES}/",
            value=self.value,
        )

    def quoted_key(self, key: str) -> str:
        return rf'"\"" ({key}) "\""'

    def string(self, schema: Alternative, path: str) -> str | None:
        return self.json_scalar(schema, path)

    def json_scalar(self, schema: Alternative, path: str) -> str | None:
        demands = scalar_demands(schema)
        rule = lark.json_rule({"type": schema.type, "allOf": demands or [True]})
        if demands and (error := lark.rule_error(rule)):
            if "Unsatisfiable" in error:
                return None
            self.report(error, path)
            rule = lark.json_rule({"type": schema.type})
        return self.rules.add("scalar", rule)

    def unquoted_string(self, schema: Alternative, path: str, end: str) -> str | None:
        """A terminal for a string that is written without escapes, and so cannot contain the `end` that follows it."""
        constants = schema.constants and [each for each in schema.constants if end not in each]
        if constants == [] or not self.json_scalar(schema, path):
            return None
        terminal, unenforced = string_terminal(schema)
        for keyword in unenforced:
            self.report(keyword, path)
        return f"{terminal} & {lark.without(end)}"

    def _array(self, schema: Alternative, path: str) -> str | None:
        least, most = schema.bounds("Items")
        count = schema.num_prefix_items + 1  # the last stands for all further items
        items: list[str] = []
        while len(items) < count and len(items) != most:
            if item := self.value(schema.item_schemas(len(items)), f"{path}/items"):
                items.append(item)
            else:
                most = len(items)
        if most is not None and least > most:
            return None
        if len(items) - least > MAX_OPTIONAL_PREFIX_ITEMS:
            raise SchemaError(f"{path} has more than the limit of {MAX_OPTIONAL_PREFIX_ITEMS} optional prefixItems")
        lists = [f" {self.comma} ".join(items[:end]) or '""' for end in range(min(least, len(items)), len(items) + 1)]
        if most != len(items):
            at_most = "" if most is None else most - len(items)
            lists[-1] += f" ({self.comma} {items[-1]}){{{max(least - len(items), 0)},{at_most}}}"
        return self.rules.add("array", rf"/\[{self.SPACES}/ {any_of(lists)} /{self.SPACES}\]/")

    def _object(self, schema: Alternative, path: str, syntax: ObjectSyntax) -> str | None:
        required, listed = set(schema.required), []
        for name in schema.names:
            if value := syntax.value(schema.property_schemas(name), f"{path}/properties/{name}"):
                if not re.fullmatch(syntax.key_pattern, key := syntax.spell_key(name)):
                    self.report(f"the name {name!r}, which this model's format cannot hold,", path)
                listed.append(f"{syntax.key(json.dumps(key))} {value}")
            elif name in required:
                return None
        unlisted = self._unlisted_members(schema, path, syntax)
        least, most = self._unlisted_bounds(schema, path, len(listed))
        if (most is not None and most < least) or (least and not unlisted):
            return None

        # Required properties for which there is no bit come first, in the schema's order. Optional ones may repeat.
        num_fixed = max(len(required) - MAX_TRACKED_PROPERTIES, 0)
        fixed, listed = listed[:num_fixed], listed[num_fixed:]
        has_required = f"is_ones([0:{len(required) - num_fixed}])" if required else "true"
        # A model that makes up a name is led back to the required ones, unless the schema invites other names.
        invites_others = any(part.keys() & {"additionalProperties", "patternProperties"} for part in schema.parts)
        may_add = "true" if invites_others else has_required
        if most is not None:
            may_add = f"and({may_add}, lt({_COUNT}, {most}))"
        later = self.rules.new_name("members")
        steps = [
            f"{member} {later}::set_bit({i}) %if bit_clear({i})"
            if i < MAX_TRACKED_PROPERTIES
            else f"{member} {later}::_"
            for i, member in enumerate(listed)
        ]
        steps += [f"{member} {later}::incr({_COUNT}) %if {may_add}" for member in unlisted]
        end = f'"" %if and({has_required}, ge({_COUNT}, {least}))'
        self.rules.define(f"{later}::_", " | ".join([*(f"{syntax.separator} {step}" for step in steps), end]))
        if fixed:
            members = f"{f' {syntax.separator} '.join(fixed)} {later}::0"
        else:
            first = self.rules.new_name("members")
            self.rules.define(f"{first}::_", " | ".join([*steps, end]))
            members = f"{first}::0"
        return self.rules.add("object", f"{syntax.opening} {members} {syntax.closing}")

    def _unlisted_members(self, schema: Alternative, path: str, syntax: ObjectSyntax) -> list[str]:
        """A key and a value for each of `patternProperties`, and for `additionalProperties`."""
        keys = [f"/{syntax.key_pattern}/"]
        if listed := any_of([json.dumps(syntax.spell_key(name)) for name in schema.names]):
            keys.append(f"~{listed}")
        patterns = {pattern: terminal for pattern in schema.patterns if (terminal := pattern_terminal(pattern))}
        if len(patterns) < len(schema.patterns):
            self.report("patternProperties", path)
        if patterns:
            keys.append(r"/[^\\]*/")  # a pattern would be matched against the escape, and not the character
        members = []
        for own in [*patterns, None]:
            if value := syntax.value(schema.property_schemas(None, own), f"{path}/additionalProperties"):
                matching = [terminal if pattern == own else f"~{terminal}" for pattern, terminal in patterns.items()]
                members.append(f"{syntax.key(' & '.join(keys + matching))} {value}")
        return members

    def _unlisted_bounds(self, schema: Alternative, path: str, num_listed: int) -> tuple[int, int | None]:
        """`minProperties` and `maxProperties`, as the number of unlisted properties."""
        (least, most), num_required = schema.bounds("Properties"), len(schema.required)
        least = max(least - num_required, 0)
        has_optional = num_listed > num_required
        if least > 1 or (least and has_optional):  # a grammar cannot tell that two unlisted names differ
            self.report("minProperties", path)
            least = 0
        if most is not None and (has_optional or most - num_required > MAX_COUNTED_PROPERTIES):
            self.report("maxProperties", path)
            most = None
        return least, None if most is None else most - num_required


def any_of(options: Sequence[str | None]) -> str | None:
    return f"({' | '.join(dict.fromkeys(filter(None, options)))})" if any(options) else None


def scalar_demands(schema: Alternative) -> list[Schema]:
    """The keywords of each part that apply to a number or a string."""
    demands = ({key: value for key, value in part.items() if key in _SCALAR_KEYWORDS} for part in schema.parts)
    return [each for each in demands if each]


def string_terminal(schema: Alternative) -> tuple[str, list[str]]:
    """A terminal for the characters of a string, and the keywords that it does not enforce."""
    demands: list[str | None] = []
    unenforced = []
    if schema.constants:
        demands.append(any_of([json.dumps(each) for each in schema.constants]))
    if (bounds := schema.bounds("Length")) != (0, None):
        demands.append(f"/(?s:.{{{bounds[0]},{'' if bounds[1] is None else bounds[1]}}})/")
    for name in schema.all("format", str):
        if name in _UNQUOTED_FORMATS:
            demands.append(f"/{_UNQUOTED_FORMATS[name]}/")
        else:
            unenforced.append(f"format {name}")
    for pattern in schema.all("pattern", str):
        demands.append(pattern_terminal(pattern))
        if not demands[-1]:
            unenforced.append("pattern")
    return " & ".join(filter(None, demands)) or lark.ANY_TEXT, unenforced
