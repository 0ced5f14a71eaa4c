"""Validates settings with pydantic, in messages that name the key and suggest what was meant."""

import dataclasses
import difflib
import functools
import re
import reprlib
import typing
from collections.abc import Iterable, Iterator

import pydantic
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

from specdec_core.errors import ConfigError

KeyPath = tuple[str | int, ...]  # the keys and list indices that lead to a nested value
T = typing.TypeVar("T")

RULES = ConfigDict(extra="forbid", allow_inf_nan=False)


@typing.dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
def validated(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that checks its fields. Called with a bad one, it raises `ConfigError`."""
    pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=RULES)
    validate = cls.__init__

    @functools.wraps(validate)
    def __init__(self: T, *arguments: object, **fields: object) -> None:
        try:
            validate(self, *arguments, **fields)
        except ValidationError as error:
            faults = [f"{dotted(path)}: {message}" for path, message in explain(error, cls)]
            raise ConfigError("\n".join(faults)) from None

    cls.__init__ = __init__  # type: ignore[assignment]
    return cls


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def bad_value(message: str, *path: str) -> PydanticCustomError:
    """For a validator to raise. The keys in `path` lead from the section being checked to the value at fault."""
    return PydanticCustomError("bad_value", "{message}", {"message": message, "path": path})


def explain(error: ValidationError, schema: type) -> list[tuple[KeyPath, str]]:
    """The path and the message of each fault."""
    return [
        ((*fault["loc"], *fault.get("ctx", {}).get("path", ())), _message(fault, schema)) for fault in error.errors()
    ]


def _message(fault: ErrorDetails, schema: type) -> str:
    value = fault["input"]
    if fault["type"] == "bad_value":
        return fault["msg"]
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return _unknown_key(fault["loc"], schema)
    message = re.sub(r"^\w+ (?=should)|, unable to .*", "", fault["msg"])
    message = message.replace("greater than or equal to", "at least").replace("less than or equal to", "at most")
    if fault["type"] == "missing":
        return "is required"
    if fault["loc"][:1] in [("api_key",), ("admin_key",), ("metrics_key",)]:  # a secret is never shown
        return message
    shown = "empty" if value is None else reprlib.repr(value)
    if fault["type"] in ("model_type", "dataclass_type", "dict_type"):
        return f"should be a section of `key: value` lines, not {shown}"
    if fault["type"] == "tuple_type":
        return f"should be a list in square brackets, not {shown}"
    choices = re.findall(r"'(\w+)'", message) if fault["type"] == "literal_error" else []
    return f"{message}, not {shown}{_suggest(str(value), choices)}"


def _unknown_key(location: KeyPath, schema: type) -> str:
    section, name = location[:-1], str(location[-1])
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
