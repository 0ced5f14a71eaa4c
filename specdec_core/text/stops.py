"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Passes text through up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._held = ""
        self.match: str | None = None

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        if not self._held and self._first_chars.isdisjoint(piece):
            return piece
        text = self._held + piece
        if may_stop and (matches := self._matches(text)):
            self._held, (start, self.match) = "", min(matches)
            return text[:start]
        cut = len(text) - max(_partial_match_length(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _matches(self, text: str) -> list[tuple[int, str]]:
        """Only a match that ends in the new piece counts: an older one came when stopping was not allowed."""
        found = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        return [(start, stop) for start, stop in found if start >= 0]


def _partial_match_length(text: str, stop: str) -> int:
    """The length of the longest end of `text` that could still grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) - start if start >= 0 else 0
