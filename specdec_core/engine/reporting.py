"""What a round tells its callers and its controller."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic

from specdec_core.control.interface import Measurement, Outcome
from specdec_core.engine.drafting import Proposal
from specdec_core.engine.verify import Slot
from specdec_core.errors import SpecdecError
from specdec_core.request import RoundRecord, SequenceUpdate
from specdec_core.sampling.acceptance import num_agreeing


@dataclass(frozen=True, slots=True)
class Failure:
    """A sequence has ended without finishing."""

    sequence_id: str
    error: SpecdecError


@dataclass(frozen=True, slots=True)
class Commit:
    slot: Slot
    token_ids: Sequence[int]

    @property
    def num_accepted(self) -> int:
        """The last token counts as the target's own, even a stop token that was guessed."""
        return len(self.token_ids) - 1

    @property
    def num_checked(self) -> int:
        """Guesses after a stop token lie past the end of the request, and are not rejections."""
        guesses = self.slot.guesses
        if not self.slot.sequence.finish_reason or self.num_accepted == len(guesses):
            return len(guesses)
        return self.num_accepted + (guesses[self.num_accepted] != self.token_ids[-1])


def update(commit: Commit, proposal: Proposal, verify_s: float) -> SequenceUpdate:
    sequence, picks = commit.slot.sequence, commit.slot.picks
    logprobs = picks.logprobs[: len(commit.token_ids)] if picks and picks.logprobs else []
    result = SequenceUpdate(
        sequence_id=sequence.id,
        token_ids=tuple(commit.token_ids),
        logprobs=None if sequence.request.num_logprobs is None else tuple(logprobs),
        finish_reason=sequence.finish_reason,
        round=_record(commit, proposal, verify_s) if sequence.id in proposal.candidates else None,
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


def measurement(
    slots: Sequence[Slot], commits: Sequence[Commit], proposal: Proposal, unused: Sequence[Outcome], verify_s: float
) -> Measurement:
    outcomes = [_outcome(commit, proposal) for commit in commits if commit.slot.sequence.id in proposal.drafts]
    return Measurement(
        width=sum(len(slot.feed.token_ids) for slot in slots),
        num_sequences=len(slots),
        num_prefill_tokens=sum(
            len(slot.feed.token_ids) for slot in slots if slot.sequence.id not in proposal.candidates
        ),
        num_attended=sum(map(_num_attended, slots)),
        verify_s=verify_s,
        timings=list(proposal.timings.values()),
        outcomes=[*outcomes, *unused],
    )


def _num_attended(slot: Slot) -> int:
    return sum(range(slot.start + 1, slot.start + 1 + len(slot.feed.token_ids)))


def _record(commit: Commit, proposal: Proposal, verify_s: float) -> RoundRecord:
    order = proposal.plan.orders.get(commit.slot.sequence.id)
    timing = proposal.timings.get(order.drafter) if order else None
    return RoundRecord(
        drafter=order.drafter if order and commit.num_checked else None,
        num_drafted=commit.num_checked,
        num_accepted=commit.num_accepted,
        draft_s=timing.draft_s if timing else 0.0,
        link_s=timing.link_s if timing else 0.0,
        verify_s=verify_s,
        is_probe=proposal.plan.is_probe and order is not None,
    )


def _outcome(commit: Commit, proposal: Proposal) -> Outcome:
    """Scores the draft as it was before trimming: the target's own token checks one more guess for free."""
    sequence_id = commit.slot.sequence.id
    draft = proposal.drafts[sequence_id]
    return Outcome(
        sequence_id=sequence_id,
        drafter=draft.drafter,
        num_checked=max(commit.num_checked, min(len(draft.token_ids), len(commit.token_ids))),
        num_accepted=num_agreeing(draft.token_ids, commit.token_ids),
        confidences=draft.confidences,
        match_length=proposal.candidates[sequence_id].offers[draft.drafter].match_length,
    )
