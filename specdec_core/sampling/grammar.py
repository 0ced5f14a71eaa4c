"""Token masks from a grammar, at the committed position and after each draft token."""

import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from specdec_core.errors import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CACHED_GRAMMARS = 64
MAX_COMPILING = 8  # more than there may be cores, so that a small grammar does not queue behind large ones
# Earley items at one point: four for each optional property. Masks are computed between two forwards, and one takes
# about 4 ms at 600 such properties and 400 ms at 5,000.
MAX_PARSER_ITEMS = 5000
# The whole batch waits for each mask. A sequence may take this much processor time for one on average, and may be ahead
# of that by the burst. Some grammars, such as /a{1000000}/, take a second for each, and their requests are ended.
MAX_SECONDS_PER_MASK = 0.05
MAX_BURST_SECONDS = 1.0


class Compiled(NamedTuple):
    start: "LLMatcher"
    end_ids: frozenset[int]


class Grammar:
    """One sequence's state in its grammar. End tokens are allowed where the text is complete, and move nothing.

    Until the grammar is compiled it allows everything, as it does if it cannot be compiled.
    """

    def __init__(self, compiled: Future[Compiled], vocab_size: int, on_limit: Callable[[], None]) -> None:
        self._compiled = compiled
        self._matcher: LLMatcher | None = None
        self._vocab_size = vocab_size
        self._end_ids: frozenset[int] = frozenset()
        self._on_limit = on_limit
        self._committed: list[int] = []
        self._seconds_over = 0.0  # a leaky bucket of the time that masks took

    def commit(self, token_ids: Sequence[int]) -> None:
        if self._seconds_over > MAX_BURST_SECONDS:
            limit = f"the limit of {MAX_SECONDS_PER_MASK * 1000:g} ms"
            raise InvalidRequest(f"the grammar takes more than {limit} to check each token", "response_format")
        matcher = self._ready_matcher()
        self._committed += token_ids
        if matcher and not matcher.consume_tokens(self._without_end_ids(token_ids)):
            raise InvalidRequest(
                f"the output cannot be continued within the grammar: {_why(matcher)}", "response_format"
            )

    def allowed(self, guesses: Sequence[int], num_rows: int) -> np.ndarray:
        """bool [num_rows, vocab_size], for the last `num_rows` of the positions up to the one after the guesses.

        Rows after a forbidden guess allow everything: that guess is rejected, so they are never used.
        """
        rows = np.ones((num_rows, self._vocab_size), dtype=bool)
        if not (matcher := self._ready_matcher()):
            return rows
        first = len(guesses) + 1 - num_rows
        num_consumed = 0
        for index in range(len(guesses) + 1):
            if index and guesses[index - 1] not in self._end_ids:
                if not matcher.try_consume_tokens([guesses[index - 1]]):
                    break
                num_consumed += 1
            if index >= first:
                started = time.thread_time()
                rows[index - first] = self._mask(matcher)
                self._seconds_over = max(self._seconds_over + time.thread_time() - started - MAX_SECONDS_PER_MASK, 0)
                if self._seconds_over > MAX_BURST_SECONDS:  # `commit` will refuse whatever these rows lead to
                    break
        # A guess can run the parser into one of its limits, and a matcher never leaves its error state.
        if num_consumed and not matcher.rollback(num_consumed):
            self._matcher = None
        return rows

    def _ready_matcher(self) -> "LLMatcher | None":
        """The matcher at the committed position, once the grammar is compiled."""
        if self._matcher is None and self._compiled.done() and not self._compiled.exception():
            start, self._end_ids = self._compiled.result()
            self._matcher = start.deep_copy()
            self._matcher.consume_tokens(self._without_end_ids(self._committed))
        return self._matcher

    def _without_end_ids(self, token_ids: Sequence[int]) -> list[int]:
        return [token for token in token_ids if token not in self._end_ids]

    def _mask(self, matcher: "LLMatcher") -> np.ndarray:
        was_working = not matcher.is_error()
        bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        if matcher.is_error():
            if was_working:
                self._on_limit()
            # The mask now holds only the end token, which would pass off a cut text as a whole one. With no mask,
            # a token that breaks the grammar makes `commit` report the failure.
            return ~np.isin(np.arange(self._vocab_size), list(self._end_ids))
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)


class GrammarCompiler:
    """Compiles each grammar once for each `salt`, on threads of its own. Any thread may call it.

    A salt keeps callers apart: with one cache for all, a quick start would tell that another has sent the same grammar.
    """

    def __init__(self, tokenizer: Any, vocab_size: int, end_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = sorted(end_ids)
        self._cache: OrderedDict[tuple[str, str], Future[Compiled]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(MAX_COMPILING, "specdec-grammar")

    def submit(self, source: str, salt: str = "") -> Future[Compiled]:
        """Start on a grammar, unless that was done before. Nobody can cancel the result, which others may share."""
        key = salt, source
        with self._lock:
            if key not in self._cache:
                future = self._cache[key] = Future()
                future.set_running_or_notify_cancel()
                self._threads.submit(self._fill, future, source)
                if len(self._cache) > MAX_CACHED_GRAMMARS:
                    self._cache.popitem(last=False)
            self._cache.move_to_end(key)
            return self._cache[key]

    def compile(self, source: str, salt: str = "") -> Grammar:
        """Waits for the compilation. Raises `InvalidRequest`."""
        compiled = self.submit(source, salt)
        if error := compiled.exception():
            raise InvalidRequest(str(error), "response_format")
        return Grammar(compiled, self._vocab_size, functools.partial(self._forget, (salt, source)))

    def compile_later(self, source: str, salt: str = "") -> Grammar:
        """For a draft, whose guesses may ignore the grammar until it is ready."""
        return Grammar(self.submit(source, salt), self._vocab_size, functools.partial(self._forget, (salt, source)))

    def _forget(self, key: tuple[str, str]) -> None:
        """Drop a grammar whose matcher has met a limit. Copies share their lexer, so the original may be broken too."""
        with self._lock:
            self._cache.pop(key, None)

    def _fill(self, future: Future[Compiled], source: str) -> None:
        try:
            future.set_result(self._compile(source))
        except Exception as error:
            future.set_exception(error)

    def _compile(self, source: str) -> Compiled:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS, verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        trial = matcher.deep_copy()  # a grammar that is too large fails only when it is used
        trial.consume_tokens(trial.compute_ff_tokens())
        trial.compute_bitmask()
        if trial.is_error():
            raise InvalidRequest(_why(trial))
        return Compiled(matcher, frozenset(self._vocabulary.eos_tokens))

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        backend = self._tokenizer.backend_tokenizer
        num_tokens = max(self._vocab_size, backend.get_vocab_size())
        return LLTokenizer(backend.to_str(), n_vocab=num_tokens, eos_token=self._end_ids or None)


def _why(matcher: "LLMatcher") -> str:
    reason = matcher.get_error().strip().partition("\n")[0]
    if "Current row has" in reason:
        return f"it has too many choices at one point, such as over {MAX_PARSER_ITEMS // 4} optional properties"
    return reason
