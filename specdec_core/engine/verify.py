"""Runs the target's one forward of a round, samples, and accepts guesses. The engine commits the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from specdec_core.engine.scheduler import ScheduledBatch
from specdec_core.engine.sequence import LiveSequence
from specdec_core.request import TokenLogprobs
from specdec_core.runner.interface import ForwardInput, Leaf, Runner
from specdec_core.sampling.acceptance import accept
from specdec_core.sampling.logprobs import score_tokens
from specdec_core.sampling.sampler import Query, pick
from specdec_core.sampling.transfer import upload


class Guesses(NamedTuple):
    token_ids: Sequence[int] = ()
    leaves: Sequence[Leaf] = ()


NO_GUESSES = Guesses()


@dataclass(slots=True)
class Slot:
    """One sequence's part of the forward."""

    sequence: LiveSequence
    input: ForwardInput
    start: int  # the position of the input's first token
    is_due: bool  # the input reaches the end of the committed tokens, so an update follows
    is_decoding: bool = False
    guesses: Sequence[int] = ()
    # Filled in by `verify`:
    leaf_row: int = 0  # of the logits: the one after those of the input's tokens
    token_ids: Sequence[int] = ()  # to commit
    logprobs: Sequence[TokenLogprobs] = ()
    leaf: Leaf | None = None  # the one that was right
    hidden: torch.Tensor | None = None  # [final_length - start, hidden_size]

    @property
    def width(self) -> int:
        return len(self.input.token_ids) + len(self.input.leaves)

    @property
    def num_accepted(self) -> int:
        """The last token counts as the target's own, even a stop token that was guessed."""
        return len(self.token_ids) - 1 if self.token_ids else 0

    @property
    def final_length(self) -> int:
        """Tokens in the KV cache once the rejected guesses are cut off."""
        return self.start + len(self.input.token_ids) - len(self.guesses) + self.num_accepted


def verify(runner: Runner, batch: ScheduledBatch, guesses: Mapping[str, Guesses], keep_hidden: bool) -> list[Slot]:
    slots = [_decode_slot(sequence, *guesses.get(sequence.id, NO_GUESSES)) for sequence in batch.decoding]
    slots += [_prefill_slot(sequence, num_tokens) for sequence, num_tokens in batch.prefilling]
    output = runner.forward([slot.input for slot in slots], keep_hidden=keep_hidden)
    _sample_and_accept(slots, output.logits)
    for slot in slots:
        if slot.guesses:
            _try_leaves(slot, output.logits)
            runner.truncate(slot.sequence.id, slot.final_length, slot.leaf)
    if output.hidden is not None:
        for slot, hidden in zip(slots, output.hidden.split([slot.width for slot in slots]), strict=True):
            slot.hidden = _final_hidden(slot, hidden)
    return slots


def _decode_slot(sequence: LiveSequence, guesses: Sequence[int], leaves: Sequence[Leaf]) -> Slot:
    tokens = ForwardInput(
        sequence.id, [sequence.token_ids[-1], *guesses], 1 + len(guesses), len(guesses), leaves=leaves
    )
    return Slot(sequence, tokens, sequence.num_computed_tokens, is_due=True, is_decoding=True, guesses=guesses)


def _prefill_slot(sequence: LiveSequence, num_tokens: int) -> Slot:
    start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + num_tokens
    tokens = ForwardInput(
        sequence.id, sequence.token_ids[start:end], num_logits=num_tokens if sequence.scores_prompt else 1
    )
    return Slot(sequence, tokens, start, is_due=end == len(sequence.token_ids))


def _sample_and_accept(slots: list[Slot], logits: torch.Tensor) -> None:
    """Pick at every position that may be committed, for all sequences at once, and keep the picks that are valid."""
    picking, queries, start = [], [], 0
    rows: list[int] = []
    for slot in slots:
        sequence, num_rows = slot.sequence, len(slot.guesses) + 1
        slot.leaf_row = end = start + slot.input.num_logits
        if not slot.is_decoding and sequence.scores_prompt:
            _score_prompt(slot, logits[start:end])
        if slot.is_due and not sequence.finish_reason:
            picking.append(slot)
            queries.append(Query(sequence.sampling, slot.guesses, num_rows, sequence.request.num_logprobs))
            rows += range(end - num_rows, end)
        start = end + len(slot.input.leaves)
    if len(rows) < len(logits):
        logits = logits.index_select(0, upload(rows, torch.long, logits.device))
    for slot, picks in zip(picking, pick(logits, queries), strict=True):
        slot.token_ids = accept(slot.guesses, picks.token_ids, slot.sequence.request.sampling.stop_token_ids)
        if picks.logprobs:
            slot.logprobs = picks.logprobs[: len(slot.token_ids)]


def _try_leaves(slot: Slot, logits: torch.Tensor) -> None:
    """Take one more token if the target's own was fed as a leaf, since the logits after it are then known."""
    request, leaves = slot.sequence.request, slot.input.leaves
    leaf = Leaf(slot.num_accepted, slot.token_ids[-1])
    if leaf in leaves and leaf.token_id not in request.sampling.stop_token_ids:
        row = slot.leaf_row + leaves.index(leaf)
        (picks,) = pick(logits[row : row + 1], [Query(slot.sequence.sampling, slot.token_ids, 1, request.num_logprobs)])
        slot.leaf = leaf
        slot.token_ids = [*slot.token_ids, *picks.token_ids]
        slot.logprobs = [*slot.logprobs, *(picks.logprobs or ())]


def _final_hidden(slot: Slot, hidden: torch.Tensor) -> torch.Tensor:
    num_final = slot.final_length - slot.start
    if slot.leaf is None:
        return hidden[:num_final]
    return hidden[[*range(num_final - 1), len(slot.input.token_ids) + slot.input.leaves.index(slot.leaf)]]


def _score_prompt(slot: Slot, logits: torch.Tensor) -> None:
    request = slot.sequence.request
    next_ids = request.prompt_ids[slot.start + 1 : slot.start + 1 + slot.width]
    slot.sequence.prompt_logprobs += score_tokens(logits[: len(next_ids)], next_ids, request.num_logprobs or 0)
