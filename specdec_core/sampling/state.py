"""What sampling remembers of one sequence. Only committed tokens change it, so a rejected guess leaves no trace."""

import math
from collections.abc import Sequence

import torch

from specdec_core.request import SamplingOptions
from specdec_core.sampling.grammar import Grammar
from specdec_core.sampling.penalties import Penalties
from specdec_core.sampling.transfer import upload, upload_ids

# Colder than this is greedy, since dividing by it could overflow.
MIN_TEMPERATURE = 1e-5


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
        self._stop_ids = [token for token in options.stop_token_ids if token < vocab_size]
        self._bias = {token: bias for token, bias in options.logit_bias.items() if token < vocab_size}
        has_penalty = options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        self.penalties = Penalties(options, prompt_ids, vocab_size) if has_penalty else None

    @property
    def has_bias(self) -> bool:
        return bool(self._bias)

    @property
    def has_mask(self) -> bool:
        return self.has_grammar or self.length < self._first_stop_position

    @property
    def changes_logits(self) -> bool:
        return bool(self._bias or self.penalties or self._grammar or self.length < self._first_stop_position)

    def commit(self, token_ids: Sequence[int]) -> None:
        self.length += len(token_ids)
        if self.penalties:
            self.penalties.commit(token_ids)
        if self._grammar:
            self._grammar.commit(token_ids)

    def add_bias(self, scores: torch.Tensor) -> None:
        biases = upload(list(self._bias.values()), scores.dtype, scores.device).expand(len(scores), -1)
        scores.index_add_(1, upload_ids(list(self._bias), scores.device), biases)

    def mask(self, scores: torch.Tensor, guesses: Sequence[int]) -> None:
        """Apply the grammar and `min_tokens` in place, to rows of which the last follows all guesses."""
        device = scores.device
        first_position = self.length + len(guesses) + 1 - len(scores)
        num_early = max(0, self._first_stop_position - first_position)
        if self._grammar:
            allowed = self._grammar.allowed(guesses, len(scores))[:, : scores.shape[1]]
            for row in allowed[:num_early]:
                if row.sum() > row[self._stop_ids].sum():  # a finished grammar outranks `min_tokens`
                    row[self._stop_ids] = False
            scores.masked_fill_(torch.from_numpy(~allowed).to(device, non_blocking=True), -math.inf)
        elif num_early:
            scores[:num_early].index_fill_(1, upload_ids(self._stop_ids, device), -math.inf)
