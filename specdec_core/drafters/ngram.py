"""Guesses that the text will go on as it did the last time that its latest tokens appeared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

from specdec_core.control.interface import DraftOutcome, DraftTiming, DraftTokens, Offer, Order
from specdec_core.drafters.interface import Drafted, Drafter, SequenceView
from specdec_core.drafters.lookups import MAX_MATCH_LENGTH, History, Match, OwnText, Prediction
from specdec_core.sampling.acceptance import num_agreeing

# An unused guess is followed this far, so that a long repeat still reports before it ends.
UNUSED_DEPTH = 8
# From this length on, a match in the prediction is preferred to a longer one elsewhere: it knows its place.
TRUSTED_PREDICTION_LENGTH = 4


@dataclass(slots=True)
class Lookups:
    """Where one sequence looks for matches."""

    token_ids: list[int]
    own_text: OwnText
    prediction: Prediction | None
    scope: str  # of the earlier requests that it may draw on, and that it joins
    offered: Match | None = None


class NgramDrafter(Drafter):
    """Prompt lookup. With a `history`, it also draws on earlier requests with the same `history_scope`."""

    name = "ngram"

    def __init__(self, history: History | None = None) -> None:
        self._history = history
        self._lookups: dict[str, Lookups] = {}
        # Offers not taken up, until the committed text settles them: the position, the match and its guesses.
        self._unused: dict[str, tuple[int, Match, list[int]]] = {}

    def open(self, sequence: SequenceView) -> None:
        request, token_ids = sequence.request, sequence.token_ids
        self._lookups[request.sequence_id] = Lookups(
            token_ids,
            OwnText(token_ids),
            Prediction(token_ids, len(request.prompt_ids), request.prediction_ids) if request.prediction_ids else None,
            request.history_scope,
        )

    def offer(self, sequence_id: str, max_depth: int) -> Offer | None:
        lookups = self._lookups[sequence_id]
        lookups.offered = match = self._best_match(lookups)
        if match is None:
            return None
        if sequence_id not in self._unused:
            self._unused[sequence_id] = len(lookups.token_ids), match, match.guess(UNUSED_DEPTH)
        return Offer(max_depth=match.limit(max_depth), match_length=match.length, is_prediction=match.is_prediction)

    def draft(self, orders: Mapping[str, Order], deadline_s: float) -> Drafted:
        started = perf_counter()
        drafts = {}
        for sequence_id, order in orders.items():
            match = self._lookups[sequence_id].offered
            assert match, "every order is within an offer"
            drafts[sequence_id] = DraftTokens(drafter=self.name, token_ids=match.guess(order.depth))
            self._unused.pop(sequence_id, None)
        elapsed_s = perf_counter() - started
        return Drafted(
            drafts, DraftTiming(drafter=self.name, num_sequences=len(orders), num_steps=1, draft_s=elapsed_s)
        )

    def score_unused(self) -> Sequence[DraftOutcome]:
        outcomes = [
            outcome for sequence_id, unused in self._unused.items() if (outcome := self._score(sequence_id, *unused))
        ]
        for outcome in outcomes:
            del self._unused[outcome.sequence_id]
        return outcomes

    def close(self, sequence_id: str) -> None:
        self._unused.pop(sequence_id, None)
        if (lookups := self._lookups.pop(sequence_id, None)) and self._history and lookups.scope:
            self._history.add(lookups.scope, lookups.token_ids)

    def _best_match(self, lookups: Lookups) -> Match | None:
        best = lookups.prediction.match() if lookups.prediction else None
        if best and best.length >= TRUSTED_PREDICTION_LENGTH:
            return best
        best = _longer(best, lookups.own_text.match())
        if self._history and lookups.scope and not (best and best.length == MAX_MATCH_LENGTH):
            best = _longer(best, self._history.match(lookups.scope, lookups.token_ids))
        return best

    def _score(self, sequence_id: str, position: int, match: Match, guesses: list[int]) -> DraftOutcome | None:
        committed = self._lookups[sequence_id].token_ids[position : position + len(guesses)]
        num_right = num_agreeing(guesses, committed)
        if num_right == len(committed) < len(guesses):
            return None
        return DraftOutcome(
            sequence_id=sequence_id,
            drafter=self.name,
            num_checked=min(num_right + 1, len(guesses)),
            num_accepted=num_right,
            match_length=match.length,
            is_prediction=match.is_prediction,
            was_verified=False,
        )


def _longer(first: Match | None, second: Match | None) -> Match | None:
    return second if second and (not first or second.length > first.length) else first
