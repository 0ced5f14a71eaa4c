"""Repetition, frequency and presence penalties, for a whole batch at once. Each position counts its own prefix."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from specdec_core.request import SamplingOptions
from specdec_core.sampling import fused
from specdec_core.sampling.transfer import upload, upload_ids


class Penalties:
    """One sequence's count of each token of the vocabulary, so that a step costs the same at any length."""

    def __init__(self, options: SamplingOptions, prompt_ids: Sequence[int], vocab_size: int) -> None:
        self.strengths = (options.repetition_penalty, options.frequency_penalty, options.presence_penalty)
        self.counts = torch.zeros(vocab_size, dtype=torch.int32)
        self.counts[[token for token in prompt_ids if token < vocab_size]] = fused.IN_PROMPT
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
    device, span = scores.device, slice(rows[0].row, rows[-1].row + 1)
    owners = {penalties: index for index, penalties in enumerate(dict.fromkeys(row.penalties for row in rows))}
    size, depth = span.stop - span.start, max([1, *(len(row.guesses) for row in rows)])
    slots, strengths, guess_ids = [-1] * size, [(1.0, 0.0, 0.0)] * size, [-1] * (size * depth)
    for row, penalties, own in rows:
        at = row - span.start
        slots[at], strengths[at] = owners[penalties], penalties.strengths
        guess_ids[at * depth : at * depth + len(own)] = own
    if device_guesses:
        guesses = torch.stack(list(device_guesses), dim=1)[span]
    else:
        guesses = upload_ids(guess_ids, device).view(size, depth)
    counts, amounts = _committed_counts(list(owners), device), upload(strengths, torch.float32, device)
    fused.kernels(device).penalise(scores[span], counts, upload_ids(slots, device), guesses, amounts)


def _committed_counts(batch: Sequence[Penalties], device: torch.device) -> torch.Tensor:
    """[len(batch), vocab_size], brought up to date. Each sequence then keeps its row."""
    for each in batch:
        if each.counts.device != device:
            each.counts = each.counts.to(device, non_blocking=True)
    counts = torch.stack([each.counts for each in batch])
    if cells := [index * counts.shape[1] + token for index, each in enumerate(batch) for token in each.uncounted]:
        counts.view(-1).index_add_(0, upload_ids(cells, device), counts.new_ones(len(cells)))
        for each, row in zip(batch, counts.unbind(), strict=True):
            each.counts, each.uncounted = row, []
    return counts
