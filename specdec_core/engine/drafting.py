"""Runs a target's drafters: opens them for each sequence, collects offers and drafts, and contains their failures."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from specdec_core.control.controller import DepthController
from specdec_core.control.interface import Candidate, DraftOutcome, DraftTiming, DraftTokens, Offer, Plan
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
    def __init__(self, drafters: Iterable[Drafter], controller: DepthController, *, takes_leaves: bool) -> None:
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self._controller = controller
        self._takes_leaves = takes_leaves
        self._enabled: set[DrafterName] = set(self.drafters)
        self._opened: dict[str, list[Drafter]] = {}  # by sequence id
        self._warned_of: set[DrafterName] = set()

    def enable(self, names: tuple[DrafterName, ...] | None) -> None:
        self._warn_of_missing_head(names)
        self._enabled = set(self.drafters if names is None else names)

    def open(self, sequence: LiveSequence, num_sequences: int) -> None:
        """Open the drafters that a sequence may use. `num_sequences` is the size that the batch is about to have."""
        request = sequence.request
        self._warn_of_missing_head(request.drafters)
        self._opened[sequence.id] = []
        if request.depth == 0 or sequence.num_remaining <= 2:  # the first and the last token are never guessed
            return
        if sequence.num_failed_rounds > 1:  # its guesses may be the cause, and would go on failing others' rounds
            return
        for name, drafter in self.drafters.items():
            if request.drafters is None or name in request.drafters:
                with self._guarded(drafter, [sequence.id]):
                    drafter.open(sequence)
                    self._opened[sequence.id].append(drafter)
                    if name in self._enabled and drafter.is_remote:
                        self._start_prefill(drafter, sequence, num_sequences)

    def reusable_length(self, sequence: LiveSequence, length: int) -> int:
        request = sequence.request
        for name, drafter in self.drafters.items():
            if request.depth != 0 and name in self._enabled and name in (request.drafters or self.drafters):
                length = drafter.reusable_length(sequence, length)
        return length

    def close(self, sequence: LiveSequence) -> None:
        for drafter in self._opened.pop(sequence.id):
            with self._guarded(drafter, ()):
                drafter.close(sequence.id)

    def candidates(self, now_s: float, sequences: Sequence[LiveSequence]) -> list[Candidate]:
        """The sequences with their offers, or none if the round is plain, which saves asking for offers."""
        callers = {sequence.request.caller for sequence in sequences if sequence.request.depth is None}
        wants_offers = bool(callers) and self._controller.wants_offers(now_s, len(sequences), callers)
        if not (wants_offers or any(sequence.request.depth for sequence in sequences)):
            return []
        return [each.candidate(self._offers(each) if wants_offers or each.request.depth else {}) for each in sequences]

    def draft(self, plan: Plan, candidates: Iterable[Candidate]) -> Proposal:
        proposal = Proposal(plan, {candidate.sequence_id: candidate for candidate in candidates})
        for name, drafter in self.drafters.items():
            if drafter.is_remote:
                with self._guarded(drafter, plan.ahead):
                    drafter.follow(plan)
            if orders := {sequence_id: order for sequence_id, order in plan.orders.items() if order.drafter == name}:
                with self._guarded(drafter, orders):
                    drafted = drafter.draft(orders, plan.deadline_s)
                    proposal.drafts |= drafted.drafts
                    proposal.timings[name] = drafted.timing
        if not self._takes_leaves:
            for draft in proposal.drafts.values():
                draft.second_ids, draft.second_confidences = (), ()
        return proposal

    def wants_hidden(self, sequences: Iterable[LiveSequence]) -> bool:
        readers = [drafter for drafter in self.drafters.values() if drafter.reads_hidden]
        return any(drafter in self._opened[sequence.id] for drafter in readers for sequence in sequences)

    def read_hidden(self, sequence: LiveSequence, start: int, hidden: torch.Tensor) -> None:
        for drafter in list(self._opened[sequence.id]):
            if drafter.reads_hidden:
                with self._guarded(drafter, [sequence.id]):
                    drafter.read_hidden(sequence.id, start, hidden)

    def score_unused(self) -> list[DraftOutcome]:
        return [outcome for drafter in self.drafters.values() for outcome in drafter.score_unused()]

    def _start_prefill(self, drafter: Drafter, sequence: LiveSequence, num_sequences: int) -> None:
        if not (offer := drafter.offer(sequence.id, 1)):
            return
        candidate = sequence.candidate({drafter.name: offer})
        if sequence.request.depth or self._controller.should_prefill(candidate, drafter.name, num_sequences):
            drafter.prefill(sequence.id)
        elif sequence.num_computed_tokens:  # the target had a prefix in its cache, and so may the drafter
            offer.num_behind = sequence.num_pending_tokens - 1
            if self._controller.should_prefill(candidate, drafter.name, num_sequences):
                drafter.prefill(sequence.id, only_cached=True)

    def _offers(self, sequence: LiveSequence) -> dict[DrafterName, Offer]:
        offers = {}
        max_depth = sequence.num_remaining - 1  # a round commits one token more than it accepts
        for drafter in self._opened[sequence.id]:
            if max_depth and drafter.name in self._enabled and (offer := drafter.offer(sequence.id, max_depth)):
                offers[drafter.name] = offer
        return offers

    @contextlib.contextmanager
    def _guarded(self, drafter: Drafter, sequence_ids: Iterable[str]) -> Iterator[None]:
        """Catch a drafter's failure, and go on without it for these sequences."""
        try:
            yield
        except Exception:
            logger.exception("The %s drafter failed; its sequences go on without it", drafter.name)
            for sequence_id in sequence_ids:
                if drafter in self._opened[sequence_id]:
                    self._opened[sequence_id].remove(drafter)
                    with self._guarded(drafter, ()):
                        drafter.close(sequence_id)

    def _warn_of_missing_head(self, names: tuple[DrafterName, ...] | None) -> None:
        for name in {*(names or ())} - {"model", "ngram", *self.drafters, *self._warned_of}:
            self._warned_of.add(name)
            what = "MTP head" if name == "mtp" else "head"
            logger.warning(
                "The %s drafter was asked for, but the target has no usable %s; going on without it", name, what
            )
