"""A target's state, for health checks, autoscaling and metrics."""

from dataclasses import dataclass, field

from specdec_core.backends.expert_cache import ExpertUsage
from specdec_core.link.client import LinkStatus
from specdec_core.runner.interface import KvUsage


@dataclass(frozen=True, kw_only=True, slots=True)
class TargetSnapshot:
    num_running: int
    num_queued: int
    num_drafting: int  # sequences that the draft model holds
    kv: KvUsage
    num_forwards: int  # since the start, as is the next
    num_preemptions: int
    experts: ExpertUsage | None = None  # of rank 0, if they are streamed
    fault: str | None = None  # why every forward fails
    link: LinkStatus = field(default_factory=LinkStatus)
    stalled_s: float = 0.0  # how long the current round has run: 0 when idle
    is_alive: bool = True  # False once the engine's thread has ended
