"""The accept rule. Every committed token is the target's own pick: guesses only decide how many picks are valid."""

from collections.abc import Container, Sequence


def num_agreeing(guesses: Sequence[int], token_ids: Sequence[int]) -> int:
    """The length of the common prefix."""
    for index, (guess, token) in enumerate(zip(guesses, token_ids, strict=False)):
        if guess != token:
            return index
    return min(len(guesses), len(token_ids))


def accept(guesses: Sequence[int], picks: Sequence[int], stop_ids: Container[int]) -> Sequence[int]:
    """The tokens to commit, given that `picks[i]` is what the target chose after `guesses[:i]`."""
    if not guesses:
        return picks
    valid = picks[: num_agreeing(guesses, picks) + 1]
    return next((valid[: index + 1] for index, token in enumerate(valid) if token in stop_ids), valid)
