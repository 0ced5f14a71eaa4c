"""What travels on a feed."""

from dataclasses import dataclass, field

from specdec_core.errors import SpecdecError
from specdec_core.request import SequenceRequest, SequenceUpdate


@dataclass(frozen=True, slots=True)
class Open:
    request: SequenceRequest
    prefix_keys: list[int]
    capacity: int | None  # a target that holds this many refuses it; None for one that was admitted before
    is_suspect: bool = False


@dataclass(frozen=True, slots=True)
class Abort:
    sequence_id: str


@dataclass(frozen=True, slots=True)
class Hello:
    """The target's first message."""

    replica_id: str
    max_prefix_keys: int  # as many as its prefix cache could hold


@dataclass(frozen=True, slots=True)
class Failure:
    sequence_id: str
    error: SpecdecError


@dataclass(frozen=True, slots=True)
class SoloRun:
    """A suspect now has the target to itself."""

    sequence_id: str


@dataclass(frozen=True, slots=True)
class Paused:
    """The sequence has passed its trial, or made way for another's. The gateway opens it again."""

    sequence_id: str


Event = SequenceUpdate | Failure | SoloRun | Paused


@dataclass(kw_only=True, slots=True)
class UpdateBatch:
    """One round's events. With none it is a heartbeat, which tells a slow forward from a frozen process."""

    events: list[Event] = field(default_factory=list)
    prefixes: list[list[int]] = field(default_factory=list)  # the keys of prompts that other gateways sent
    num_foreign: int = 0  # the sequences that it holds for other gateways
    is_draining: bool = False
    fault: str | None = None
