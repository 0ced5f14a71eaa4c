"""Builds a finished round's updates for the callers, and its measurement for the controller."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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


def update(slot: Slot, proposal: Proposal, plain: RoundRecord) -> SequenceUpdate:
    """A sequence's update. `plain` is the round's record for all sequences with no order."""
    sequence = slot.sequence
    result = SequenceUpdate(
        sequence_id=sequence.id,
        token_ids=tuple(slot.token_ids),
        logprobs=None if sequence.request.num_logprobs is None else tuple(slot.logprobs),
        finish_reason=sequence.finish_reason,
        round=_record(slot, proposal, plain) if slot.is_decoding else None,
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


def progress(sequence: LiveSequence) -> SequenceUpdate:
    num_read = min(sequence.num_computed_tokens, len(sequence.request.prompt_ids))
    return SequenceUpdate(sequence_id=sequence.id, num_prefilled_tokens=num_read)


def measurement(slots: Sequence[Slot], proposal: Proposal, unused: Sequence[Outcome], verify_s: float) -> Measurement:
    spans = [(slot.start, slot.width) for slot in slots]
    return Measurement(
        width=sum([width for _, width in spans]),
        num_sequences=len(slots),
        num_prefill_tokens=sum([slot.width for slot in slots if not slot.is_decoding]),
        num_attended=sum([width * (2 * start + width + 1) for start, width in spans]) // 2,
        verify_s=verify_s,
        drafted=[(len(slot.guesses), slot.num_accepted) for slot in slots if slot.guesses],
        timings=list(proposal.timings.values()),
        outcomes=[*(_outcome(slot, proposal) for slot in slots if slot.sequence.id in proposal.drafts), *unused],
    )


def _num_checked(slot: Slot) -> int:
    """The guesses that count. Those after a stop token lie past the end of the request, and are not rejections."""
    if not slot.sequence.finish_reason or slot.leaf or slot.num_accepted == len(slot.guesses):
        return len(slot.guesses)
    return slot.num_accepted + (slot.guesses[slot.num_accepted] != slot.token_ids[-1])


def _record(slot: Slot, proposal: Proposal, plain: RoundRecord) -> RoundRecord:
    order = proposal.plan.orders.get(slot.sequence.id)
    if order is None:
        return plain
    timing = proposal.timings.get(order.drafter)
    num_checked = _num_checked(slot)
    return RoundRecord(
        drafter=order.drafter if num_checked else None,
        num_drafted=num_checked,
        num_accepted=slot.num_accepted,
        draft_s=timing.draft_s if timing else 0.0,
        link_s=timing.link_s if timing else 0.0,
        verify_s=plain.verify_s,
        is_probe=proposal.plan.is_probe,
        is_prediction=proposal.candidates[slot.sequence.id].offers[order.drafter].is_prediction,
    )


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
