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
class BatchItem:
    """One sequence's part of the forward."""

    sequence: LiveSequence
    input: ForwardInput
    start: int  # the position of the input's first token
    width: int
    final_length: int  # tokens in the KV cache once the rejected guesses are cut off
    reaches_end: bool  # of the committed tokens, so a token is sampled and an update follows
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
        self._items = [_decode_item(sequence, *guesses.get(sequence.id, NO_GUESSES)) for sequence in batch.decoding]
        self._items += [_prefill_item(sequence, num_tokens) for sequence, num_tokens in batch.prefilling]
        self._output = runner.forward([item.input for item in self._items], keep_hidden=keep_hidden)
        self.is_on_device = not self._output.logits.is_cpu
        if self.is_on_device:  # so that the time is known once the tokens are
            self.stopwatch.stop()
        self._picking: list[BatchItem] = []
        self._sampling = self._sample()

    def finish(self) -> list[BatchItem]:
        """Keep each sequence's picks up to the first that differs from its guess, and cut the KV cache back."""
        picks, row = self._sampling.wait()[0] if self._sampling else [], 0
        for item in self._picking:
            request, guesses = item.sequence.request, item.guesses
            item.token_ids = accept(guesses, picks[row : row + len(guesses) + 1], request.sampling.stop_token_ids)
            if request.num_logprobs is not None:
                assert self._sampling and self._sampling.logprobs
                rows = range(row, row + len(item.token_ids))
                item.logprobs = self._sampling.logprobs.read(rows, request.num_logprobs)
            row += len(guesses) + 1
            if guesses:
                if item.input.leaves:
                    _try_leaves(item, self._output.logits)
                item.num_accepted = len(item.token_ids) - 1
                item.final_length += item.num_accepted
                self._runner.truncate(item.sequence.id, item.final_length, item.leaf)
        if (hidden := self._output.hidden) is not None:
            for item, own in zip(self._items, hidden.split([item.width for item in self._items]), strict=True):
                item.hidden = _final_hidden(item, own)
        return self._items

    def _sample(self) -> Sampling | None:
        """Pick at every position that may be committed, for all sequences at once."""
        logits, queries, start = self._output.logits, [], 0
        rows: list[int] = []
        for item in self._items:
            sequence, num_rows = item.sequence, len(item.guesses) + 1
            item.leaf_row = end = start + item.input.num_logits
            if not item.is_decoding and sequence.scores_prompt:
                _score_prompt(item, logits[start:end])
            if item.reaches_end and not sequence.finish_reason:
                self._picking.append(item)
                queries.append(Query(sequence.sampling, item.guesses, num_rows, sequence.request.num_logprobs))
                rows += range(end - num_rows, end)
            start = end + len(item.input.leaves)
        if not rows:
            return None
        if len(rows) < start:
            is_prefix = rows[-1] == len(rows) - 1
            logits = logits[: len(rows)] if is_prefix else logits.index_select(0, upload_ids(rows, logits.device))
        return Sampling(logits, queries)


def _decode_item(sequence: LiveSequence, guesses: Sequence[int], leaves: Sequence[Leaf]) -> BatchItem:
    start, num_guesses = sequence.num_computed_tokens, len(guesses)
    tokens = ForwardInput(sequence.id, [sequence.token_ids[-1], *guesses], 1 + num_guesses, num_guesses, leaves=leaves)
    width = 1 + num_guesses + len(leaves)
    return BatchItem(sequence, tokens, start, width, start + 1, reaches_end=True, is_decoding=True, guesses=guesses)


def _prefill_item(sequence: LiveSequence, num_tokens: int) -> BatchItem:
    start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + num_tokens
    tokens = ForwardInput(sequence.id, sequence.token_ids[start:end], num_tokens if sequence.scores_prompt else 1)
    return BatchItem(
        sequence, tokens, start, width=num_tokens, final_length=end, reaches_end=end == len(sequence.token_ids)
    )


def _try_leaves(item: BatchItem, logits: torch.Tensor) -> None:
    """Take one more token if the target's own was fed as a leaf, since the logits after it are then known."""
    request, leaves = item.sequence.request, item.input.leaves
    leaf = Leaf(len(item.token_ids) - 1, item.token_ids[-1])
    if leaf in leaves and leaf.token_id not in request.sampling.stop_token_ids:
        row = item.leaf_row + leaves.index(leaf)
        (picks,) = pick(logits[row : row + 1], [Query(item.sequence.sampling, item.token_ids, 1, request.num_logprobs)])
        item.leaf = leaf
        item.token_ids = [*item.token_ids, *picks.token_ids]
        item.logprobs = [*item.logprobs, *(picks.logprobs or ())]


def _final_hidden(item: BatchItem, hidden: torch.Tensor) -> torch.Tensor:
    num_final = item.final_length - item.start
    if item.leaf is None:
        return hidden[:num_final]
    return hidden[[*range(num_final - 1), len(item.input.token_ids) + item.input.leaves.index(item.leaf)]]


def _score_prompt(item: BatchItem, logits: torch.Tensor) -> None:
    request = item.sequence.request
    next_ids = request.prompt_ids[item.start + 1 : item.start + 1 + item.width]
    item.sequence.prompt_logprobs += score_tokens(logits[: len(next_ids)], next_ids, request.num_logprobs or 0)
