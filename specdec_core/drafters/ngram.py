"""Guesses that the text will go on as it did the last time that its latest tokens appeared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

from specdec_core.control.interface import DraftTiming, DraftTokens, Offer, Order, Outcome
from specdec_core.drafters.interface import Drafted, Drafter, SequenceView
from specdec_core.sampling.acceptance import num_agreeing

# Longest first. A single token matches nearly everywhere and predicts little.
NGRAM_SIZES = (6, 3, 2)
# Measuring a match without a cap would take longer the longer a text repeats itself.
MAX_MATCH_LENGTH = 16
# An unused guess is followed this far, so that a long repeat still reports before it ends.
UNUSED_DEPTH = 8


@dataclass(frozen=True, slots=True)
class Match:
    position: int  # of the first token to guess
    source: int  # of the token that followed the earlier occurrence
    length: int


class Lookup:
    """Where each n-gram of one growing sequence last ended."""

    def __init__(self, token_ids: list[int]) -> None:
        self.token_ids = token_ids
        self._ends: dict[int, int] = {}  # by hash: `match` compares the tokens, so a collision is harmless
        self._next_end = 1

    def match(self) -> Match | None:
        length = len(self.token_ids)
        for end in range(self._next_end, length):
            self._ends.update(dict.fromkeys(self._keys(end), end))
        self._next_end = length
        for key in self._keys(length):
            if source := self._ends.get(key):
                return Match(length, source, self._match_length(source))
        return None

    def continuation(self, match: Match, depth: int) -> list[int]:
        """A copy that reaches the end of the text goes on from its own start, as a loop in the text would."""
        period = match.position - match.source
        return [self.token_ids[match.source + index % period] for index in range(depth)]

    def _keys(self, end: int) -> list[int]:
        return [hash(tuple(self.token_ids[end - size : end])) for size in NGRAM_SIZES if size <= end]

    def _match_length(self, source: int) -> int:
        limit = min(MAX_MATCH_LENGTH, source)
        return next((n for n in range(limit) if self.token_ids[source - 1 - n] != self.token_ids[-1 - n]), limit)


class NgramDrafter(Drafter):
    name = "ngram"

    def __init__(self) -> None:
        self._lookups: dict[str, Lookup] = {}
        self._offered: dict[str, Match] = {}
        self._unused: dict[str, Match] = {}  # offers not taken up, until the committed text settles them

    def open(self, sequence: SequenceView) -> None:
        self._lookups[sequence.request.sequence_id] = Lookup(sequence.token_ids)

    def offer(self, sequence_id: str, max_depth: int) -> Offer | None:
        match = self._lookups[sequence_id].match()
        if match is None:
            return None
        self._offered[sequence_id] = match
        self._unused.setdefault(sequence_id, match)
        return Offer(max_depth=max_depth, match_length=match.length)

    def draft(self, orders: Mapping[str, Order], deadline_s: float) -> Drafted:
        started = perf_counter()
        drafts = {}
        for sequence_id, order in orders.items():
            token_ids = self._lookups[sequence_id].continuation(self._offered[sequence_id], order.depth)
            drafts[sequence_id] = DraftTokens(drafter=self.name, token_ids=token_ids)
            self._unused.pop(sequence_id, None)
        elapsed_s = perf_counter() - started
        return Drafted(
            drafts, DraftTiming(drafter=self.name, num_sequences=len(orders), num_steps=1, draft_s=elapsed_s)
        )

    def score_unused(self) -> Sequence[Outcome]:
        outcomes = [outcome for item in self._unused.items() if (outcome := self._score(*item))]
        for outcome in outcomes:
            del self._unused[outcome.sequence_id]
        return outcomes

    def close(self, sequence_id: str) -> None:
        for table in (self._lookups, self._offered, self._unused):
            table.pop(sequence_id, None)

    def _score(self, sequence_id: str, match: Match) -> Outcome | None:
        lookup = self._lookups[sequence_id]
        committed = lookup.token_ids[match.position : match.position + UNUSED_DEPTH]
        num_right = num_agreeing(lookup.continuation(match, len(committed)), committed)
        if num_right == len(committed) < UNUSED_DEPTH:
            return None
        return Outcome(
            sequence_id=sequence_id,
            drafter=self.name,
            num_checked=min(num_right + 1, UNUSED_DEPTH),
            num_accepted=num_right,
            match_length=match.length,
            was_verified=False,
        )
