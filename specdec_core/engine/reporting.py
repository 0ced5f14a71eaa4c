"""Builds a finished round's updates for the callers, and its measurement for the controller."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from specdec_core.control.interface import DraftOutcome, Measurement
from specdec_core.engine.drafting import Proposal
from specdec_core.engine.sequence import LiveSequence
from specdec_core.engine.verify import BatchItem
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
    """A round whose tokens are committed, with the items that have yet to get their update."""

    proposal: Proposal
    record: RoundRecord  # shared by all sequences that had no order
    items: list[BatchItem] = field(default_factory=list)
    _records: dict[tuple, RoundRecord] = field(default_factory=dict)  # a batch has few that differ

    def update(self, item: BatchItem) -> SequenceUpdate:
        sequence = item.sequence
        result = SequenceUpdate(
            sequence_id=sequence.id,
            token_ids=tuple(item.token_ids),
            logprobs=None if sequence.request.num_logprobs is None else tuple(item.logprobs),
            finish_reason=sequence.finish_reason,
            round=self._record(item) if item.is_decoding else None,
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

    def _record(self, item: BatchItem) -> RoundRecord:
        proposal, sequence_id = self.proposal, item.sequence.id
        if (order := proposal.plan.orders.get(sequence_id)) is None:
            return self.record
        num_checked = _num_checked(item)
        is_prediction = proposal.candidates[sequence_id].offers[order.drafter].is_prediction
        if (key := (order.drafter, num_checked, item.num_accepted, is_prediction)) not in self._records:
            timing = proposal.timings.get(order.drafter)
            self._records[key] = RoundRecord(
                drafter=order.drafter if num_checked else None,
                num_drafted=num_checked,
                num_accepted=item.num_accepted,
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


def measurement(
    items: Sequence[BatchItem], proposal: Proposal, unused: Sequence[DraftOutcome], verify_s: float
) -> Measurement:
    return Measurement(
        width=sum([item.width for item in items]),
        num_sequences=len(items),
        num_prefill_tokens=sum([item.width for item in items if not item.is_decoding]),
        num_attended=sum([item.width * (2 * item.start + item.width + 1) for item in items]) // 2,
        verify_s=verify_s,
        drafted=[(len(item.guesses), item.num_accepted) for item in items if item.guesses],
        timings=list(proposal.timings.values()),
        outcomes=[*[_outcome(item, proposal) for item in items if item.sequence.id in proposal.drafts], *unused],
    )


def _num_checked(item: BatchItem) -> int:
    """The guesses that count. Those after a stop token lie past the end of the request, and are not rejections."""
    if not item.sequence.finish_reason or item.leaf or item.num_accepted == len(item.guesses):
        return len(item.guesses)
    was_stop_guessed = item.guesses[item.num_accepted] == item.token_ids[-1]
    return item.num_accepted if was_stop_guessed else item.num_accepted + 1


def _outcome(item: BatchItem, proposal: Proposal) -> DraftOutcome:
    """Scores the draft as it was before trimming: the target's own token checks one more guess for free."""
    sequence_id = item.sequence.id
    draft = proposal.drafts[sequence_id]
    offer = proposal.candidates[sequence_id].offers[draft.drafter]
    num_right = num_agreeing(draft.token_ids, item.token_ids)
    has_second = num_right < min(len(draft.second_ids), len(item.token_ids)) and draft.second_confidences[num_right] > 0
    return DraftOutcome(
        sequence_id=sequence_id,
        drafter=draft.drafter,
        num_checked=max(_num_checked(item), min(len(draft.token_ids), len(item.token_ids))),
        num_accepted=num_right,
        confidences=draft.confidences,
        second_confidence=draft.second_confidences[num_right] if has_second else None,
        is_second_right=has_second and draft.second_ids[num_right] == item.token_ids[num_right],
        match_length=offer.match_length,
        is_prediction=offer.is_prediction,
    )
