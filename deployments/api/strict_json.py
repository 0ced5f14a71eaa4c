"""JSON from a client, without what Python's parser lets through: NaN, half a character, endless nesting."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from deployments.api.limits import MAX_NESTING
from specdec_core.errors import InvalidRequest

Path = tuple[str | int, ...]

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"


def parse_json(text: str | bytes, field: str | None = None) -> Any:
    """`field` holds this JSON as a string; None means the body itself."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP, field or "body") from None
    except ValueError as error:
        raise InvalidRequest(f"is not valid JSON: {error}", field or "body") from None
    _check(value, (field,) if field else ())
    return value


def field_name(path: Sequence[str | int]) -> str:
    """Such as `messages[0].content`."""
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")
    return name.encode(errors="backslashreplace").decode() or "body"


def _check(value: Any, path: Path) -> None:
    if isinstance(value, str) and _SURROGATE.search(value):
        raise InvalidRequest("holds a lone surrogate, which is not a character", field_name(path))
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequest("should be a finite number", field_name(path))
    if not isinstance(value, dict | list):
        return
    if len(path) >= MAX_NESTING:
        raise InvalidRequest(_TOO_DEEP, field_name(path[:1]))
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(key, str):
            _check(key, path)
        if not isinstance(item, int):  # a long prompt is mostly these
            _check(item, (*path, key))
