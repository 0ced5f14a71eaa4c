"""All that the round loop and the drafters know of a model. Another back end needs only this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from specdec_core.backends.interface import Output


class Leaf(NamedTuple):
    """A leaf of the draft tree: a token that is tried in place of one of an input's guesses, with nothing after it."""

    guess_index: int
    token_id: int


@dataclass(slots=True)
class ForwardInput:
    """Tokens to append to one sequence."""

    sequence_id: str
    token_ids: Sequence[int]
    num_logits: int = 1  # logits come back for this many of the last tokens
    num_guesses: int = 0  # this many of the last tokens may be cut off again; all before them are final
    hidden: torch.Tensor | None = None  # [len(token_ids), size], the second input of a head
    leaves: Sequence[Leaf] = ()  # their logits and hidden states follow those of `token_ids`


@dataclass(frozen=True, kw_only=True, slots=True)
class RunnerInfo:
    model: str
    revision: str  # the commit, or a fingerprint of a folder
    vocab_size: int  # rows of the head, padding included
    context_length: int
    device: str  # the processor's or the card's name
    dtype: str
    kv_dtype: str
    kernel: str
    num_threads: int  # of each rank
    num_ranks: int = 1
    head: str | None = None  # the one that was named; MTP layers are the model's own
    quantization: str = "none"  # of the weights: "int8" or "int4" at load, or the file's, as "gguf Q4_K_M" or "gptq"
    is_batch_invariant: bool = False  # a row's logits are the same bits at any width and beside any neighbours
    notes: tuple[str, ...] = ()  # what an operator should be told at load


@dataclass(frozen=True, kw_only=True, slots=True)
class KvUsage:
    """How full the KV cache is. The pages are those of the full-attention layers, or else of the sliding ones."""

    num_sequences: int
    num_pages: int  # the budget
    num_live_pages: int  # held by open sequences
    num_cached_pages: int  # held by the prefix cache alone, and free to evict
    page_size: int  # tokens
    page_bytes: int
    max_length: int = 0  # of a sequence that is alone


class Steps(Protocol):
    """Several decode steps of the same sequences, one draft token at a time, with no work for each sequence."""

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        """Feed one token to each sequence, and return a row of logits for each. The ids may be on the device."""

    def end(self, token_ids: Sequence[Sequence[int]]) -> None:
        """Record the ids that were fed to each sequence, as guesses. Any fed after those are dropped."""


class Runner(Protocol):
    """Runs a model on sequences that it keeps. Not thread-safe: load it and call it on one thread."""

    info: RunnerInfo
    device: torch.device
    takes_leaves: bool

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int:
        """Start a sequence at the longest cached prefix of `reusable_ids`, and return that length."""

    def fork(self, sequence_id: str, branch_id: str, length: int | None = None) -> bool:
        """Open a sequence with this one's final tokens, and its guesses up to `length` (all, by default).

        The two share their pages until either writes to one. False, with nothing opened, if there is no room.
        """

    def length(self, sequence_id: str) -> int:
        """The tokens that the sequence holds, guesses included."""

    def num_reserved(self, sequence_id: str) -> int:
        """The tokens that its pages have room for."""

    def reserve(self, sequence_id: str, length: int, max_chunk: int | None = None) -> bool:
        """Make room for `length` tokens. False, with nothing taken, if the budget does not allow it.

        A leaf takes a token's room. After a fork, both sides must reserve again. With `max_chunk`, sliding layers get
        room for only so many more tokens, so reserve again before each forward.
        """

    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output:
        """Append the inputs in one pass. Raises `Overloaded`, with nothing appended, if room runs out."""

    def begin_steps(self, sequence_ids: Sequence[str], max_steps: int) -> Steps:
        """Prepare up to `max_steps` steps. Call nothing else until they end. Raises `Overloaded` if room runs out."""

    def finalise(self, sequence_id: str, length: int) -> None:
        """Make the first `length` tokens final, and keep the guesses after them."""

    def truncate(self, sequence_id: str, length: int, leaf: Leaf | None = None) -> None:
        """Drop the guesses past `length`, and make the rest final. A leaf of the last input takes the last place."""

    def close(self, sequence_id: str) -> None:
        """Free the sequence. Its final tokens stay in the prefix cache until their room is needed."""

    def usage(self) -> KvUsage: ...


class HeadLayer(Protocol):
    """The part of `Runner` that a head needs. Each input has the hidden state before each of its tokens."""

    has_kv: bool  # if not, it reads the target's, and takes one token at a time
    guesses_per_forward: int  # if more than 1, that is all that it can guess, and only a draft's first step takes time

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int: ...

    def length(self, sequence_id: str) -> int: ...

    def reserve(self, sequence_id: str, length: int) -> bool: ...

    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output: ...

    def truncate(self, sequence_id: str, length: int) -> None: ...

    def close(self, sequence_id: str) -> None: ...
