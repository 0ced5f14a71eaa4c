"""The interface of a drafter. Every call comes on the engine's thread."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

from specdec_core.control.interface import DraftOutcome, DraftTiming, DraftTokens, Offer, Order, Plan
from specdec_core.request import SequenceRequest
from specdec_core.sampling.state import SamplingState
from specdec_core.settings import DrafterName


class SequenceView(Protocol):
    """A live sequence of the target, which a drafter may keep and read but never changes."""

    request: SequenceRequest
    token_ids: list[int]  # the prompt, then the committed output; the target has yet to read the last
    sampling: SamplingState  # for `sampling.sampler`, which gives a drafter the target's own noise


@dataclass(frozen=True, slots=True)
class Drafted:
    drafts: Mapping[str, DraftTokens]  # by sequence id; one may be short or missing
    timing: DraftTiming


class Drafter(ABC):
    """Guesses tokens. A wrong guess costs time, and can never change the output."""

    name: DrafterName
    reads_hidden: ClassVar[bool] = False  # whether to call `read_hidden`
    is_remote: ClassVar[bool] = False  # whether to call `prefill` and `follow`

    @abstractmethod
    def open(self, sequence: SequenceView) -> None:
        """The target is about to prefill this sequence. After a preemption it is closed and opened again."""

    @abstractmethod
    def offer(self, sequence_id: str, max_depth: int) -> Offer | None:
        """Say what could be drafted now, up to `max_depth` (at least 1). Called every round, so it must be cheap."""

    @abstractmethod
    def draft(self, orders: Mapping[str, Order], deadline_s: float) -> Drafted:
        """Guess what follows each sequence's `token_ids`. Every order is within this round's offer."""

    @abstractmethod
    def close(self, sequence_id: str) -> None: ...

    def reusable_length(self, sequence: SequenceView, length: int) -> int:
        """Before `open`: how much of this cached prefix the target should take, for its hidden states to be whole."""
        return length

    def read_hidden(self, sequence_id: str, start: int, hidden: torch.Tensor) -> None:
        """Take the target's hidden states [n, size] of `token_ids[start : start + n]`.

        They come after every forward, in order and for final tokens only, and `token_ids[start + n]` exists by then.
        The first `start` is above 0 if the target found a prefix in its cache.
        """
        return None

    def prefill(self, sequence_id: str, *, only_cached: bool = False) -> None:
        """Start on a sequence's prompt without waiting, or only find out how much of it is in the prefix cache."""
        return None

    def follow(self, plan: Plan) -> None:
        """Take each round's plan, before any `draft`, and whether or not it orders anything of this drafter."""
        return None

    def score_unused(self) -> Sequence[DraftOutcome]:
        """After a commit: how guesses that were offered and not ordered would have fared."""
        return ()
