"""Whether a round should wait for guesses that are on their way, or go on with those it has."""

from collections.abc import Sequence
from dataclasses import dataclass

# How often a draft that pays at all has the target's token as its best choice, and as any of its choices.
BEST_CHOICE_CHANCE = 0.75
ANY_CHOICE_CHANCE = 0.85
NUM_STEPS_WEIGHED = 4  # the first guess alone seldom repays a round trip, where it and the next few may


@dataclass(frozen=True, slots=True)
class Arrival:
    """One way in which a sequence's next guess may come. Another then follows with each step of the draft."""

    after_s: float
    chance: float


@dataclass(frozen=True, slots=True)
class Prospect:
    """A sequence that has fewer guesses than it could use."""

    arrivals: Sequence[Arrival]
    belief: float  # that all the guesses it has are right
    num_wanted: int
    min_confidence: float  # what a guess must be worth to repay its width

    def gain(self, wait_s: float, step_s: float) -> float:
        """The tokens that this wait is expected to add to the round."""
        return max(
            (each.chance * self._worth(1 + round((wait_s - each.after_s) / step_s)) for each in self.arrivals),
            default=0.0,
        )

    def _worth(self, num_guesses: int) -> float:
        depths = range(1, min(num_guesses, self.num_wanted) + 1)
        return sum(max(0.0, self.belief * BEST_CHOICE_CHANCE**depth - self.min_confidence) for depth in depths)


def is_worth_waiting(prospects: Sequence[Prospect], step_s: float, tokens_per_s: float) -> bool:
    """Whether any wait gains more tokens than the whole batch would make in that time."""
    firsts_s = {arrival.after_s for prospect in prospects for arrival in prospect.arrivals}
    waits_s = (first_s + num_steps * step_s for first_s in firsts_s for num_steps in range(NUM_STEPS_WEIGHED))
    return any(sum(each.gain(wait_s, step_s) for each in prospects) > wait_s * tokens_per_s for wait_s in waits_s)
