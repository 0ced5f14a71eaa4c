"""What sampling remembers of one sequence. Only committed tokens change it, so a rejected guess leaves no trace."""

import math
from collections.abc import Sequence

import torch

from specdec_core.request import SamplingOptions
from specdec_core.sampling.grammar import Grammar
from specdec_core.sampling.penalties import Penalties
from specdec_core.sampling.transfer import upload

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
        self._grammar = grammar
        self._first_stop_position = len(prompt_ids) + options.min_tokens
        self._stop_ids = [token for token in options.stop_token_ids if token < vocab_size]
        self._bias = {token: bias for token, bias in options.logit_bias.items() if token < vocab_size}
        has_penalty = options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        self._penalties = Penalties(options, prompt_ids, vocab_size) if has_penalty else None

    @property
    def changes_logits(self) -> bool:
        return bool(self._bias or self._penalties or self._grammar or self.length < self._first_stop_position)

    def commit(self, token_ids: Sequence[int]) -> None:
        self.length += len(token_ids)
        if self._penalties:
            self._penalties.commit(token_ids)
        if self._grammar:
            self._grammar.commit(token_ids)

    def adjust(self, scores: torch.Tensor, guesses: Sequence[int]) -> None:
        """Apply bias, penalties, grammar and `min_tokens` in place, to rows of which the last follows all guesses."""
        device = scores.device
        if self._bias:
            biases = upload(list(self._bias.values()), scores.dtype, device).expand(len(scores), -1)
            scores.index_add_(1, upload(list(self._bias), torch.long, device), biases)
        if self._penalties:
            self._penalties.apply(scores, guesses)
        first_position = self.length + len(guesses) + 1 - len(scores)
        num_early = max(0, self._first_stop_position - first_position)
        if self._grammar:
            allowed = self._grammar.allowed(guesses, len(scores))[:, : scores.shape[1]]
            for row in allowed[:num_early]:
                if row.sum() > row[self._stop_ids].sum():  # a finished grammar outranks `min_tokens`
                    row[self._stop_ids] = False
            scores.masked_fill_(torch.from_numpy(~allowed).to(device, non_blocking=True), -math.inf)
        elif num_early:
            scores[:num_early].index_fill_(1, upload(self._stop_ids, torch.long, device), -math.inf)
