"""Repetition, frequency and presence penalties, with each position counting its own prefix."""

from collections.abc import Iterable, Sequence

import torch

from specdec_core.request import SamplingOptions
from specdec_core.sampling.transfer import upload


class Penalties:
    """Keeps a count for each token of the vocabulary, so that a step costs the same at any length."""

    def __init__(self, options: SamplingOptions, prompt_ids: Sequence[int], vocab_size: int) -> None:
        self._options = options
        self._in_prompt = torch.zeros(vocab_size, dtype=torch.bool)
        self._in_prompt[[token for token in prompt_ids if token < vocab_size]] = True
        self._counts = torch.zeros(vocab_size)  # of the output
        self._uncounted: list[int] = []

    def commit(self, token_ids: Iterable[int]) -> None:
        self._uncounted += (token for token in token_ids if token < len(self._counts))

    def apply(self, scores: torch.Tensor, guesses: Sequence[int]) -> None:
        """Change `scores` in place. Its last row follows all the guesses, the row before it one fewer."""
        self._catch_up(scores.device)
        counts = self._counts.repeat(len(scores), 1)
        first = len(guesses) + 1 - len(scores)
        for index, token in enumerate(guesses):
            counts[max(0, index + 1 - first) :, token] += 1
        in_output = counts > 0
        options = self._options
        if options.repetition_penalty != 1:
            penalised = torch.where(
                scores > 0, scores / options.repetition_penalty, scores * options.repetition_penalty
            )
            scores.copy_(torch.where(in_output | self._in_prompt, penalised, scores))
        scores -= options.frequency_penalty * counts + options.presence_penalty * in_output

    def _catch_up(self, device: torch.device) -> None:
        self._in_prompt = self._in_prompt.to(device, non_blocking=True)
        self._counts = self._counts.to(device, non_blocking=True)
        token_ids = upload(self._uncounted, torch.long, device)
        self._counts.index_add_(0, token_ids, torch.ones(len(token_ids), device=device))
        self._uncounted.clear()
