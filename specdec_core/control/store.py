"""Keeps what the coordinator has learnt in one JSON file."""

import contextlib
import fcntl
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from specdec_core.control.estimates import Estimates
from specdec_core.control.messages import PairKey

VERSION = 1  # a field with a default may be added. Any other change needs a new version, and a way to read the old

logger = logging.getLogger(__name__)


def path_in(state_dir: str) -> Path:
    return Path(state_dir).expanduser() / "coordinator.json"


def save(path: Path, learnt: Mapping[PairKey, Estimates]) -> None:
    """Put these pairs beside those of any service that shares the file. A crash leaves the old file or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder, temporary = os.open(path.parent, os.O_RDONLY), path.with_name(f".{path.name}.new")
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        pairs = [{"key": asdict(key), "estimates": asdict(each)} for key, each in {**load(path), **learnt}.items()]
        with temporary.open("w", encoding="utf-8") as file:
            file.write(json.dumps({"version": VERSION, "pairs": pairs}, default=np.ndarray.tolist))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
        os.close(folder)


def load(path: Path, warn: Callable[[str], None] = logger.warning) -> dict[PairKey, Estimates]:
    """Never raises: all that the file holds can be learnt again."""
    try:
        return _parse(json.loads(path.read_bytes()))
    except FileNotFoundError:
        pass
    except OSError as error:
        warn(f"Cannot read {path} ({error.strerror}). Depth control starts afresh.")
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        aside = path.with_name(f"{path.name}.damaged")
        with contextlib.suppress(OSError):
            path.replace(aside)
        warn(f"Cannot use {path} ({error!r}). It is set aside as {aside}, and depth control starts afresh.")
    return {}


def _parse(document: Any) -> dict[PairKey, Estimates]:
    if document["version"] != VERSION:
        raise ValueError(f"it has version {document['version']}, not {VERSION}")
    return {_build(PairKey, pair["key"]): _build(Estimates, pair["estimates"]) for pair in document["pairs"]}


def _build(kind: Any, value: Any) -> Any:
    """Undo `asdict`, checking each value against its annotation."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _build(hints[name], item) for name, item in dict(value).items()})
    if origin is dict:
        return {_build(arguments[0], name): _build(arguments[1], item) for name, item in dict(value).items()}
    if origin is list:
        return [_build(arguments[0], item) for item in value]
    if kind is np.ndarray:
        value = np.array(value, dtype=float)
        is_valid = bool(np.isfinite(value).all())
    elif kind is float:
        is_valid = math.isfinite(value)
    else:
        is_valid = value in arguments if origin is Literal else isinstance(value, kind)
    if not is_valid:
        raise ValueError(f"a value is not a proper {getattr(kind, '__name__', kind)}")
    return value
