"""Three places to find a sequence's latest tokens in: its own text, its request's prediction, and earlier requests."""

from array import array
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

# Measuring a match without a cap would take longer the longer a text repeats itself.
MAX_MATCH_LENGTH = 16


class Match(NamedTuple):
    """`text[start:stop]` followed the last `length` tokens."""

    length: int
    text: Sequence[int]
    start: int
    stop: int
    loops: bool = False  # it ends where the guesses begin, so it goes on from its own start
    is_prediction: bool = False

    def limit(self, depth: int) -> int:
        return depth if self.loops else min(depth, self.stop - self.start)

    def guess(self, depth: int) -> list[int]:
        period = self.stop - self.start
        return [self.text[self.start + index % period] for index in range(self.limit(depth))]


def match_length(token_ids: Sequence[int], text: Sequence[int], end: int) -> int:
    """How many of the last `token_ids` stand before `text[end]`."""
    limit = min(MAX_MATCH_LENGTH, end, len(token_ids))
    for length in range(limit):
        if text[end - 1 - length] != token_ids[-1 - length]:
            return length
    return limit


class NgramIndex:
    """A hash table of where each n-gram of a fixed text last ended, built with array operations."""

    MULTIPLIER = 0x9E3779B97F4A7C15
    SLOTS_PER_NGRAM = 4  # an n-gram that loses its slot to another is not found, but one of another size may be

    def __init__(self, token_ids: Sequence[int], sizes: Collection[int]) -> None:
        self.token_ids = array("i", token_ids)
        self._ends = array("i", [0]) * (self.SLOTS_PER_NGRAM * len(sizes) * max(len(token_ids), 64))
        ids = np.frombuffer(self.token_ids, np.int32).astype(np.uint64) + np.uint64(1)
        hashes = np.zeros(len(ids), np.uint64)  # `hashes[i]` is of the `size` tokens before `token_ids[size + i]`
        for size in range(1, min(max(sizes) + 1, len(ids))):
            hashes = (hashes[1:] + ids[:-size]) * np.uint64(self.MULTIPLIER)
            if size in sizes:
                slots = (hashes >> np.uint64(32)) % np.uint64(len(self._ends))
                np.frombuffer(self._ends, np.int32)[slots] = np.arange(size, len(ids))

    @classmethod
    def suffix_hashes(cls, token_ids: Sequence[int], sizes: Collection[int]) -> dict[int, int]:
        """The hashes of the n-grams that end `token_ids`, by their size."""
        hashes, hashed = {}, 0
        for size, token in enumerate(token_ids[: -max(sizes) - 1 : -1], 1):
            hashed = (hashed + token + 1) * cls.MULTIPLIER % 2**64
            if size in sizes:
                hashes[size] = hashed >> 32
        return hashes

    def end(self, hashed: int) -> int:
        """Where an n-gram with this hash may have ended, or 0. The caller compares the tokens."""
        return self._ends[hashed % len(self._ends)]


class OwnText:
    """Finds where the latest n-gram of one growing sequence last appeared in it."""

    SIZES = (6, 3, 2)  # longest first. A single token matches nearly everywhere and predicts little
    MIN_INDEXED = 256  # a longer start goes into an `NgramIndex`, which is quicker to build than a dict

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._start: NgramIndex | None = None
        self._ends: dict[tuple[int, ...], int] = {}  # of the n-grams after the start
        self._next_end = 1

    def match(self) -> Match | None:
        token_ids, length = self._token_ids, len(self._token_ids)
        if self._next_end == 1 and length >= self.MIN_INDEXED:
            self._start, self._next_end = NgramIndex(token_ids, self.SIZES), length
        for end in range(self._next_end, length):
            latest = tuple(token_ids[max(end - self.SIZES[0], 0) : end])
            for size in self.SIZES:
                self._ends[latest[-size:]] = end
        self._next_end = length
        latest = tuple(token_ids[-self.SIZES[0] :])
        hashes = NgramIndex.suffix_hashes(latest, self.SIZES) if self._start else {}
        for size in self.SIZES:
            end = self._ends.get(latest[-size:]) or (self._start.end(hashes[size]) if self._start else 0)
            if end and (matched := match_length(token_ids, token_ids, end)) >= size:
                return Match(matched, token_ids, end, length, loops=True)
        return None


class Prediction:
    """Follows the output through the text that the caller expects, and finds the place again after an edit."""

    CONTEXT = 48  # tokens compared to tell similar lines apart
    SURE_LENGTH = 8  # a run this long shows where in the prediction the output has got to
    NEARBY = 24  # one matching token means something only this soon after that place

    def __init__(self, token_ids: list[int], num_prompt_tokens: int, prediction_ids: Sequence[int]) -> None:
        self._token_ids = token_ids
        self._output_start = self._num_followed = num_prompt_tokens
        self._ids = prediction_ids
        self._array = np.array(prediction_ids)
        self._next: int | None = 0  # the token that is expected next; None while the place is lost
        self._run_length = 0
        self._last_sure = 0

    def match(self) -> Match | None:
        for token in self._token_ids[self._num_followed :]:
            if self._next is None or self._next == len(self._ids) or self._ids[self._next] != token:
                self._next = None
                break
            self._next, self._run_length = self._next + 1, self._run_length + 1
            if self._run_length >= self.SURE_LENGTH:
                self._last_sure = self._next
        self._num_followed = len(self._token_ids)
        if self._next is None:
            self._find_place()
        if self._next is None or self._next == len(self._ids):
            return None
        return Match(min(self._run_length, MAX_MATCH_LENGTH), self._ids, self._next, len(self._ids), is_prediction=True)

    def _find_place(self) -> None:
        """Of the longest matches, the first from the last sure place on: an edit seldom moves backwards."""
        output = self._token_ids[max(self._output_start, len(self._token_ids) - self.CONTEXT) :]
        ends, length = np.flatnonzero(self._array[:-1] == output[-1]) + 1, 1
        while length < len(output):
            longer = ends[ends > length]
            longer = longer[self._array[longer - 1 - length] == output[-1 - length]]
            if not len(longer):
                break
            ends, length = longer, length + 1
        if len(ends):
            end = int(ends[min(int(np.searchsorted(ends, self._last_sure)), len(ends) - 1)])
            if length > 1 or 0 <= end - self._last_sure <= self.NEARBY:
                self._next, self._run_length = end, length


class History:
    """The latest finished sequences of each scope, within one budget of tokens.

    Scopes share no table, and the oldest sequence goes first. So what one scope finds never depends on which tokens
    another has stored.
    """

    SIZES = (4, 8)  # in this much text, shorter ones match by chance
    MAX_TEXTS = 16  # for each scope. Every round looks in each of them
    MIN_TOKENS = 64  # a text counts as at least this long, which bounds the number of scopes

    def __init__(self, num_tokens: int = 1 << 19) -> None:
        """Takes 36 bytes for each token that it holds."""
        self._max_length = num_tokens // 4
        self._room = num_tokens
        self._texts: dict[Hashable, list[NgramIndex]] = {}  # by scope, oldest first
        self._scopes: dict[NgramIndex, Hashable] = {}  # oldest first

    def add(self, scope: Hashable, token_ids: Sequence[int]) -> None:
        text = NgramIndex(token_ids[-self._max_length :], self.SIZES)
        self._scopes[text] = scope
        self._room -= self._size(text)
        texts = self._texts.setdefault(scope, [])
        texts.append(text)
        if len(texts) > self.MAX_TEXTS:
            self._remove(texts[0])
        while self._room < 0:
            self._remove(next(iter(self._scopes)))

    def match(self, scope: Hashable, token_ids: Sequence[int]) -> Match | None:
        """The longest match in the scope, and of equal ones the latest."""
        best, hashes = None, NgramIndex.suffix_hashes(token_ids, self.SIZES).values()
        for text in self._texts.get(scope, ()):
            for end in filter(None, map(text.end, hashes)):
                length = match_length(token_ids, text.token_ids, end)
                if length >= (best.length if best else min(self.SIZES)):
                    best = Match(length, text.token_ids, end, len(text.token_ids))
        return best

    def _remove(self, text: NgramIndex) -> None:
        scope = self._scopes.pop(text)
        self._room += self._size(text)
        self._texts[scope].remove(text)
        if not self._texts[scope]:
            del self._texts[scope]

    def _size(self, text: NgramIndex) -> int:
        return max(len(text.token_ids), self.MIN_TOKENS)
