"""Turns a caller's input into plain JSON values, with no NaN, no endless nesting and no half of a character."""

import json
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from google.protobuf.message import Message

from specdec_core.errors import InvalidRequest
from specdec_core.frontend.limits import MAX_NESTING
from specdec_core.text.escaping import repair
from specdec_core.validation import KeyPath, dotted

Json = dict[str, Any]

_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"


def parse_json(text: str | bytes, field: str | None = None) -> Any:
    """Parse JSON text. `field` is the request's field that holds it, or None for the body itself."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP, field or "body") from None
    except ValueError as error:
        raise InvalidRequest(f"is not valid JSON: {error}", field or "body") from None
    return to_json(value, (field,) if field else ())


def to_json(value: Any, path: KeyPath = ()) -> Any:
    """A checked copy of `value`. Tuples, arrays, NumPy's numbers and protobuf's messages become their JSON kin."""
    if isinstance(value, str):
        return repair(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        if not math.isfinite(value):
            raise InvalidRequest("should be a finite number", field_name(path))
        return float(value)
    if len(path) >= MAX_NESTING:
        raise InvalidRequest(_TOO_DEEP, field_name(path[:1]))
    if isinstance(value, Message):
        value = _given_fields(value)
    if isinstance(value, Mapping):
        named = ((repair(str(key)), item) for key, item in value.items())
        return {name: to_json(item, (*path, name)) for name, item in named}
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise InvalidRequest(f"cannot be of the type {type(value).__name__}", field_name(path))
    items = value.tolist() if hasattr(value, "tolist") else value
    # A long prompt is mostly integers.
    return [item if isinstance(item, int) else to_json(item, (*path, i)) for i, item in enumerate(items)]


def field_name(path: KeyPath) -> str:
    """A path as errors show it, such as `messages[0].content`."""
    return dotted(path) or "body"


def _given_fields(message: Message) -> Json:
    """The fields that are set, and those that protobuf cannot tell from unset, such as an empty `content`."""
    always = [field for field in message.DESCRIPTOR.fields if not (field.has_presence or field.is_repeated)]
    return {field.name: field.default_value for field in always} | {f.name: value for f, value in message.ListFields()}
