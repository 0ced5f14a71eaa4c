"""Limits the depth that a request asks for, where other sequences in its batch would have to wait for it."""

from collections.abc import Mapping

MIN_EXTRA_WIDTH = 8  # guesses that requests may force on a batch in all, or one for each sequence if that is more
MAX_FORCED_WAIT_S = 0.1  # for the link and the draft's catching up, or a plain round's time if that is more
MAX_SLOWDOWN = 2.0  # of the sequence that gains least from a round's guesses


def share_out(wanted: Mapping[str, int], total: int) -> dict[str, int]:
    """Lower the largest amounts until all of them fit in `total`."""
    granted = {}
    for index, sequence_id in enumerate(sorted(wanted, key=wanted.__getitem__)):
        granted[sequence_id] = min(wanted[sequence_id], total // (len(wanted) - index))
        total -= granted[sequence_id]
    return granted


def limit_depths(asked: Mapping[str, int], common_depth: int, batch_size: int) -> dict[str, int]:
    """Each request gets the depth that the whole batch wants anyway, and a share of a little width beyond that."""
    extra = {sequence_id: depth - common_depth for sequence_id, depth in asked.items() if depth > common_depth}
    return {
        sequence_id: common_depth + more
        for sequence_id, more in share_out(extra, max(MIN_EXTRA_WIDTH, batch_size)).items()
    }
