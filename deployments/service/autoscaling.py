"""How many replicas to run. Serve ships this module by value to its controller, so it imports little."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

LOAD_METRIC = "num_sequences"


def scale_targets(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Follow the sequences that run or wait, which travel on feeds where Serve cannot count them."""
    if context.current_num_replicas == 0:  # Serve itself wakes them, for a gateway's queued call
        return context.target_num_replicas, {}
    return _num_needed(context), {}


def scale_drafts(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Follow the sequences being drafted, which travel on the link where Serve cannot count them.

    Serve does count leases, one for each bound target. With none, no draft is needed; and since a target binds to
    one draft, more drafts than leases would stand idle.
    """
    if context.current_num_replicas == 0:
        return context.target_num_replicas, {}
    return min(max(1, _num_needed(context)), math.ceil(context.total_num_requests)), {}


def _num_needed(context: AutoscalingContext) -> int:
    loads = (context.aggregated_metrics or {}).get(LOAD_METRIC, {})
    if not loads:  # a replica that has yet to report is not idle
        return 1
    return math.ceil(sum(loads.values()) / context.config.target_ongoing_requests)
