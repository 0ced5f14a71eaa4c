"""The data that passes between the round loop and the depth controller: offers in, orders out, measurements back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from specdec_core.settings import Ahead, DrafterName


@dataclass(kw_only=True, slots=True)
class Offer:
    """What one drafter can do for one sequence in this round."""

    max_depth: int  # at least 1, and within the request's length limit and both contexts
    num_behind: int = 0  # committed tokens that the drafter has yet to compute, beyond the last
    match_length: int = 0  # n-gram lookup only: how many tokens of the suffix matched
    is_prediction: bool = False  # n-gram lookup only: the match lies in the request's `prediction`


@dataclass(kw_only=True, slots=True)
class Candidate:
    """A sequence as the controller sees it, with what could be drafted for it."""

    sequence_id: str
    context_length: int
    num_remaining: int  # tokens up to its length limit
    offers: Mapping[DrafterName, Offer]  # from the drafters that are up and that the request allows
    fixed_depth: int | None = None  # set by the request, as is the next
    ahead: Ahead | None = None
    caller: str = ""
    can_stop: bool = True  # before its limit
    num_prompt_tokens: int = 0
    num_prefill_tokens: int = 0  # those of the prompt that the target did not find in its cache
    num_generated: int = 0


@dataclass(kw_only=True, slots=True)
class Order:
    """What to draft for one sequence."""

    drafter: DrafterName
    depth: int  # at least 1
    usual_depth: int = 0  # for a drafter that cannot read its confidences between steps; 0: `depth`
    min_confidence: float = 0.0  # take no further step once the product of confidences is under this
    is_optional: bool = False  # the draft runs ahead, and after a miss a plain round may beat the wait


@dataclass(frozen=True, kw_only=True, slots=True)
class Lookahead:
    """How far the draft runs ahead of one sequence."""

    num_tokens: int  # past the last commit
    num_branches: int  # rows in each step of the draft


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """What to draft in one round, for the whole batch."""

    orders: Mapping[str, Order]  # by sequence id; a sequence without one decodes plain
    deadline_s: float = 0.0  # how long to wait for the remote draft
    is_probe: bool = False
    ahead: Mapping[str, Lookahead] = field(default_factory=dict)  # with an order or not; the others take turns
    share: float = 1.0  # this target's, of a draft that several use
    tokens_per_s: float = 0.0  # of the whole batch, which is the price of a second's wait


@dataclass(kw_only=True, slots=True)
class DraftTokens:
    drafter: DrafterName
    token_ids: Sequence[int]
    confidences: Sequence[float] = ()  # the drafter's own belief in each token; n-gram lookup has none
    second_ids: Sequence[int] = ()  # its second choice for each token, or none at all
    second_confidences: Sequence[float] = ()  # 0 where there is no second choice


@dataclass(slots=True)
class Cut:
    """The part of a draft that the target verifies. A leaf is a second choice, verified beside the first."""

    depth: int
    leaves: tuple[int, ...] = ()  # positions under `depth` whose second choice is verified too, for one token of width


@dataclass(frozen=True, kw_only=True, slots=True)
class DraftTiming:
    """One call to one drafter, for all its sequences."""

    drafter: DrafterName
    num_sequences: int
    num_steps: int  # forwards, the first of which also computes the tokens it was behind
    num_caught_up: int = 0  # those tokens, over all sequences
    guesses_per_step: int = 1  # more for a head that guesses a whole block in one forward
    draft_s: float  # by the drafter's own clock
    link_s: float = 0.0  # the caller's wait less `draft_s`
    is_late: bool = False  # the deadline passed: `link_s` is the whole wait, and only a lower bound
    num_ahead: int = 0  # sequences that ran ahead. With any, `link_s` is the whole wait and says nothing of the link
    num_hits: int = 0  # those whose guesses were there with no wait


@dataclass(kw_only=True, slots=True)
class DraftOutcome:
    """How many of one sequence's draft tokens were right. Positions past the end of the request are left out.

    If every verified token was accepted, the first that `trim` cut off counts too: the target's own token checks it.
    """

    sequence_id: str
    drafter: DrafterName
    num_checked: int
    num_accepted: int
    confidences: Sequence[float] = ()
    second_confidence: float | None = None  # of the second choice at the first wrong guess, verified or not
    is_second_right: bool = False  # `num_accepted` never counts it
    match_length: int = 0
    is_prediction: bool = False
    was_verified: bool = True  # False: an unused guess, scored for free against what was committed

    @property
    def num_tried(self) -> int:
        """Tokens after the first rejection were built on a wrong prefix, and say nothing of their positions."""
        return min(self.num_accepted + 1, self.num_checked)


@dataclass(frozen=True, kw_only=True, slots=True)
class Measurement:
    """One forward of the target, and the drafting before it."""

    width: int  # every token in the forward, prefill included
    num_sequences: int
    num_prefill_tokens: int = 0
    num_attended: int = 0  # the sum, over the tokens in the forward, of their sequence's length
    verify_s: float  # the forward, sampling and committing
    timings: Sequence[DraftTiming] = ()
    drafted: Sequence[tuple[int, int]] = ()  # the guesses verified and accepted, for each sequence that had any
    outcomes: Sequence[DraftOutcome] = ()
