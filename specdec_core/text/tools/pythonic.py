"""Arguments as in a Python call, which LFM2 writes: `(days=2, port='Oslo')`. JSON's own literals count too."""

from collections.abc import Mapping
from typing import Any, ClassVar

from specdec_core.text import lark
from specdec_core.text.scanner import Parsing, Scanner, Write
from specdec_core.text.tools.alternatives import Alternative, Schema
from specdec_core.text.tools.notation import Notation
from specdec_core.text.tools.value_rules import ObjectSyntax, ValueRules, any_of, scalar_demands, string_terminal
from specdec_core.text.tools.values import json_text, read_object

_UNESCAPED = r"/[^'\\]*/"


class PythonicNotation(Notation):
    opening = "("

    def write(self, arguments: Mapping[str, Any]) -> str:
        return f"({', '.join(f'{name}={_write(value)}' for name, value in arguments.items())})"

    def read(self, scanner: Scanner, write: Write, parameters: Schema, *, is_constrained: bool) -> Parsing[None]:
        return read_object(scanner, write, "(=)")

    def rules(self, rules: lark.Rules, parameters: Schema) -> ValueRules:
        return PythonRules(rules, parameters)


class PythonRules(ValueRules):
    WORDS: ClassVar = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}

    def arguments_syntax(self) -> ObjectSyntax:
        return ObjectSyntax(
            opening='"("',
            separator=self.comma,
            closing='")"',
            key_pattern=r"""[^\x00-\x20(),="'<]+""",
            key=lambda key: self.rules.add("KEY", f'({key}) "="'),
            value=self.value,
        )

    def quoted_key(self, key: str) -> str:
        return f"""{super().quoted_key(key)} | "'" (({key}) & {_UNESCAPED}) "'" """

    def string(self, schema: Alternative, path: str) -> str | None:
        """In single quotes, a string that the schema constrains has no escapes, since they would count as text."""
        in_double_quotes = super().string(schema, path)
        text, unenforced = string_terminal(schema)
        if not in_double_quotes or unenforced:
            return in_double_quotes
        text = f"{text} & {_UNESCAPED}" if scalar_demands(schema) else r"""/([^'\\]|\\['"\\nrt])*/"""
        return any_of([in_double_quotes, self.rules.add("STRING", f""" "'" ({text}) "'" """)])


def _write(value: Any) -> str:
    return repr(value) if isinstance(value, bool | None) else json_text(value)
