"""Lets a draft model guess for a target that has another tokenizer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from specdec_core.backends.interface import Output
from specdec_core.runner.interface import ForwardInput, KvUsage, Leaf, Runner, Steps
from specdec_core.sampling.transfer import upload_ids
from specdec_core.text.retokenize import Translator

# Room is reserved before the target's tokens are known: so many of the draft's for each, and a few more.
DRAFT_TOKENS_PER_TOKEN, SPARE_TOKENS = 2, 16


@dataclass(slots=True)
class TranslatedSequence:
    """One sequence. Its opening text is tokenised whole, and each later token of the target's by itself."""

    opening_ids: Sequence[int]  # the draft's tokens for that text, spread evenly over the target's
    opening_length: int  # in the target's tokens
    ends: list[int]  # the draft's length after each number of the target's tokens, from 0

    def opening_end(self, length: int) -> int:
        """Rounded down, so that the last of the target's tokens stands for at least one of the draft's."""
        return length * len(self.opening_ids) // max(self.opening_length, 1)


class TranslatingRunner:
    """A `Runner` in the target's vocabulary, around the draft's own. All ids and lengths are the target's.

    A token that both vocabularies spell alike gets the draft's logit, or that of a longer one of the draft's which
    starts with it. No other is guessed. So noise, penalties, grammars and trees work as with the target's tokenizer.
    """

    takes_leaves = False

    def __init__(self, runner: Runner, translator: Translator, vocab_size: int) -> None:
        self.info, self.device = replace(runner.info, vocab_size=vocab_size), runner.device
        self._runner, self._translator = runner, translator
        self._sequences: dict[str, TranslatedSequence] = {}
        shared = [translator.shared_ids.get(token_id, math.inf) for token_id in range(vocab_size)]
        is_shared = [each < runner.info.vocab_size for each in shared]
        self._draft_ids = upload_ids(
            [int(each) if has else 0 for each, has in zip(shared, is_shared, strict=True)], self.device
        )
        self._bias = torch.tensor([0.0 if has else -math.inf for has in is_shared], device=self.device)
        splits = {own: first for own, first in translator.first_tokens().items() if own < runner.info.vocab_size}
        self._split_ids = upload_ids([own for own, first in splits.items() if first < vocab_size], self.device)
        self._first_ids = upload_ids([first for first in splits.values() if first < vocab_size], self.device)

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int:
        """Takes all the committed tokens, as a turn mark may end with the last. That one is never reused."""
        opening = TranslatedSequence(self._translator.prompt_to_draft(reusable_ids), len(reusable_ids), [])
        last_reusable = opening.opening_end(max(len(reusable_ids) - 1, 0))
        num_cached = self._runner.open(sequence_id, opening.opening_ids[:last_reusable], cache_salt)
        length = num_cached * len(reusable_ids) // max(len(opening.opening_ids), 1)
        opening.ends = [*map(opening.opening_end, range(length)), num_cached]
        self._sequences[sequence_id] = opening
        return length

    def fork(self, sequence_id: str, branch_id: str, length: int | None = None) -> bool:
        trunk = self._sequences[sequence_id]
        ends = trunk.ends[: None if length is None else length + 1]
        if has_room := self._runner.fork(sequence_id, branch_id, ends[-1]):
            self._sequences[branch_id] = replace(trunk, ends=ends)
        return has_room

    def length(self, sequence_id: str) -> int:
        return len(self._sequences[sequence_id].ends) - 1

    def num_reserved(self, sequence_id: str) -> int:
        return self.length(sequence_id)

    def reserve(self, sequence_id: str, length: int, max_chunk: int | None = None) -> bool:
        sequence = self._sequences[sequence_id]
        num_unknown = max(length - max(len(sequence.ends) - 1, sequence.opening_length), 0)
        needed = max(sequence.ends[-1], len(sequence.opening_ids)) + DRAFT_TOKENS_PER_TOKEN * num_unknown + SPARE_TOKENS
        return needed <= self.info.context_length and self._runner.reserve(sequence_id, needed, max_chunk)

    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output:
        """Returns one row of logits for each input."""
        translated = [self._translate(each) for each in inputs]
        # A piece in the middle of the opening may stand for none of the draft's tokens. Its logits are never used.
        rows = [index for index, (own, _) in enumerate(translated) if own.token_ids]
        logits = torch.zeros(len(inputs), self.info.vocab_size, device=self.device) if len(rows) < len(inputs) else None
        if rows:
            computed = self._to_target(self._runner.forward([translated[index][0] for index in rows]).logits)
            logits = computed if logits is None else logits.index_copy_(0, upload_ids(rows, self.device), computed)
        for own, ends in translated:
            self._sequences[own.sequence_id].ends += ends
        assert logits is not None
        return Output(logits, None)

    def begin_steps(self, sequence_ids: Sequence[str], max_steps: int) -> Steps:
        return TranslatedSteps(self, sequence_ids, self._runner.begin_steps(sequence_ids, max_steps))

    def finalise(self, sequence_id: str, length: int) -> None:
        self._runner.finalise(sequence_id, self._sequences[sequence_id].ends[length])

    def truncate(self, sequence_id: str, length: int, leaf: Leaf | None = None) -> None:
        ends = self._sequences[sequence_id].ends
        del ends[length + 1 :]
        self._runner.truncate(sequence_id, ends[-1])

    def close(self, sequence_id: str) -> None:
        self._sequences.pop(sequence_id, None)
        self._runner.close(sequence_id)

    def usage(self) -> KvUsage:
        return self._runner.usage()

    def _translate(self, tokens: ForwardInput) -> tuple[ForwardInput, list[int]]:
        """The draft's input, and its length after each of the target's tokens."""
        sequence = self._sequences[tokens.sequence_id]
        start, ends = sequence.ends[-1], sequence.ends[-1:]
        draft_ids: list[int] = []
        for length, token_id in enumerate(tokens.token_ids, len(sequence.ends)):
            if length <= sequence.opening_length:
                draft_ids += sequence.opening_ids[ends[-1] : sequence.opening_end(length)]
            else:
                draft_ids += self._translator.token_to_draft(token_id)
            ends.append(start + len(draft_ids))
        num_guesses = ends[-1] - ends[-1 - tokens.num_guesses]
        return ForwardInput(tokens.sequence_id, draft_ids, num_guesses=num_guesses), ends[1:]

    def _to_target(self, logits: torch.Tensor) -> torch.Tensor:
        own, split = logits.index_select(1, self._draft_ids), logits.index_select(1, self._split_ids)
        return own.scatter_reduce(1, self._first_ids.expand_as(split), split, "amax") + self._bias


@dataclass(slots=True)
class TranslatedSteps:
    """Implements `Steps`. Only shared tokens are guessed, so each is one token of the draft's."""

    runner: TranslatingRunner
    sequence_ids: Sequence[str]
    steps: Steps

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.runner._to_target(self.steps.forward(self.runner._draft_ids[token_ids]))

    def end(self, token_ids: Sequence[Sequence[int]]) -> None:
        shared_ids = self.runner._translator.shared_ids
        self.steps.end([[shared_ids[token_id] for token_id in fed] for fed in token_ids])
        for sequence_id, fed in zip(self.sequence_ids, token_ids, strict=True):
            ends = self.runner._sequences[sequence_id].ends
            ends += range(ends[-1] + 1, ends[-1] + 1 + len(fed))
