"""What a target and the coordinator say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass

from specdec_core.control.estimates import Estimates, Sample
from specdec_core.settings import DrafterName, SpeculationSettings


@dataclass(frozen=True, kw_only=True)
class PairKey:
    """Replicas with equal keys share what they learn, and a restart finds it again."""

    target_model: str
    target_revision: str
    draft_model: str | None = None
    draft_revision: str | None = None
    device: str
    dtype: str
    quantization: str = "none"  # of the target
    kernel: str
    num_threads: int


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What a target faces at present."""

    settings: SpeculationSettings
    link: str | None  # the draft replica that it is bound to
    is_draft_silent: bool
    num_sequences: int
    context_length: int  # the mean over those sequences
    depth: int  # the largest that it ordered
    probe_intervals_s: Mapping[DrafterName, float]  # for each drafter that has offered a draft


@dataclass(frozen=True, kw_only=True)
class Report:
    samples: tuple[Sample, ...]  # all that no policy has yet covered, so a lost report loses nothing
    num_samples: int  # since the target started, these included
    estimates: Estimates  # the target's own, for a coordinator that knows nothing of its key
    policy_version: int  # the last that it applied, so that versions keep rising when the coordinator restarts
    situation: Situation


@dataclass(frozen=True, kw_only=True)
class Policy:
    version: int
    estimates: Estimates  # pooled over the key's replicas, but with this pair's link
    num_samples: int  # how many of this target's samples they cover
    is_draft_worth_waking: bool
