"""What travels on a feed, and the request that opens one."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from deployments.service.feed.channel import Address
from specdec_core.errors import SpecdecError
from specdec_core.request import SequenceRequest, SequenceUpdate

if TYPE_CHECKING:
    from deployments.service.coordinator import LiveSettings


@dataclass(frozen=True, slots=True)
class JoinRequest:
    """Asks a target, through Serve, to open a feed to a gateway."""

    address: Address
    compatibility_hash: str
    settings: "LiveSettings"  # as last deployed, which a target that kept running learns this way


# From a gateway to a target.


@dataclass(frozen=True, slots=True)
class StartSequence:
    request: SequenceRequest
    prefix_hashes: list[int]  # of the prompt, for routing by cached prefix
    max_load: int | None  # a target that already holds this many sequences sends it back; None: no limit
    is_suspect: bool = False  # it may have crashed its earlier targets


@dataclass(frozen=True, slots=True)
class AbortSequence:
    sequence_id: str


@dataclass(frozen=True, slots=True)
class QueueLength:
    """This target's share of the sequences that wait at the gateway, which autoscaling must see."""

    num_sequences: int


# From a target to a gateway.


@dataclass(frozen=True, slots=True)
class TargetHello:
    """The first message."""

    replica_id: str
    max_prefix_hashes: int  # as many as its prefix cache could hold
    max_length: int | None  # of a sequence: the context, or less if the KV budget holds less


@dataclass(frozen=True, slots=True)
class SequenceFailed:
    sequence_id: str
    error: SpecdecError


@dataclass(frozen=True, slots=True)
class SoloRunStarted:
    """A suspect now has the target to itself."""

    sequence_id: str


@dataclass(frozen=True, slots=True)
class SequenceReturned:
    """The gateway must start it again: it found no slot, ended its solo run, or made way for another's."""

    sequence_id: str


Event = SequenceUpdate | SequenceFailed | SoloRunStarted | SequenceReturned


@dataclass(kw_only=True, slots=True)
class UpdateBatch:
    """One round's events. With none it is a heartbeat, which tells a slow forward from a frozen process."""

    events: list[Event] = field(default_factory=list)
    prefixes: list[list[int]] = field(default_factory=list)  # the prefix hashes of prompts that other gateways sent
    num_foreign: int = 0  # the sequences that it holds for other gateways
    num_gateways: int = 1
    is_draining: bool = False
    fault: str | None = None
