"""The target's one forward of a round, and the tokens that it settles. No sequence's tokens change here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from specdec_core.engine.scheduler import ScheduledBatch
from specdec_core.engine.sequence import LiveSequence
from specdec_core.request import TokenLogprobs
from specdec_core.runner.interface import Feed, Runner
from specdec_core.sampling.acceptance import accept
from specdec_core.sampling.logprobs import score_tokens
from specdec_core.sampling.sampler import Query, pick


@dataclass(slots=True)
class Slot:
    """One sequence's part of the forward."""

    sequence: LiveSequence
    feed: Feed
    start: int  # the position of the feed's first token
    is_due: bool  # the feed reaches the end of the committed tokens, so an update follows
    guesses: Sequence[int] = ()
    # Filled in by `verify`:
    token_ids: Sequence[int] = ()  # to commit
    logprobs: Sequence[TokenLogprobs] = ()
    hidden: torch.Tensor | None = None  # [len(feed.token_ids), hidden_size]

    @property
    def width(self) -> int:
        return len(self.feed.token_ids)

    @property
    def num_accepted(self) -> int:
        """The last token counts as the target's own, even a stop token that was guessed."""
        return max(0, len(self.token_ids) - 1)

    @property
    def final_length(self) -> int:
        """Tokens in the KV cache once the rejected guesses are cut off."""
        return self.start + self.width - len(self.guesses) + self.num_accepted


def verify(
    runner: Runner, batch: ScheduledBatch, guesses: Mapping[str, Sequence[int]], keep_hidden: bool
) -> list[Slot]:
    slots = [_decode_slot(sequence, guesses.get(sequence.id, ())) for sequence in batch.decoding]
    slots += [_prefill_slot(sequence, num_tokens) for sequence, num_tokens in batch.prefilling]
    output = runner.forward([slot.feed for slot in slots], keep_hidden=keep_hidden)
    _settle(slots, output.logits)
    for slot in slots:
        runner.truncate(slot.sequence.id, slot.final_length)
    if output.hidden is not None:
        for slot, hidden in zip(slots, output.hidden.split([slot.width for slot in slots]), strict=True):
            slot.hidden = hidden
    return slots


def _decode_slot(sequence: LiveSequence, guesses: Sequence[int]) -> Slot:
    token_ids = [sequence.token_ids[-1], *guesses]
    feed = Feed(sequence.id, token_ids, num_logits=len(token_ids), num_guesses=len(guesses))
    return Slot(sequence, feed, sequence.num_computed_tokens, is_due=True, guesses=guesses)


def _prefill_slot(sequence: LiveSequence, num_tokens: int) -> Slot:
    start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + num_tokens
    feed = Feed(sequence.id, sequence.token_ids[start:end], num_logits=num_tokens if sequence.scores_prompt else 1)
    return Slot(sequence, feed, start, is_due=end == len(sequence.token_ids))


def _settle(slots: list[Slot], logits: torch.Tensor) -> None:
    """Pick at every position that may be committed, for all sequences at once, and keep the picks that are valid."""
    picking, queries, blocks = [], [], []
    for slot, rows in zip(slots, logits.split([slot.feed.num_logits for slot in slots]), strict=True):
        sequence, num_rows = slot.sequence, len(slot.guesses) + 1
        if sequence.scores_prompt:
            _score_prompt(slot, rows)
        if slot.is_due and not sequence.finish_reason:
            picking.append(slot)
            queries.append(Query(sequence.sampling, slot.guesses, num_rows, sequence.request.num_logprobs))
            blocks.append(rows[-num_rows:])
    if 0 < sum(map(len, blocks)) < len(logits):
        logits = torch.cat(blocks)
    for slot, picks in zip(picking, pick(logits, queries), strict=True):
        slot.token_ids = accept(slot.guesses, picks.token_ids, slot.sequence.request.sampling.stop_token_ids)
        slot.logprobs = (picks.logprobs or [])[: len(slot.token_ids)]


def _score_prompt(slot: Slot, logits: torch.Tensor) -> None:
    request = slot.sequence.request
    next_ids = request.prompt_ids[slot.start + 1 : slot.start + 1 + slot.width]
    slot.sequence.prompt_logprobs += score_tokens(logits[: len(next_ids)], next_ids, request.num_logprobs or 0)
