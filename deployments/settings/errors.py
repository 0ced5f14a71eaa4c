"""Turns pydantic's findings into messages that name the key and suggest what was meant."""

import dataclasses
import difflib
import re
import reprlib
import typing
from collections.abc import Iterable, Iterator

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

from deployments.settings.yamlfile import KeyPath, dotted


def bad_value(message: str, *keys: str) -> PydanticCustomError:
    """For a validator to raise. `keys` lead from the section being checked to the value at fault."""
    return PydanticCustomError("bad_value", "{message}", {"message": message, "keys": keys})


def explain(error: ValidationError, schema: type) -> list[tuple[KeyPath, str]]:
    return [
        ((*fault["loc"], *fault.get("ctx", {}).get("keys", ())), _message(fault, schema)) for fault in error.errors()
    ]


def _message(fault: ErrorDetails, schema: type) -> str:
    value = fault["input"]
    if fault["type"] == "bad_value":
        return fault["msg"]
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return _unknown_key(fault["loc"], schema)
    message = re.sub(r"^\w+ (?=should)|, unable to .*", "", fault["msg"])
    if fault["loc"][:1] in [("api_key",), ("admin_key",), ("metrics_key",)]:  # a secret is never shown
        return message
    shown = "empty" if value is None else reprlib.repr(value)
    if fault["type"] in ("model_type", "dataclass_type", "dict_type"):
        return f"should be a section of `key: value` lines, not {shown}"
    if fault["type"] == "tuple_type":
        return f"should be a list in square brackets, not {shown}"
    choices = re.findall(r"'(\w+)'", message) if fault["type"] == "literal_error" else []
    return f"{message}, not {shown}{_suggest(str(value), choices)}"


def _unknown_key(keys: KeyPath, schema: type) -> str:
    section, name = keys[:-1], str(keys[-1])
    known = list(_key_paths(schema))
    siblings = [str(path[-1]) for path in known if path[:-1] == section]
    if elsewhere := [dotted(path) for path in known if path[-1] == name]:
        return f"unknown key; did you mean {' or '.join(elsewhere)}?"
    return "unknown key" + (_suggest(name, siblings) or f"; the keys here are {', '.join(siblings)}")


def _suggest(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def _key_paths(schema: object, above: KeyPath = ()) -> Iterator[KeyPath]:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        fields = {name: field.annotation for name, field in schema.model_fields.items()}
    else:
        fields = typing.get_type_hints(schema) if dataclasses.is_dataclass(schema) else {}
    for name, annotation in fields.items():
        yield (*above, name)
        yield from _key_paths(annotation, (*above, name))
