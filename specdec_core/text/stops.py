"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


def partial_match_length(text: str, mark: str) -> int:
    """The length of the longest end of `text` that could still grow into `mark`."""
    start = text.find(mark[0], max(0, len(text) - len(mark) + 1))
    while start >= 0 and not mark.startswith(text[start:]):
        start = text.find(mark[0], start + 1)
    return len(text) - start if start >= 0 else 0


class StopScanner:
    """Passes text through up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.has_stopped = False

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        text = self._held + piece
        if may_stop and (starts := self._match_starts(text)):
            self._held, self.has_stopped = "", True
            return text[: min(starts)]
        cut = len(text) - max((partial_match_length(text, stop) for stop in self._stops), default=0)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _match_starts(self, text: str) -> list[int]:
        """Only a match that ends in the new piece counts: an older one came when stopping was not allowed."""
        starts = (text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops)
        return [start for start in starts if start >= 0]
