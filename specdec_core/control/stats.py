"""What speculation did for one request, summed from its rounds."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from specdec_core.request import RoundRecord

NUM_SLICES = 8


def summarise_rounds(rounds: Sequence[RoundRecord]) -> dict[str, Any]:
    depths = [record.num_drafted for record in rounds]
    accepted = [record.num_accepted for record in rounds if record.num_drafted]
    return {
        # vLLM's fields. A step is a round in which something was drafted.
        "num_spec_steps": len(accepted),
        "num_draft_tokens": sum(depths),
        "num_accepted_draft_tokens": sum(accepted),
        "mean_acceptance_length": 1 + sum(accepted) / max(len(accepted), 1),  # the target's own token counts too
        "draft_acceptance_rate": sum(accepted) / max(sum(depths), 1),
        # Steps, by the number of tokens accepted.
        "acceptance_histogram": [accepted.count(count) for count in range(max(depths, default=0) + 1)],
        # Over every round, plain ones included.
        "num_rounds": len(rounds),
        "mean_depth": sum(depths) / max(len(depths), 1),
        "max_depth": max(depths, default=0),
        "depth_over_time": _slices(depths),
        "draft_ms": 1e3 * sum(record.draft_s for record in rounds),
        "link_ms": 1e3 * sum(record.link_s for record in rounds),
        "verify_ms": 1e3 * sum(record.verify_s for record in rounds),
        # The part of `draft_ms` and `link_ms` that went to probes.
        "probe_ms": 1e3 * sum(record.draft_s + record.link_s for record in rounds if record.is_probe),
    }


def _slices(depths: list[int]) -> list[dict[str, float]]:
    """The depth in eight slices of the rounds, or in one for each round if there are fewer."""
    edges = sorted({len(depths) * index // NUM_SLICES for index in range(NUM_SLICES + 1)})
    return [{"mean": fmean(depths[start:end]), "max": max(depths[start:end])} for start, end in pairwise(edges)]
