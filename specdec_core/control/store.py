"""Keeps what the coordinator has learnt in one JSON file."""

import contextlib
import json
import logging
import math
import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from specdec_core.control.estimates import Estimates
from specdec_core.control.messages import PairKey

VERSION = 1  # a change to `Estimates`, the knots or the confidence bins needs a new one, and a way to read the old

logger = logging.getLogger(__name__)


def save(path: Path, learnt: Mapping[PairKey, Estimates]) -> None:
    """Replace the file in one step, so that a crash leaves either the old one or the new."""
    pairs = [{"key": asdict(key), "estimates": asdict(estimates)} for key, estimates in learnt.items()]
    text = json.dumps({"version": VERSION, "pairs": pairs}, default=np.ndarray.tolist)
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def load(path: Path) -> dict[PairKey, Estimates]:
    """Never raises: all that the file holds can be learnt again."""
    try:
        return _parse(json.loads(path.read_bytes()))
    except FileNotFoundError:
        pass
    except OSError as error:
        logger.warning("Cannot read %s (%s). Depth control starts afresh.", path, error.strerror)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        aside = path.with_name(f"{path.name}.damaged")
        with contextlib.suppress(OSError):
            path.replace(aside)
        logger.warning(
            "Cannot use %s (%r). It is set aside as %s, and depth control starts afresh.", path, error, aside
        )
    return {}


def _parse(document: Any) -> dict[PairKey, Estimates]:
    if document["version"] != VERSION:
        raise ValueError(f"it has version {document['version']}, not {VERSION}")
    newer_keys = {"quantization": "none"}  # release 0.1.0 served nothing else, and did not write it
    return {
        _build(PairKey, newer_keys | pair["key"]): _build(Estimates, pair["estimates"]) for pair in document["pairs"]
    }


def _build(kind: Any, value: Any) -> Any:
    """Undo `asdict`, checking each value against its annotation."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _build(hint, value[name]) for name, hint in get_type_hints(kind).items()})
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
