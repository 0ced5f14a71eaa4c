"""What speculation did for one request, summed from its rounds."""

from itertools import pairwise
from statistics import fmean
from typing import TypedDict

from specdec_core.request import RoundRecord

NUM_SLICES = 8


class DepthSlice(TypedDict):
    mean: float
    max: int


class SpeculationSummary(TypedDict):
    # vLLM's fields. A step is a round in which something was drafted.
    num_spec_steps: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int
    mean_acceptance_length: float  # tokens committed by a step, the target's own included
    draft_acceptance_rate: float
    acceptance_histogram: list[int]  # steps, by the number of tokens accepted
    # Over every round, plain ones included.
    num_rounds: int
    mean_depth: float
    max_depth: int
    depth_over_time: list[DepthSlice]  # eight slices of the rounds, or one for each round if there are fewer
    draft_ms: float
    link_ms: float
    verify_ms: float
    probe_ms: float  # the part of `draft_ms` and `link_ms` that went to probes


class SpeculationStats:
    def __init__(self) -> None:
        self._rounds: list[RoundRecord] = []

    def add(self, record: RoundRecord) -> None:
        self._rounds.append(record)

    def as_dict(self) -> SpeculationSummary:
        rounds = self._rounds
        depths = [record.num_drafted for record in rounds]
        accepted = [record.num_accepted for record in rounds if record.num_drafted]
        return {
            "num_spec_steps": len(accepted),
            "num_draft_tokens": sum(depths),
            "num_accepted_draft_tokens": sum(accepted),
            "mean_acceptance_length": 1 + sum(accepted) / max(len(accepted), 1),
            "draft_acceptance_rate": sum(accepted) / max(sum(depths), 1),
            "acceptance_histogram": [accepted.count(count) for count in range(max(depths, default=0) + 1)],
            "num_rounds": len(rounds),
            "mean_depth": sum(depths) / max(len(depths), 1),
            "max_depth": max(depths, default=0),
            "depth_over_time": _slices(depths),
            "draft_ms": 1e3 * sum(record.draft_s for record in rounds),
            "link_ms": 1e3 * sum(record.link_s for record in rounds),
            "verify_ms": 1e3 * sum(record.verify_s for record in rounds),
            "probe_ms": 1e3 * sum(record.draft_s + record.link_s for record in rounds if record.is_probe),
        }


def _slices(depths: list[int]) -> list[DepthSlice]:
    edges = sorted({len(depths) * index // NUM_SLICES for index in range(NUM_SLICES + 1)})
    return [{"mean": fmean(depths[start:end]), "max": max(depths[start:end])} for start, end in pairwise(edges)]
