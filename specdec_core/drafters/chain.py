"""A straight run of guesses for one sequence, as the draft model and the heads build it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TypeVar

import torch

from specdec_core.sampling.sampler import Query, Sampling
from specdec_core.sampling.state import SamplingState


@dataclass(slots=True)
class Chain:
    """One sequence's order, and its guesses so far."""

    runner_id: str  # the sequence's id in the runner
    sampling: SamplingState
    depth: int
    min_confidence: float
    belief: float = 1.0  # the product of the confidences: its own chance that all the guesses are right
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    second_ids: list[int] = field(default_factory=list)
    second_confidences: list[float] = field(default_factory=list)

    def add(self, token_id: int, confidence: float, second_id: int, second_confidence: float) -> bool:
        """Append a guess, and say whether to draft another."""
        self.token_ids.append(token_id)
        self.confidences.append(confidence)
        self.second_ids.append(second_id)
        self.second_confidences.append(second_confidence)
        self.belief *= confidence
        is_wanted = len(self.token_ids) < self.depth and self.belief >= self.min_confidence
        return is_wanted and token_id not in self.sampling.options.stop_token_ids

    def columns(self) -> dict[str, list]:
        """The fields that `DraftTokens` and the link's `Guess` have in common."""
        return {name: getattr(self, name) for name in ("token_ids", "confidences", "second_ids", "second_confidences")}


AnyChain = TypeVar("AnyChain", bound=Chain)


def add_guesses(logits: torch.Tensor, chains: Sequence[AnyChain]) -> list[AnyChain]:
    """Pick each chain's next guess from its row of logits, and return the chains that go on."""
    token_ids, confidences = Sampling(logits, [Query(chain.sampling, chain.token_ids) for chain in chains], 2).wait()
    go_on = map(Chain.add, chains, token_ids[::2], confidences[::2], token_ids[1::2], confidences[1::2])
    return list(compress(chains, go_on))
