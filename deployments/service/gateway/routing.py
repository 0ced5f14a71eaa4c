"""Chooses the target for a sequence."""

import random
from collections.abc import Sequence

from deployments.service.feed.gateway_end import RemoteTarget

# A cached prefix draws work to a target only up to this load. Past it, a system prompt that every request shares
# would leave the other targets idle, where one prefill would let them take their part.
MAX_LOAD_RATIO, LOAD_SLACK = 1.25, 4
PREFILL_TOKENS_PER_SEQUENCE = 16  # saving this many is worth one more neighbour in the batch


def choose_target(targets: Sequence[RemoteTarget], prefix_hashes: Sequence[int]) -> RemoteTarget:
    """The one that holds most of the prompt, among those that are not much busier than the idlest."""
    max_load = MAX_LOAD_RATIO * min(target.load for target in targets) + LOAD_SLACK
    candidates = [target for target in targets if target.load <= max_load]
    random.shuffle(candidates)  # or in a tie every gateway would pick the same one
    return min(
        candidates,
        key=lambda target: target.load - target.prefixes.num_cached_tokens(prefix_hashes) / PREFILL_TOKENS_PER_SEQUENCE,
    )
