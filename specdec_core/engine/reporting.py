"""Builds a finished round's updates for the callers, and its measurement for the controller."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from specdec_core.control.interface import Measurement, Outcome
from specdec_core.engine.drafting import Proposal
from specdec_core.engine.sequence import LiveSequence
from specdec_core.engine.verify import Slot
from specdec_core.errors import SpecdecError
from specdec_core.request import RoundRecord, SequenceUpdate
from specdec_core.sampling.acceptance import num_agreeing


@dataclass(frozen=True, slots=True)
class SequenceFailure:
    """A sequence has ended without finishing."""

    sequence_id: str
    error: SpecdecError


@dataclass(slots=True)
class UnreportedRound:
    """A round whose tokens are committed, with the slots that have yet to get their update."""

    proposal: Proposal
    record: RoundRecord  # shared by all sequences that had no order
    slots: list[Slot] = field(default_factory=list)
    _records: dict[tuple, RoundRecord] = field(default_factory=dict)  # a batch has few that differ

    def update(self, slot: Slot) -> SequenceUpdate:
        sequence = slot.sequence
        result = SequenceUpdate(
            sequence_id=sequence.id,
            token_ids=tuple(slot.token_ids),
            logprobs=None if sequence.request.num_logprobs is None else tuple(slot.logprobs),
            finish_reason=sequence.finish_reason,
            round=self._record(slot) if slot.is_decoding else None,
        )
        if sequence.has_reported:
            return result
        return replace(
            result,
            num_cached_tokens=sequence.num_cached_tokens,
            prompt_logprobs=tuple(sequence.prompt_logprobs) if sequence.scores_prompt else None,
            queue_s=sequence.admitted_s - sequence.created_s,
            prefill_s=monotonic() - sequence.admitted_s,
        )

    def _record(self, slot: Slot) -> RoundRecord:
        proposal, name = self.proposal, slot.sequence.id
        if (order := proposal.plan.orders.get(name)) is None:
            return self.record
        num_checked, is_prediction = _num_checked(slot), proposal.candidates[name].offers[order.drafter].is_prediction
        if (key := (order.drafter, num_checked, slot.num_accepted, is_prediction)) not in self._records:
            timing = proposal.timings.get(order.drafter)
            self._records[key] = RoundRecord(
                drafter=order.drafter if num_checked else None,
                num_drafted=num_checked,
                num_accepted=slot.num_accepted,
                draft_s=timing.draft_s if timing else 0.0,
                link_s=timing.link_s if timing else 0.0,
                verify_s=self.record.verify_s,
                is_probe=proposal.plan.is_probe,
                is_prediction=is_prediction,
            )
        return self._records[key]


def progress(sequence: LiveSequence) -> SequenceUpdate:
    num_read = min(sequence.num_computed_tokens, len(sequence.request.prompt_ids))
    return SequenceUpdate(sequence_id=sequence.id, num_prefilled_tokens=num_read)


def measurement(slots: Sequence[Slot], proposal: Proposal, unused: Sequence[Outcome], verify_s: float) -> Measurement:
    return Measurement(
        width=sum([slot.width for slot in slots]),
        num_sequences=len(slots),
        num_prefill_tokens=sum([slot.width for slot in slots if not slot.is_decoding]),
        num_attended=sum([slot.width * (2 * slot.start + slot.width + 1) for slot in slots]) // 2,
        verify_s=verify_s,
        drafted=[(len(slot.guesses), slot.num_accepted) for slot in slots if slot.guesses],
        timings=list(proposal.timings.values()),
        outcomes=[*[_outcome(slot, proposal) for slot in slots if slot.sequence.id in proposal.drafts], *unused],
    )


def _num_checked(slot: Slot) -> int:
    """The guesses that count. Those after a stop token lie past the end of the request, and are not rejections."""
    if not slot.sequence.finish_reason or slot.leaf or slot.num_accepted == len(slot.guesses):
        return len(slot.guesses)
    return slot.num_accepted + (slot.guesses[slot.num_accepted] != slot.token_ids[-1])


def _outcome(slot: Slot, proposal: Proposal) -> Outcome:
    """Scores the draft as it was before trimming: the target's own token checks one more guess for free."""
    sequence_id = slot.sequence.id
    draft = proposal.drafts[sequence_id]
    offer = proposal.candidates[sequence_id].offers[draft.drafter]
    num_right = num_agreeing(draft.token_ids, slot.token_ids)
    has_second = num_right < min(len(draft.second_ids), len(slot.token_ids)) and draft.second_confidences[num_right] > 0
    return Outcome(
        sequence_id=sequence_id,
        drafter=draft.drafter,
        num_checked=max(_num_checked(slot), min(len(draft.token_ids), len(slot.token_ids))),
        num_accepted=num_right,
        confidences=draft.confidences,
        second_confidence=draft.second_confidences[num_right] if has_second else None,
        is_second_right=has_second and draft.second_ids[num_right] == slot.token_ids[num_right],
        match_length=offer.match_length,
        is_prediction=offer.is_prediction,
    )
