"""Gemma 4's arguments: `{days:2,port:<|"|>Oslo<|"|>}`. It is JSON with bare keys, and strings that have no escapes."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specdec_core.text import lark
from specdec_core.text.tools.alternatives import Alternative, Schema
from specdec_core.text.tools.notation import Notation
from specdec_core.text.tools.value_rules import ObjectSyntax, ValueRules
from specdec_core.text.tools.values import GEMMA_QUOTE

_KEY = r"""[^\x00-\x20{}\[\],:"'<]([^\x00-\x1F{}\[\],:"<]*[^\x00-\x20{}\[\],:"<])?"""


class Gemma4Notation(Notation):
    tags = (GEMMA_QUOTE,)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _write(dict(arguments))

    def rules(self, rules: lark.Rules, parameters: Schema) -> ValueRules:
        return _Gemma4Rules(rules, parameters)


class _Gemma4Rules(ValueRules):
    SPACES = ""

    def object_syntax(self) -> ObjectSyntax:
        syntax = super().object_syntax()
        return replace(syntax, key_pattern=_KEY, spell_key=str, key=lambda key: self.rules.add("KEY", f'({key}) ":"'))

    def string(self, schema: Alternative, path: str) -> str | None:
        text = self.unquoted_string(schema, path, GEMMA_QUOTE)
        return text and f"{self.rules.literal(GEMMA_QUOTE)} {self.rules.up_to(GEMMA_QUOTE, text)}"


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_write(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else json.dumps(value)
