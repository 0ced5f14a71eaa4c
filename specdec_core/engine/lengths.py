"""How much longer a reply will go on. A draft's catching up must be repaid within that, whatever `max_tokens` says."""

from collections import deque

import numpy as np

from specdec_core.control.planner import PAYBACK_TOKENS

NUM_REPLIES = 32
_POSITIONS = np.arange(PAYBACK_TOKENS)


class ReplyLengths:
    """From the latest replies that got as far: the tokens that they went on for, over the number that then stopped.

    So one that was cut off by its limit counts as long. One made-up reply goes on for `PAYBACK_TOKENS` from anywhere,
    which is what is expected of the first reply, and of one that has outlasted all the others.
    """

    def __init__(self) -> None:
        self._replies: deque[tuple[int, bool]] = deque(maxlen=NUM_REPLIES)
        self._num_left: dict[int, int] = {}  # by the number of tokens so far

    def add(self, length: int, *, reached_limit: bool) -> None:
        if length < 2:  # such as a prompt that was only scored
            return
        self._replies.append((length, not reached_limit))
        lengths, has_stopped = np.array(self._replies).T
        went_on = (lengths - _POSITIONS[:, None]).clip(0)
        num_left = (went_on.sum(axis=1) + PAYBACK_TOKENS) // ((went_on > 0) @ has_stopped + 1)
        self._num_left = dict(enumerate(num_left.tolist()))

    def num_left(self, num_generated: int) -> int:
        return self._num_left.get(num_generated, PAYBACK_TOKENS)
