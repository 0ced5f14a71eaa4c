"""What sampling remembers of one sequence. Only committed tokens change it, so a rejected guess leaves no trace."""

import math
from collections.abc import Sequence

import torch

from specdec_core.request import SamplingOptions
from specdec_core.sampling import noise
from specdec_core.sampling.grammar import Grammar
from specdec_core.sampling.penalties import Penalties

# Colder than this is greedy, since dividing by it could overflow.
MIN_TEMPERATURE = 1e-5
DRAW_SIZE = 6
GREEDY_DRAW = (0.0,) * DRAW_SIZE


class SamplingState:
    """A sequence's bias, penalties and grammar. Ids from `vocab_size` up, from a padded target's head, are ignored."""

    def __init__(
        self, options: SamplingOptions, prompt_ids: Sequence[int], vocab_size: int, grammar: Grammar | None = None
    ) -> None:
        self.options = options
        self.length = len(prompt_ids)  # and so the position of the next token
        self.is_greedy = options.temperature < MIN_TEMPERATURE
        self.has_grammar = grammar is not None
        self._grammar = grammar
        self._first_stop_position = len(prompt_ids) + options.min_tokens
        self.stop_ids = [token for token in options.stop_token_ids if token < vocab_size]
        self.bias = {token: bias for token, bias in options.logit_bias.items() if token < vocab_size}
        has_penalty = options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        self.penalties = Penalties(options, prompt_ids, vocab_size) if has_penalty else None
        self._always_changes_logits = bool(self.bias or self.penalties or grammar)
        top_k = options.top_k if options.top_k < vocab_size else 0
        log_min_p = math.log(options.min_p) if options.min_p else -math.inf
        self._filters = (options.temperature, top_k, options.top_p, log_min_p)

    @property
    def changes_logits(self) -> bool:
        return self._always_changes_logits or self.length < self._first_stop_position

    def is_too_early_to_stop(self, num_guesses: int) -> bool:
        """Whether `min_tokens` bans the stop tokens after so many guesses."""
        return self.length + num_guesses < self._first_stop_position

    def draw(self, num_guesses: int) -> tuple[float, ...]:
        """The filters and the key of the noise after so many guesses, as a row of `fused.choose`'s draws."""
        if self.is_greedy:
            return GREEDY_DRAW
        key = noise.position_key(self.options.seed, self.options.choice_index, self.length + num_guesses)
        return *self._filters, *key

    def commit(self, token_ids: Sequence[int]) -> None:
        self.length += len(token_ids)
        if self.penalties:
            self.penalties.commit(token_ids)
        if self._grammar:
            self._grammar.commit(token_ids)

    def apply_grammar(self, scores: torch.Tensor, guesses: Sequence[int]) -> None:
        """Apply the grammar and `min_tokens` in place, to rows of which the last follows all the guesses."""
        assert self._grammar
        allowed = self._grammar.allowed(guesses, len(scores))[:, : scores.shape[1]]
        for num_guesses, row in enumerate(allowed, len(guesses) + 1 - len(scores)):
            # A finished grammar outranks `min_tokens`.
            if self.is_too_early_to_stop(num_guesses) and row.sum() > row[self.stop_ids].sum():
                row[self.stop_ids] = False
        scores.masked_fill_(torch.from_numpy(~allowed).to(scores.device, non_blocking=True), -math.inf)
