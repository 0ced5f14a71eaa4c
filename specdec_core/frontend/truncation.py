"""Drops the oldest turns of a conversation that is too long for the context, for `truncation: "auto"`."""

from bisect import bisect_left
from collections.abc import Callable

from specdec_core.frontend.conversation import MessageFields

Messages = list[MessageFields]


def drop_oldest_turns(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """The longest end of the conversation that fits, or if none does, the shortest.

    The leading system messages stay, a result stays with its call, and what is kept starts with a user's message.
    """
    if fits(messages):
        return messages
    num_leading = next((i for i, each in enumerate(messages) if each["role"] not in ("system", "developer")), 0)
    starts = [i for i in range(num_leading, len(messages)) if messages[i]["role"] in ("user", "assistant")]

    def kept_from(start: int) -> Messages:
        asked = [each for each in messages[num_leading : start + 1] if each["role"] == "user"]
        question = asked[-1:] if messages[start]["role"] != "user" else []
        return messages[:num_leading] + question + messages[start:]

    if not starts:
        return messages
    first_fit = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(kept_from(start)))
    return kept_from(starts[first_fit])
