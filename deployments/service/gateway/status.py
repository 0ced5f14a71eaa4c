"""Hides from an ordinary caller what the status says of the machines, and of other callers' text."""

from pathlib import PurePath
from typing import Any

# Any other text may hold an address or a path, so a new field is hidden until it is listed here.
_PUBLIC_TEXT = frozenset(
    {"role", "id", "target_id", "state", "drafter", "drafters", "reason", "device", "dtype", "kv_dtype", "quantization"}
)
_REVISIONS = frozenset({"revision", "target_revision", "draft_revision"})  # commits or digests, which `batch` records
_MODEL_NAMES = frozenset({"model", "head", "target_model", "draft_model"})


def redact(status: dict[str, Any], *, has_other_callers: bool) -> dict[str, Any]:
    """The same shape, with hidden text empty. `pairs` is learnt from all requests, so only a sole caller sees it."""
    pairs = [] if has_other_callers else status["pairs"]
    return status | {"pairs": _redact(pairs, "pairs"), "replicas": _redact(status["replicas"], "replicas")}


def _redact(value: Any, name: str) -> Any:
    if name in ("pid", "notes"):
        return type(value)()
    if isinstance(value, dict):
        return {key: _redact(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact(item, name) for item in value]
    if not isinstance(value, str) or name in _PUBLIC_TEXT or name in _REVISIONS:
        return value
    return PurePath(value).name if name in _MODEL_NAMES else ""
