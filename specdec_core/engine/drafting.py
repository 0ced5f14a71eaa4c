"""All of a target's drafters as one: who may draft for which sequence, and what happens when one fails."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from specdec_core.control.interface import Candidate, Controller, DraftTiming, DraftTokens, Offer, Outcome, Plan
from specdec_core.drafters.interface import Drafter
from specdec_core.engine.sequence import LiveSequence
from specdec_core.settings import DrafterName

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Proposal:
    """A round's drafting, before the target has seen it."""

    plan: Plan
    candidates: dict[str, Candidate]
    drafts: dict[str, DraftTokens] = field(default_factory=dict)
    timings: dict[DrafterName, DraftTiming] = field(default_factory=dict)


class Drafting:
    def __init__(self, drafters: Iterable[Drafter], controller: Controller) -> None:
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self._controller = controller
        self._enabled: set[DrafterName] = set(self.drafters)
        self._opened: dict[str, list[Drafter]] = {}  # by sequence id
        self._has_warned_of_mtp = False

    def enable(self, names: tuple[DrafterName, ...] | None) -> None:
        self._warn_of_missing_head(names)
        self._enabled = set(self.drafters if names is None else names)

    def open(self, sequence: LiveSequence, num_sequences: int, num_pending_tokens: int) -> None:
        """`num_sequences` is the size that the batch is about to have. A drafter would prefill the pending tokens."""
        request = sequence.request
        self._warn_of_missing_head(request.drafters)
        self._opened[sequence.id] = []
        if request.depth == 0 or sequence.num_remaining <= 2:  # the first and the last token are never guessed
            return
        for name, drafter in self.drafters.items():
            if request.drafters is None or name in request.drafters:
                with self._guarded(drafter, [sequence.id]):
                    drafter.open(sequence)
                    self._opened[sequence.id].append(drafter)
                    if name in self._enabled and (
                        request.depth
                        or self._controller.should_prefill(
                            name, num_sequences, num_pending_tokens, sequence.num_remaining
                        )
                    ):
                        drafter.prefill(sequence.id)

    def close(self, sequence: LiveSequence) -> None:
        for drafter in self._opened.pop(sequence.id):
            drafter.close(sequence.id)

    def candidate(self, sequence: LiveSequence) -> Candidate:
        offers: dict[DrafterName, Offer] = {}
        max_depth = sequence.num_remaining - 1  # a round commits one token more than it accepts
        for drafter in self._opened[sequence.id] if max_depth else ():
            if drafter.name in self._enabled and (offer := drafter.offer(sequence.id, max_depth)):
                offers[drafter.name] = offer
        return Candidate(
            sequence_id=sequence.id,
            context_length=len(sequence.token_ids),
            num_remaining=sequence.num_remaining,
            offers=offers,
            fixed_depth=sequence.request.depth,
        )

    def draft(self, plan: Plan, candidates: Iterable[Candidate]) -> Proposal:
        proposal = Proposal(plan, {candidate.sequence_id: candidate for candidate in candidates})
        for name, drafter in self.drafters.items():
            if orders := {key: order for key, order in plan.orders.items() if order.drafter == name}:
                with self._guarded(drafter, orders):
                    drafted = drafter.draft(orders, plan.deadline_s)
                    proposal.drafts |= drafted.drafts
                    proposal.timings[name] = drafted.timing
        return proposal

    def wants_hidden(self, sequences: Iterable[LiveSequence]) -> bool:
        return any(drafter.reads_hidden for sequence in sequences for drafter in self._opened[sequence.id])

    def read_hidden(self, sequence: LiveSequence, start: int, hidden: torch.Tensor) -> None:
        for drafter in list(self._opened[sequence.id]):
            if drafter.reads_hidden:
                with self._guarded(drafter, [sequence.id]):
                    drafter.read_hidden(sequence.id, start, hidden)

    def score_unused(self) -> list[Outcome]:
        return [outcome for drafter in self.drafters.values() for outcome in drafter.score_unused()]

    @contextlib.contextmanager
    def _guarded(self, drafter: Drafter, sequence_ids: Iterable[str]) -> Iterator[None]:
        """A drafter that fails loses these sequences, and nothing else happens."""
        try:
            yield
        except Exception:
            logger.exception("The %s drafter failed; its sequences go on without it", drafter.name)
            for sequence_id in sequence_ids:
                if drafter in self._opened[sequence_id]:
                    self._opened[sequence_id].remove(drafter)
                    drafter.close(sequence_id)

    def _warn_of_missing_head(self, names: tuple[DrafterName, ...] | None) -> None:
        if names and "mtp" in names and "mtp" not in self.drafters and not self._has_warned_of_mtp:
            self._has_warned_of_mtp = True
            logger.warning("The mtp drafter was asked for, but the target has no usable MTP head; going on without it")
