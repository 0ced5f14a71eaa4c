"""Runs the target's one forward of a round, samples, and accepts guesses. The engine commits the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from specdec_core.backends.cuda.timing import Stopwatch
from specdec_core.engine.scheduler import ScheduledBatch
from specdec_core.engine.sequence import LiveSequence
from specdec_core.request import TokenLogprobs
from specdec_core.runner.interface import ForwardInput, Leaf, Runner
from specdec_core.sampling.acceptance import accept
from specdec_core.sampling.logprobs import score_tokens
from specdec_core.sampling.sampler import Query, Sampling, pick
from specdec_core.sampling.transfer import upload_ids

Guesses = tuple[Sequence[int], Sequence[Leaf]]  # a run of tokens, and second choices beside it
NO_GUESSES: Guesses = ((), ())


@dataclass(slots=True)
class Slot:
    """One sequence's part of the forward."""

    sequence: LiveSequence
    input: ForwardInput
    start: int  # the position of the input's first token
    width: int
    final_length: int  # tokens in the KV cache once the rejected guesses are cut off
    is_due: bool  # the input reaches the end of the committed tokens, so an update follows
    is_decoding: bool = False
    guesses: Sequence[int] = ()
    # Filled in by `Verification`:
    leaf_row: int = 0  # of the logits: the one after those of the input's tokens
    token_ids: Sequence[int] = ()  # to commit
    num_accepted: int = 0  # all but the last, which counts as the target's own even if it was guessed
    logprobs: Sequence[TokenLogprobs] = ()
    leaf: Leaf | None = None  # the one that was right
    hidden: torch.Tensor | None = None  # [final_length - start, hidden_size]


class Verification:
    """Starts the forward and its sampling. On a GPU they run until `finish`, and the host is free meanwhile."""

    def __init__(
        self, runner: Runner, batch: ScheduledBatch, guesses: Mapping[str, Guesses], keep_hidden: bool
    ) -> None:
        self.stopwatch = Stopwatch()
        self._runner = runner
        self._slots = [_decode_slot(sequence, *guesses.get(sequence.id, NO_GUESSES)) for sequence in batch.decoding]
        self._slots += [_prefill_slot(sequence, num_tokens) for sequence, num_tokens in batch.prefilling]
        self._output = runner.forward([slot.input for slot in self._slots], keep_hidden=keep_hidden)
        self.is_on_device = not self._output.logits.is_cpu
        if self.is_on_device:  # so that the time is known once the tokens are
            self.stopwatch.stop()
        self._picking: list[Slot] = []
        self._sampling = self._sample()

    def finish(self) -> list[Slot]:
        """Keep each sequence's picks up to the first that differs from its guess, and cut the KV cache back."""
        picks, row = self._sampling.wait()[0] if self._sampling else [], 0
        for slot in self._picking:
            request, guesses = slot.sequence.request, slot.guesses
            slot.token_ids = accept(guesses, picks[row : row + len(guesses) + 1], request.sampling.stop_token_ids)
            if request.num_logprobs is not None:
                assert self._sampling and self._sampling.logprobs
                slot.logprobs = self._sampling.logprobs.read(
                    range(row, row + len(slot.token_ids)), request.num_logprobs
                )
            row += len(guesses) + 1
            if guesses:
                if slot.input.leaves:
                    _try_leaves(slot, self._output.logits)
                slot.num_accepted = len(slot.token_ids) - 1
                slot.final_length += slot.num_accepted
                self._runner.truncate(slot.sequence.id, slot.final_length, slot.leaf)
        if (hidden := self._output.hidden) is not None:
            for slot, own in zip(self._slots, hidden.split([slot.width for slot in self._slots]), strict=True):
                slot.hidden = _final_hidden(slot, own)
        return self._slots

    def _sample(self) -> Sampling | None:
        """Pick at every position that may be committed, for all sequences at once."""
        logits, queries, start = self._output.logits, [], 0
        rows: list[int] = []
        for slot in self._slots:
            sequence, num_rows = slot.sequence, len(slot.guesses) + 1
            slot.leaf_row = end = start + slot.input.num_logits
            if not slot.is_decoding and sequence.scores_prompt:
                _score_prompt(slot, logits[start:end])
            if slot.is_due and not sequence.finish_reason:
                self._picking.append(slot)
                queries.append(Query(sequence.sampling, slot.guesses, num_rows, sequence.request.num_logprobs))
                rows += range(end - num_rows, end)
            start = end + len(slot.input.leaves)
        if not rows:
            return None
        if len(rows) < start:
            is_prefix = rows[-1] == len(rows) - 1
            logits = logits[: len(rows)] if is_prefix else logits.index_select(0, upload_ids(rows, logits.device))
        return Sampling(logits, queries)


def _decode_slot(sequence: LiveSequence, guesses: Sequence[int], leaves: Sequence[Leaf]) -> Slot:
    start, num_guesses = sequence.num_computed_tokens, len(guesses)
    tokens = ForwardInput(sequence.id, [sequence.token_ids[-1], *guesses], 1 + num_guesses, num_guesses, None, leaves)
    return Slot(sequence, tokens, start, 1 + num_guesses + len(leaves), start + 1, True, True, guesses)


def _prefill_slot(sequence: LiveSequence, num_tokens: int) -> Slot:
    start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + num_tokens
    tokens = ForwardInput(sequence.id, sequence.token_ids[start:end], num_tokens if sequence.scores_prompt else 1)
    return Slot(sequence, tokens, start, width=num_tokens, final_length=end, is_due=end == len(sequence.token_ids))


def _try_leaves(slot: Slot, logits: torch.Tensor) -> None:
    """Take one more token if the target's own was fed as a leaf, since the logits after it are then known."""
    request, leaves = slot.sequence.request, slot.input.leaves
    leaf = Leaf(len(slot.token_ids) - 1, slot.token_ids[-1])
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
