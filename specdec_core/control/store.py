"""Keeps what the coordinator has learnt in one JSON file."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from specdec_core.control.estimates import Estimates
from specdec_core.control.messages import PairKey
from specdec_core.files import write_atomically

logger = logging.getLogger(__name__)


class StoredPair(BaseModel, extra="forbid", allow_inf_nan=False):
    key: PairKey
    estimates: Estimates


class StoredFile(BaseModel):
    version: Literal[1]  # a field with a default may be added. Any other change needs a new one, and a migration
    pairs: list[StoredPair]


def path_in(state_dir: str) -> Path:
    return Path(state_dir).expanduser() / "coordinator.json"


def save(path: Path, learnt: Mapping[PairKey, Estimates]) -> None:
    """Put these pairs beside those of any service that shares the file. A crash leaves the old file or the new."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        pairs = [StoredPair(key=key, estimates=each) for key, each in {**load(path), **learnt}.items()]
        write_atomically(path, StoredFile(version=1, pairs=pairs).model_dump_json())
    finally:
        os.close(folder)


def load(path: Path, warn: Callable[[str], None] = logger.warning) -> dict[PairKey, Estimates]:
    """The stored estimates, or none if the file cannot be used: all that it holds can be learnt again."""
    try:
        return {pair.key: pair.estimates for pair in StoredFile.model_validate_json(path.read_bytes()).pairs}
    except FileNotFoundError:
        pass
    except OSError as error:
        warn(f"Cannot read {path} ({error.strerror}). Depth control starts afresh.")
    except ValidationError as error:
        aside, first = path.with_name(f"{path.name}.damaged"), error.errors()[0]
        with contextlib.suppress(OSError):
            path.replace(aside)
        cause = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        warn(f"Cannot use {path} ({cause}). It is set aside as {aside}, and depth control starts afresh.")
    return {}
