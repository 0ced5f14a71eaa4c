"""Arguments with tags around each, as Qwen3.5 writes them: `<parameter=port>Oslo</parameter>`.

A string has no quotes and no escapes, and every other value is JSON. So only the schema tells 42 from "42".
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specdec_core.text import lark
from specdec_core.text.cpu_limit import TooCostly, cpu_limit
from specdec_core.text.scanner import Malformed, Parsing, Scanner, Write, parse_whole
from specdec_core.text.tools import schemas
from specdec_core.text.tools.alternatives import TYPES, Alternative, Schema, SchemaDocument, SchemaError, types_of
from specdec_core.text.tools.notation import Notation
from specdec_core.text.tools.pythonic import PythonRules
from specdec_core.text.tools.value_rules import ObjectSyntax, ValueRules, any_of, scalar_demands
from specdec_core.text.tools.values import escaping, json_text, read_value

MAX_TYPING_SECONDS = 0.25  # to look up one parameter in its schema. The event loop waits for it
CDATA_OPENING, CDATA_CLOSING = "<![CDATA[", "]]>"

_KEY = re.compile(r'[^\n<>"]*')
_MAYBE_SCALAR = re.compile(r"\s*([-+.0-9eE]*|[a-zA-Z]{1,5})\s*")
_BRACKETS = {"array": "[", "object": "{"}
_NUMBER = "-?[0-9][-+.0-9eE]*"
_SCALARS = {"null": "null|None", "boolean": "[tT]rue|[fF]alse", "number": _NUMBER, "integer": _NUMBER}


@dataclass(frozen=True, kw_only=True)
class ParameterTags(Notation):
    before_key: str
    after_key: str
    after_value: str
    followers: tuple[str, ...]  # the tags that may come after the last parameter
    padding: str = ""  # on both sides of a value
    has_cdata: bool = False  # a string may be in a CDATA section, as in XML
    tags: tuple[str, ...] = ()
    opening = ""

    @property
    def value_end(self) -> str:
        return self.padding + self.after_value.rstrip()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            f"{self.before_key}{key}{self.after_key}{self.padding}{self._text(value)}{self.padding}{self.after_value}"
            for key, value in arguments.items()
        )

    def read(self, scanner: Scanner, write: Write, parameters: Schema, *, is_constrained: bool) -> Parsing[None]:
        write("{")
        separator = ""
        while (yield from scanner.accept_words(self.before_key)):
            key = (yield from scanner.take(_KEY)).strip(" ")
            yield from scanner.expect(self.after_key)
            yield from scanner.accept(self.padding)
            write(f"{separator}{json_text(key)}: ")
            yield from self._read_value(scanner, _Value(parameters, key, write), is_constrained)
            separator = ", "
        if not (yield from scanner.sees(*self.followers)):
            raise Malformed
        write("}")

    def rules(self, rules: lark.Rules, parameters: Schema) -> ValueRules:
        return _ParameterTagRules(rules, parameters, self)

    def _text(self, value: Any) -> str:
        if not isinstance(value, str):
            return json_text(value)
        return CDATA_OPENING + value + CDATA_CLOSING if self.has_cdata and re.search("[<&\n]", value) else value

    def _read_value(self, scanner: Scanner, value: "_Value", is_constrained: bool) -> Parsing[None]:
        if self.has_cdata and (yield from scanner.accept(CDATA_OPENING)):
            value.begin_string()
            yield from scanner.copy_until((CDATA_CLOSING,), value.add)
            yield from scanner.expect(self.value_end)
            value.end()
        elif "string" not in value.types and (yield from scanner.sees(*_BRACKETS.values())):
            yield from read_value(scanner, value.write)
            yield from scanner.accept_words(self.value_end)
        else:
            yield from self._copy_value(scanner, value.add, is_constrained)
            value.end()

    def _copy_value(self, scanner: Scanner, write: Write, is_constrained: bool) -> Parsing[None]:
        """A free model may put any tag in a value, so a tag ends it only if what comes next fits."""
        if is_constrained:
            if not (yield from scanner.copy_until((self.value_end,), write)):
                raise Malformed
            return
        closing, last = self.after_value.rstrip(), self.followers[0]
        marks = (self.padding + closing, closing, self.padding + last, last)
        while mark := (yield from scanner.copy_until(marks, write)):
            if mark.endswith(closing):
                if (yield from scanner.sees(self.before_key, *self.followers)):
                    return
            elif (yield from scanner.sees(*self.followers[1:])):  # the last parameter's closing tag was left out
                scanner.position -= len(mark)
                return
            write(mark)
        raise Malformed


class _Value:
    """Turns one parameter's text into JSON. It holds the text back only while that may yet be of another type."""

    def __init__(self, parameters: Schema, key: str, write: Write) -> None:
        self.write = write
        self._parameters, self._key = parameters, key
        self._held: str | None = ""  # None once the value is known to be a string
        self.types = set(TYPES)
        with _briefly():
            document = SchemaDocument(parameters)
            self.types = {each.type for each in document.alternatives(_schemas_of(document, key))} or self.types
        if self.types == {"string"}:
            self.begin_string()

    def begin_string(self) -> None:
        if self._held is not None:
            held, self._held = self._held, None
            self.write(json_text(held)[:-1])

    def add(self, text: str) -> None:
        if self._held is None:
            escaping(self.write)(text)
            return
        self._held += text
        is_container = self._held.lstrip().startswith(tuple(_BRACKETS[each] for each in self.types & _BRACKETS.keys()))
        if not is_container and not _MAYBE_SCALAR.fullmatch(self._held):
            self.begin_string()

    def end(self) -> None:
        if self._held is not None and (other := self._as_other_type(self._held)):
            self.write(other)
        else:
            self.begin_string()
            self.write('"')

    def _as_other_type(self, text: str) -> str | None:
        """The text as JSON, unless it has to be taken as a string."""
        pieces: list[str] = []
        try:
            parse_whole(text, lambda scanner: read_value(scanner, pieces.append))
        except Malformed:
            return None
        value = "".join(pieces)
        if "string" not in self.types:
            return value
        return value if self.types.intersection(types_of(json.loads(value))) and self._is_valid(value) else None

    def _is_valid(self, value: str) -> bool:
        with _briefly():
            values = ValueRules(lark.Rules({}), schemas.restate(self._parameters))
            rule = values.value(_schemas_of(values.document, self._key), "")
            return rule is not None and lark.accepts(values.rules.source(rule), value)
        return True  # the schema is too large to tell, and the type fits


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    """Give up on a schema that is malformed or slow to read. Only under a grammar has it been checked before."""
    with contextlib.suppress(SchemaError, TooCostly, RecursionError), cpu_limit(MAX_TYPING_SECONDS, "typing", "tools"):
        yield


def _descriptions(document: SchemaDocument, key: str | None) -> list[list[Any]]:
    """The different ways in which the alternatives for all arguments constrain one parameter."""
    found = {}
    for each in document.alternatives([document.root]):
        stated = [schema for schema in each.property_schemas(key) if schema is not True]
        if each.type == "object" and stated and False not in stated:
            found[json.dumps(stated)] = stated
    return list(found.values())


def _schemas_of(document: SchemaDocument, key: str) -> list[Any]:
    descriptions = _descriptions(document, key)
    return [{"anyOf": [{"allOf": each} for each in descriptions]}] if descriptions else []


class _ParameterTagRules(PythonRules):
    """Some templates write a list or an object as Python prints it, so that is allowed beside JSON."""

    def __init__(self, rules: lark.Rules, parameters: Schema, tags: ParameterTags) -> None:
        super().__init__(rules, parameters)
        self._tags = tags

    def arguments(self) -> str | None:
        objects = self.document.alternatives([self.document.root])
        if len(objects) > 1:
            if any(each.patterns for each in objects):
                self.report("patternProperties beside anyOf", "")
            for key in dict.fromkeys([*(name for each in objects for name in each.names), None]):
                self._check_type_is_known(key)
        return super().arguments()

    def arguments_syntax(self) -> ObjectSyntax:
        tags, rules = self._tags, self.rules
        after_key = f"{rules.markup(tags.after_key)} {rules.literal(tags.padding)}"
        return ObjectSyntax(
            opening='""',
            separator="",
            closing="",
            key_pattern=r'[^\x00-\x20<>"]([^\x00-\x1F<>"]*[^\x00-\x20<>"])?',
            key=lambda key: f"{rules.literal(tags.before_key)} {rules.add('KEY', key)} {after_key}",
            value=self._parameter,
        )

    def _check_type_is_known(self, key: str | None) -> None:
        """The parser types each value as it comes, before it can know which alternative the whole call follows."""
        descriptions = _descriptions(self.document, key)
        types = {each.type for stated in descriptions for each in self.document.alternatives(stated)}
        if len(descriptions) > 1 and "string" in types and len(types) > 1:
            path = "/additionalProperties" if key is None else f"/properties/{key}"
            self.report("a type that depends on the other arguments", path)

    def _parameter(self, stated: Sequence[Any], path: str) -> str | None:
        alternatives = self.document.alternatives(stated)
        strings = [each for each in alternatives if each.type == "string"]
        others = [each for each in alternatives if each.type != "string"]
        if not all(map(scalar_demands, strings)):
            others = []  # any text is allowed, and so theirs too
        options = [self._string(each, others, path) for each in strings]
        if other := any_of([self.alternative(each, path) for each in others]):
            options.append(f"{other} {self.rules.literal(self._tags.value_end)}")
        value = any_of(options)
        line_break = self.rules.markup(self._tags.after_value.removeprefix(self._tags.after_value.rstrip()))
        return value and self.rules.add("parameter", f"{value} {line_break}")

    def _string(self, schema: Alternative, others: Sequence[Alternative], path: str) -> str | None:
        end, options = self._tags.value_end, []
        # The lexer never goes back, so the string has to drop out wherever the text starts as one of the other values.
        starts = [re.escape(_BRACKETS[each.type]) for each in others if each.type in _BRACKETS]
        starts += [f"({_SCALARS[each.type]})[\\n<]" for each in others if each.type in _SCALARS]
        if schema.constants:
            starts = []
        if self._tags.has_cdata:
            starts.append("<")
            if text := self.unquoted_string(schema, path, CDATA_CLOSING):
                section = f"{json.dumps(CDATA_OPENING)} {self.rules.up_to(CDATA_CLOSING, text)}"
                options.append(f"{section} {self.rules.literal(end)}")
        if text := self.unquoted_string(schema, path, end):
            options.append(self.rules.up_to(end, f"{text} & ~/({'|'.join(starts)})(?s:.*)/" if starts else text))
        return any_of(options)
