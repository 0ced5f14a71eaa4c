"""Which target gets a sequence."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from deployments.service.feed.prefixes import PrefixIndex

# A cached prefix draws work to a target only up to this load. Past it, a system prompt that every request shares
# would leave the other targets idle, where one prefill would let them take their part.
MAX_LOAD_RATIO, LOAD_SLACK = 1.25, 4
PREFILL_TOKENS_PER_SEQUENCE = 16  # saving this many is worth one more neighbour in the batch


class Candidate(Protocol):
    prefixes: PrefixIndex

    @property
    def load(self) -> int: ...


T = TypeVar("T", bound=Candidate)


def choose_target(targets: Sequence[T], prefix_keys: Sequence[int], max_sequences: int, capacity: int) -> T:
    """The one that holds most of the prompt, among those that are not much busier than the idlest."""
    least = min(target.load for target in targets)
    limit = MAX_LOAD_RATIO * least + LOAD_SLACK
    for bound in (max_sequences, capacity):  # no prefix is worth a wait in the queue, or a refusal
        if least < bound:
            limit = min(limit, bound - 1)
    return min(
        (target for target in targets if target.load <= limit),
        key=lambda target: target.load - target.prefixes.num_cached_tokens(prefix_keys) / PREFILL_TOKENS_PER_SEQUENCE,
    )
