"""A grammar for arguments that each stand between tags, as Qwen3.5 writes them: strings raw, and all else as JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from specdec_core.text.tools.schemas import Schema, branches, grammar_error, json_rule, standing_alone

END = r'"\n</parameter>"'
NO_END = r"~/(?s:.*)\n<\/parameter>(?s:.*)/"
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# llguidance knows formats only inside quotes.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@([A-Za-z0-9]+(-+[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}",
}
PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}  # the template shows the model these spellings


class ParameterRules:
    def __init__(self, parameters: Schema, add_rule: Callable[..., str]) -> None:
        """`add_rule` takes a name, a body and attributes, and gives the name to refer to."""
        self.unenforced: list[str] = []
        self._root = parameters
        self._add_rule = add_rule

    def rule(self) -> str:
        alternatives = [self._object(branch) for branch in branches(self._root, self._root)]
        return self._add_rule("parameters", " | ".join(alternatives) or '""')

    def _object(self, schema: Schema) -> str:
        required = schema.get("required") if isinstance(schema.get("required"), list) else []
        others = schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        properties |= {name: others for name in required or () if name not in properties}
        self.unenforced += [
            f"{key} at /" for key in ("patternProperties", "minProperties", "maxProperties") if key in schema
        ]
        rules = [
            self._parameter(json.dumps(f"<parameter={name}>\n"), name, value) + "?" * (name not in (required or ()))
            for name, value in properties.items()
            if value is not False
        ]
        if not properties and (others is not False or "patternProperties" in schema):
            rules.append(self._parameter(r"/<parameter=[^>\n]{1,128}>\n/", "*", others or True) + "*")
        return " ".join(rules) or '""'

    def _parameter(self, opening: str, name: str, schema: Any) -> str:
        options = list(branches(schema, self._root))
        raw = [each for each in options if each.get("type", "string") == "string"]
        texts = [self._text(each, name) for each in raw]
        values = [self._add_rule("text", f"{text} {END}", "[lazy]") for text in texts]
        if "/(?s:.*)/" not in texts:  # which would match the others too
            for each in options:
                if each not in raw:
                    values.append(f"{self._add_rule('value', json_rule(standing_alone(each, self._root)))} {END}")
                    words = PYTHON_WORDS.get(each["type"], ()) if not each.keys() & {"const", "enum"} else ()
                    values += [f'"{word}" {END}' for word in words]
        return self._add_rule("parameter", rf'{opening} ({" | ".join(values) or END}) "\n"')

    def _text(self, schema: Mapping[str, Any], name: str) -> str:
        """A terminal for the string."""
        from llguidance import regex_to_lark

        if values := [each for each in schema.get("enum", [schema.get("const")]) if isinstance(each, str)]:
            return f"({' | '.join(map(json.dumps, values))})"
        demands = []
        if "minLength" in schema or "maxLength" in schema:
            demands.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
        if schema.get("format") in FORMATS:
            demands.append(f"/{FORMATS[schema['format']]}/")
        elif "format" in schema:
            self.unenforced.append(f"format {schema['format']} at /properties/{name}")
        if pattern := schema.get("pattern"):
            before, after = "(?s:.*)" * (pattern[0] != "^"), "(?s:.*)" * (pattern[-1] != "$" or pattern[-2:] == r"\$")
            inner = pattern[not before : len(pattern) - (not after)]
            if grammar_error(terminal := f"/{before}({regex_to_lark(inner, 'dw')}){after}/"):
                self.unenforced.append(f"pattern at /properties/{name}")
            else:
                demands.append(terminal)
        return f"({' & '.join([*demands, NO_END])})" if demands else "/(?s:.*)/"
