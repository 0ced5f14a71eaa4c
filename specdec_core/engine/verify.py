"""The target's one forward of a round, and its own pick at every position that may be committed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from specdec_core.engine.scheduler import Batch
from specdec_core.engine.sequence import LiveSequence
from specdec_core.runner.interface import Feed, Runner
from specdec_core.sampling.logprobs import score_tokens
from specdec_core.sampling.sampler import Picks, Query, pick


@dataclass(slots=True)
class Slot:
    """One sequence's part of the forward."""

    sequence: LiveSequence
    start: int  # the position of the feed's first token
    feed: Feed
    guesses: Sequence[int] = ()
    picks: Picks | None = None  # None if no token is due: in mid-prefill, or with nothing left to generate
    hidden: torch.Tensor | None = None  # [len(feed.token_ids), hidden_size]

    @property
    def is_due(self) -> bool:
        """Whether the feed reaches the end of the committed tokens."""
        return self.start + len(self.feed.token_ids) >= len(self.sequence.token_ids)


def verify(runner: Runner, batch: Batch, guesses: Mapping[str, Sequence[int]], keep_hidden: bool) -> list[Slot]:
    slots = [_decode_slot(sequence, guesses.get(sequence.id, ())) for sequence in batch.decoding]
    slots += [_prefill_slot(sequence, num_tokens) for sequence, num_tokens in batch.prefilling]
    output = runner.forward([slot.feed for slot in slots], keep_hidden=keep_hidden)
    if output.hidden is not None:
        for slot, hidden in zip(slots, output.hidden.split([len(slot.feed.token_ids) for slot in slots]), strict=True):
            slot.hidden = hidden

    due, due_logits = [], []
    for slot, logits in zip(slots, output.logits.split([slot.feed.num_logits for slot in slots]), strict=True):
        if slot.sequence.scores_prompt:
            _score_prompt(slot.sequence, logits)
        if slot.is_due and not slot.sequence.finish_reason:
            due.append(slot)
            due_logits.append(logits[-1 - len(slot.guesses) :])
    if due:
        queries = [
            Query(s.sequence.sampling, s.guesses, len(s.guesses) + 1, s.sequence.request.num_logprobs) for s in due
        ]
        is_every_row = sum(map(len, due_logits)) == len(output.logits)
        for slot, picks in zip(
            due, pick(output.logits if is_every_row else torch.cat(due_logits), queries), strict=True
        ):
            slot.picks = picks
    return slots


def _decode_slot(sequence: LiveSequence, guesses: Sequence[int]) -> Slot:
    token_ids = [sequence.token_ids[-1], *guesses]
    return Slot(
        sequence,
        sequence.num_read,
        Feed(sequence.id, token_ids, num_logits=len(token_ids), num_guesses=len(guesses)),
        guesses,
    )


def _prefill_slot(sequence: LiveSequence, num_tokens: int) -> Slot:
    token_ids = sequence.token_ids[sequence.num_read : sequence.num_read + num_tokens]
    return Slot(
        sequence,
        sequence.num_read,
        Feed(sequence.id, token_ids, num_logits=num_tokens if sequence.scores_prompt else 1),
    )


def _score_prompt(sequence: LiveSequence, logits: torch.Tensor) -> None:
    request, start = sequence.request, sequence.num_read + 1
    next_ids = request.prompt_ids[start : start + len(logits)]
    sequence.prompt_logprobs += score_tokens(logits[: len(next_ids)], next_ids, request.num_logprobs or 0)
