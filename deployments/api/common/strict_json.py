"""JSON from a client, without NaN or endless nesting, and with each half of a character repaired."""

import json
import math
from collections.abc import Sequence
from typing import Any

from deployments.api.common.limits import MAX_NESTING
from specdec_core.errors import InvalidRequest
from specdec_core.text.codec import repair

Path = tuple[str | int, ...]

_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"


def parse_json(text: str | bytes, field: str | None = None) -> Any:
    """`field` holds this JSON as a string; None means the body itself."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP, field or "body") from None
    except ValueError as error:
        raise InvalidRequest(f"is not valid JSON: {error}", field or "body") from None
    return _checked(value, (field,) if field else ())


def field_name(path: Sequence[str | int]) -> str:
    """Such as `messages[0].content`."""
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")
    return name or "body"


def _checked(value: Any, path: Path) -> Any:
    if isinstance(value, str):
        return repair(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequest("should be a finite number", field_name(path))
    if not isinstance(value, dict | list):
        return value
    if len(path) >= MAX_NESTING:
        raise InvalidRequest(_TOO_DEEP, field_name(path[:1]))
    if isinstance(value, dict):
        return {
            name: _checked(item, (*path, name)) for name, item in zip(map(repair, value), value.values(), strict=True)
        }
    # A long prompt is mostly integers.
    return [item if isinstance(item, int) else _checked(item, (*path, i)) for i, item in enumerate(value)]
