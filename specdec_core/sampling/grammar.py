"""Which tokens a grammar allows, at the committed position and after each guess."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from specdec_core.errors import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammar:
    """One sequence's place in its grammar. End tokens are allowed where the text is complete, and move nothing."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int, end_ids: frozenset[int]) -> None:
        self._start = matcher.deep_copy()
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._committed: list[int] = []

    def commit(self, token_ids: Sequence[int]) -> None:
        text_ids = [token for token in token_ids if token not in self._end_ids]
        self._committed += text_ids
        if not self._matcher.consume_tokens(text_ids):
            raise InvalidRequest("the output cannot be continued within the grammar", "response_format")

    def allowed(self, guesses: Sequence[int], num_rows: int) -> np.ndarray:
        """bool [num_rows, vocab_size], for the last `num_rows` of the positions up to the one after the guesses.

        Rows after a forbidden guess allow everything: that guess is rejected, so they are never used.
        """
        rows = np.ones((num_rows, self._vocab_size), dtype=bool)
        first = len(guesses) + 1 - num_rows
        num_consumed = 0
        for index in range(len(guesses) + 1):
            if index and guesses[index - 1] not in self._end_ids:
                if not self._matcher.try_consume_tokens([guesses[index - 1]]):
                    break
                num_consumed += 1
            if index >= first:
                rows[index - first] = self._mask()
        self._roll_back(num_consumed)
        return rows

    def _mask(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        if self._matcher.is_error():
            # The mask now holds only the end token, which would pass off a cut text as a whole one. With no mask,
            # a token that breaks the grammar makes `commit` report the failure.
            return ~np.isin(np.arange(self._vocab_size), list(self._end_ids))
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def _roll_back(self, num_tokens: int) -> None:
        # A guess can run the parser into one of its limits, and a matcher never leaves its error state.
        if num_tokens and not self._matcher.rollback(num_tokens):
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._committed)


class GrammarCompiler:
    """Compiles grammars for one model. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = sorted(end_ids)

    def compile(self, source: str) -> Grammar:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary, source, log_level=0)
        if matcher.is_error():
            raise InvalidRequest(matcher.get_error().strip().partition("\n")[0], "response_format")
        return Grammar(matcher, self._vocab_size, frozenset(self._vocabulary.eos_tokens))

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        backend = self._tokenizer.backend_tokenizer
        num_tokens = max(self._vocab_size, backend.get_vocab_size())
        return LLTokenizer(backend.to_str(), n_vocab=num_tokens, eos_token=self._end_ids or None)
