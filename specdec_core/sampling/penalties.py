"""Repetition, frequency and presence penalties, for a whole batch at once. Each position counts its own prefix."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from specdec_core.request import SamplingOptions
from specdec_core.sampling.transfer import upload, upload_ids

IN_PROMPT = 0.5  # added to the count of a token that is in the prompt, which only the repetition penalty heeds


class Penalties:
    """One sequence's count of each token of the vocabulary, so that a step costs the same at any length."""

    def __init__(self, options: SamplingOptions, prompt_ids: Sequence[int], vocab_size: int) -> None:
        self.strengths = (options.repetition_penalty, options.frequency_penalty, options.presence_penalty)
        self.counts = torch.zeros(vocab_size)
        self.counts[[token for token in prompt_ids if token < vocab_size]] = IN_PROMPT
        self.uncounted: list[int] = []
        self._vocab_size = vocab_size

    def commit(self, token_ids: Iterable[int]) -> None:
        self.uncounted += (token for token in token_ids if token < self._vocab_size)


class PenalisedRow(NamedTuple):
    row: int  # of the scores
    penalties: Penalties
    guesses: Sequence[int]  # that come between the committed tokens and this row


def penalise(scores: torch.Tensor, rows: Sequence[PenalisedRow], device_guesses: Sequence[torch.Tensor] = ()) -> None:
    """Change `scores` in place. Each of `device_guesses` has one more guess for every row of `scores`."""
    device, vocab_size = scores.device, scores.shape[1]
    owners = {penalties: index for index, penalties in enumerate(dict.fromkeys(row.penalties for row in rows))}
    counts = _committed_counts(list(owners), device)[upload_ids([owners[row.penalties] for row in rows], device)]
    _count(counts, [index * vocab_size + token for index, row in enumerate(rows) for token in row.guesses])
    indices = upload_ids([row.row for row in rows], device)
    if device_guesses:
        guesses = torch.stack(list(device_guesses), dim=1)[indices]
        counts.scatter_add_(1, guesses, torch.ones(guesses.shape, device=device))

    repetition, frequency, presence = upload([row.penalties.strengths for row in rows], scores.dtype, device).T[
        ..., None
    ]
    own = scores[indices]
    own = torch.where(counts > 0, torch.where(own > 0, own / repetition, own * repetition), own)
    counts.floor_()
    scores.index_copy_(0, indices, own - (frequency * counts + presence * (counts > 0)))


def _committed_counts(batch: Sequence[Penalties], device: torch.device) -> torch.Tensor:
    """[len(batch), vocab_size], brought up to date. Each sequence then keeps its row."""
    counts = torch.stack([each.counts if each.counts.device == device else _moved(each, device) for each in batch])
    if cells := [index * counts.shape[1] + token for index, each in enumerate(batch) for token in each.uncounted]:
        _count(counts, cells)
        for each, row in zip(batch, counts.unbind(), strict=True):
            each.counts, each.uncounted = row, []
    return counts


def _moved(penalties: Penalties, device: torch.device) -> torch.Tensor:
    penalties.counts = penalties.counts.to(device, non_blocking=True)
    return penalties.counts


def _count(counts: torch.Tensor, cells: list[int]) -> None:
    if cells:
        counts.view(-1).index_add_(0, upload_ids(cells, counts.device), torch.ones(len(cells), device=counts.device))
