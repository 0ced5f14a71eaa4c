"""One of a target's sequences, as the draft holds it."""

from collections.abc import Sequence
from time import monotonic

from specdec_core.runner.interface import Feed, Runner
from specdec_core.sampling.acceptance import num_agreeing
from specdec_core.sampling.state import SamplingState

# Read in place of an id from the padding of the target's head, which the draft has no embedding for.
STAND_IN_ID = 0


class DraftSequence:
    """Its KV can be dropped at any time, and is rebuilt from the tokens when it is next needed."""

    def __init__(
        self, key: str, runner: Runner, sampling: SamplingState, prompt_ids: Sequence[int], cache_salt: str
    ) -> None:
        self.key = key
        self.sampling = sampling
        self.token_ids = self._readable(prompt_ids, runner)
        self.guesses: list[int] = []  # of the latest order
        self.confidences: list[float] = []
        self.has_kv = False
        self.used_s = monotonic()
        self._runner = runner
        self._cache_salt = cache_salt

    @property
    def num_held(self) -> int:
        """Tokens in the KV cache, guesses included."""
        return self._runner.length(self.key) if self.has_kv else 0

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) + len(self.guesses) - self.num_held

    def commit(self, new_ids: Sequence[int]) -> None:
        """Take the target's tokens, and keep the KV of the guesses that they bear out."""
        # The last token must be fed again even if it was guessed, because its logits give the next guess.
        num_right = len(self.token_ids) + num_agreeing(self.guesses, new_ids[:-1])
        if self.has_kv:
            self._runner.truncate(self.key, min(num_right, self.num_held))
        self.token_ids += self._readable(new_ids, self._runner)
        self.guesses, self.confidences = [], []
        self.used_s = monotonic()
        self.sampling.commit(new_ids)

    def reserve(self) -> bool:
        """Make room for all that it has yet to read."""
        if not self.has_kv:
            self._runner.open(self.key, self.token_ids[:-1], self._cache_salt)
            self.has_kv = True
        return self._runner.reserve(self.key, len(self.token_ids) + len(self.guesses))

    def feed(self, max_tokens: int) -> Feed:
        if self.guesses:
            return Feed(self.key, self.guesses[-1:], num_guesses=1)
        start = self.num_held
        return Feed(self.key, self.token_ids[start : start + max_tokens])

    def drop_kv(self) -> None:
        if self.has_kv:
            self.has_kv = False
            self._runner.close(self.key)

    @staticmethod
    def _readable(token_ids: Sequence[int], runner: Runner) -> list[int]:
        return [token if token < runner.info.vocab_size else STAND_IN_ID for token in token_ids]
