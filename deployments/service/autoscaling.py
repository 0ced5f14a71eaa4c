"""How many draft replicas to run. Serve ships this module by value to its controller, so it imports little."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

LOAD_METRIC = "num_sequences"


def scale_drafts(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Follow the sequences being drafted, which travel on the link where Serve cannot count them.

    Serve does count leases, one for each bound target. With none, no draft is needed; and since a target binds to
    one draft, more drafts than leases would stand idle.
    """
    if context.current_num_replicas == 0:
        return context.target_num_replicas, {}
    num_leases = math.ceil(context.total_num_requests)
    num_sequences = sum((context.aggregated_metrics or {}).get(LOAD_METRIC, {}).values())
    num_needed = max(1, math.ceil(num_sequences / context.config.target_ongoing_requests))
    return min(num_needed, num_leases), {}
