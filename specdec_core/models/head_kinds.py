"""The kinds of head that draft from a target's hidden states. Each lists its tensors outside its layers."""

from dataclasses import dataclass
from typing import ClassVar

from specdec_core.models.layers.base import Tensors, TensorSpec, vector


@dataclass(frozen=True, kw_only=True)
class Eagle3:
    """A head whose hidden state is `join` of the target's residual stream as it enters some layers, or its own last x.

    The first layer's attention reads concat(attention_norm(embedding), `hidden_norm`(hidden state)), and adds to the
    hidden state. `embedding` may be left to the target. Row i of `head` is token i + `token_offsets`[i], if it has any.
    """

    title: ClassVar = "an EAGLE-3 head"
    optional_tensors: ClassVar = ("embedding", "token_offsets")

    tapped_layers: tuple[int, ...]  # each -1, where the config leaves them to the target's depth
    target_hidden_size: int
    num_draft_tokens: int  # rows of `head`
    num_join_norms: int = 0  # `join_norm0`, `join_norm1`...: each over an equal part of `join`'s input
    normalises_residual: bool = False  # attention adds to the hidden state after its norm
    passes_on_norm: bool = False  # the next step takes x after the last norm, not before
    lists_token_ids: bool = False  # `token_offsets` holds the tokens themselves, as in GGUF

    def tensors(self, hidden_size: int, vocab_size: int) -> Tensors:
        width = self.target_hidden_size * len(self.tapped_layers)
        tensors = {
            "join": TensorSpec((hidden_size, width), "fc.weight"),
            "head": TensorSpec((self.num_draft_tokens, hidden_size), "output.weight"),
            "token_offsets": vector(self.num_draft_tokens, "d2t"),
        }
        for index in range(self.num_join_norms):
            tensors[f"join_norm{index}"] = TensorSpec((width // self.num_join_norms,), "enc.output_norm.weight")
        return tensors


@dataclass(frozen=True, kw_only=True)
class Assistant:
    """A Gemma 4 head. Its x is `join`(concat(the target's embedding, hidden state)), and it reads the target's KV.

    `unjoin`(norm(x)) is the next step's hidden state. With clusters, only the tokens in those that `centroids` ranks
    highest get logits, where cluster c is the c-th equal run of `token_order`.
    """

    title: ClassVar = "a Gemma 4 assistant"
    optional_tensors: ClassVar = ()

    target_hidden_size: int
    num_clusters: int = 0
    num_chosen_clusters: int = 0

    def tensors(self, hidden_size: int, vocab_size: int) -> Tensors:
        tensors = {
            "join": TensorSpec((hidden_size, 2 * self.target_hidden_size), "nextn.pre_projection.weight"),
            "unjoin": TensorSpec((self.target_hidden_size, hidden_size), "nextn.post_projection.weight"),
        }
        if self.num_clusters:
            tensors["centroids"] = TensorSpec((self.num_clusters, hidden_size), "masked_embd_centroids.weight")
            tensors["token_order"] = vector(vocab_size, "masked_embd_ordering")
        return tensors


@dataclass(frozen=True, kw_only=True)
class Mtp:
    """An MTP layer in a checkpoint of its own. It computes what one inside a model does."""

    title: ClassVar = "an MTP head"
    optional_tensors: ClassVar = ("embedding", "head")

    target_hidden_size: int

    def tensors(self, hidden_size: int, vocab_size: int) -> Tensors:
        return {
            "join": TensorSpec((hidden_size, 2 * hidden_size), "nextn.eh_proj.weight"),
            "embedding_norm": TensorSpec((hidden_size,), "nextn.enorm.weight"),
            "hidden_norm": TensorSpec((hidden_size,), "nextn.hnorm.weight"),
            "norm": TensorSpec((hidden_size,), "nextn.shared_head_norm.weight"),
        }


@dataclass(frozen=True, kw_only=True)
class DFlash:
    """A head that guesses a block of tokens in one forward. Its x is the last committed token, then mask tokens.

    Each layer attends to the block and to the context. A context token's keys and values come from
    `context_norm`(`join`(the inputs of the target's tapped layers)), with no `attention_norm`. The block's own are not
    kept. Slot i of the block gives guess i, so slot 0 gives none. `embedding` and `head` may be left to the target.

    DFlash2 has a `BlockConv` in each layer, and a selector. That keeps a slot's likeliest tokens, and adds to the logit
    of each: sum(`predecessors`[the token before it] * `selector_projection`(norm(x)) * `successors`[token]).
    """

    title: ClassVar = "a DFlash head"
    optional_tensors: ClassVar = ("embedding", "head", "token_offsets")

    tapped_layers: tuple[int, ...]
    target_hidden_size: int
    num_draft_tokens: int  # as in `Eagle3`, like `lists_token_ids`
    lists_token_ids: bool
    block_size: int
    mask_token_id: int
    is_causal: tuple[bool, ...]  # for each layer: whether a slot sees only the slots up to its own
    selector_rank: int = 0  # 0 without a selector
    num_candidates: int = 0  # the tokens that the selector keeps

    def tensors(self, hidden_size: int, vocab_size: int) -> Tensors:
        tensors = {
            "join": TensorSpec((hidden_size, self.target_hidden_size * len(self.tapped_layers)), "fc.weight"),
            "context_norm": TensorSpec((hidden_size,), "enc.output_norm.weight"),
            "head": TensorSpec((self.num_draft_tokens, hidden_size), "output.weight"),
            "token_offsets": vector(self.num_draft_tokens, "d2t"),
        }
        if rank := self.selector_rank:
            tensors["selector_projection"] = TensorSpec((rank, hidden_size), "selector_hidden.weight")
            tensors["predecessors"] = TensorSpec((vocab_size, rank), "selector_predecessor.weight", may_have_bias=False)
            tensors["successors"] = TensorSpec((vocab_size, rank), "selector_successor.weight", may_have_bias=False)
        return tensors


Head = Eagle3 | Assistant | Mtp | DFlash
