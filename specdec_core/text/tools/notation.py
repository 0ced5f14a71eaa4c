"""How a call's arguments are written. This is JSON; each other notation is a subclass in a module of its own."""

from collections.abc import Mapping
from typing import Any

from specdec_core.text import lark
from specdec_core.text.scanner import Parsing, Scanner, Write
from specdec_core.text.tools.alternatives import Schema
from specdec_core.text.tools.value_rules import ValueRules
from specdec_core.text.tools.values import json_text, read_object


class Notation:
    opening = "{"  # what the arguments always start with
    tags: tuple[str, ...] = ()  # those that may be tokens of their own

    def write(self, arguments: Mapping[str, Any]) -> str:
        """The arguments as the model would write them."""
        return json_text(arguments)

    def read(self, scanner: Scanner, write: Write, parameters: Schema, *, is_constrained: bool) -> Parsing[None]:
        """Pass the arguments to `write` as JSON. `is_constrained` says that the model had to follow `rules`."""
        return read_object(scanner, write)

    def rules(self, rules: lark.Rules, parameters: Schema) -> ValueRules:
        return ValueRules(rules, parameters)


JSON = Notation()
