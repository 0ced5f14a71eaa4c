"""The targets that a draft serves, and how they share each of its steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from specdec_core.draft_server.sequence import DraftSequence
from specdec_core.proto import draft_link_pb2 as wire


@dataclass(eq=False)
class Peer:
    """One target's stream."""

    vocab_size: int
    send: Callable[[wire.DraftMessage], object]
    sequences: dict[int, DraftSequence] = field(default_factory=dict)  # by handle
    is_closed: bool = False
    share: float = 1.0
    credit: float = 0.0  # the fraction of a row that it is owed


def divide_rows(wanted: Mapping[Peer, int]) -> dict[Peer, int]:
    """How many rows each target may have in a step that is no wider than the most that any one of them wants.

    Rows that a target leaves are not handed on: every row makes the step longer for all.
    """
    width, total = max(wanted.values(), default=0), sum(peer.share for peer in wanted)
    allowed = {}
    for peer, num_rows in wanted.items():
        whole, peer.credit = divmod(peer.credit + width * (peer.share / total), 1)
        allowed[peer] = min(num_rows, int(whole))
    return allowed
