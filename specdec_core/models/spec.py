"""What a model computes, in plain data. With its weights, this is all that a back end needs.

    x = embedding[token] * embedding_scale + positions[position]
    for each layer: x = layer(x)
    logits = head(norm(x)) * logit_scale, and with a cap then logit_cap * tanh(logits / logit_cap)

Tensors have our own names, whatever the file's format. A layer's have the prefix `layers.N.`, and an MTP layer's
`mtp.N.`. A norm's weight is the whole factor: the 1 that Gemma and Qwen3.5 leave out of their files has been added.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

from specdec_core.models.head_kinds import Head, Mtp
from specdec_core.models.layers import Block, Layer, Recurrent
from specdec_core.models.layers.base import Shape, Tensors, TensorSpec
from specdec_core.models.sharding import MAX_RANKS, Shard

Kind = TypeVar("Kind", bound=Block)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model's architecture. Its tensors outside the layers are `embedding`, `norm` and `head`.

    An MTP layer takes `join`(concat(`embedding_norm`(embedding of the next token), `hidden_norm`(hidden state))) as
    its x, and ends with a `norm` of its own. The embedding and the head are the model's.

    With a `layer_input_size` of p, layer i's input is channels i * p to (i + 1) * p of

        (`layer_norm`(`layer_projection`(x) / sqrt(hidden_size)) + `layer_embedding`[token] * sqrt(p)) / sqrt(2)

    for the first x. That norm is over each layer's p channels.
    """

    family: str  # transformers' `model_type` of the text model
    vocab_size: int  # rows of the head, padding included
    hidden_size: int
    layers: tuple[Layer, ...]
    norm: Literal["rms", "layer"] = "rms"  # a layer norm subtracts the mean first
    norm_eps: float
    is_tied: bool = False  # there is no `head`: the embedding serves as it
    num_positions: int = 0  # rows of the learnt table `positions`, if there is one
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    layer_input_size: int = 0
    mtp_layers: tuple[Layer, ...] = ()
    drafts_as: Head | None = None  # it is a head, and no model of its own

    @property
    def named_layers(self) -> dict[str, Layer]:
        """By the prefix of their tensors' names."""
        return {f"layers.{index}.": layer for index, layer in enumerate(self.layers)}

    @property
    def named_mtp_layers(self) -> dict[str, Layer]:
        return {f"mtp.{index}.": layer for index, layer in enumerate(self.mtp_layers)}

    def blocks(self, kind: type[Kind]) -> dict[int, Kind]:
        """The mixers or MLPs of one kind, by the index of their layer."""
        blocks = ((index, block) for index, layer in enumerate(self.layers) for block in (layer.mixer, layer.mlp))
        return {index: block for index, block in blocks if isinstance(block, kind)}

    @property
    def recurrent_mixers(self) -> dict[int, Recurrent]:
        return self.blocks(Recurrent)  # type: ignore[type-abstract]

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state."""
        return sum(block.state_bytes for block in self.recurrent_mixers.values())

    @property
    def num_parameters(self) -> int:
        """Without biases or MTP layers."""
        tensors = [tensor for name, tensor in self.outer_tensors().items() if name != "head" or not self.is_tied]
        tensors += [tensor for layer in self.layers for tensor in self.layer_tensors(layer).values()]
        return sum(math.prod(tensor.shape) * (tensor.num_experts or 1) for tensor in tensors)

    def outer_tensors(self) -> Tensors:
        """Those outside the layers, with the `optional_tensors`."""
        size, vocab_size = self.hidden_size, self.vocab_size
        tensors = {
            "embedding": TensorSpec((vocab_size, size), "token_embd.weight", may_have_bias=False),
            "norm": TensorSpec((size,), "output_norm.weight"),
            "head": TensorSpec((vocab_size, size), "output.weight"),
        }
        if self.num_positions:
            tensors["positions"] = TensorSpec((self.num_positions, size), "position_embd.weight", may_have_bias=False)
        if width := self.layer_input_size * len(self.layers):
            tensors["layer_embedding"] = TensorSpec((vocab_size, width), "per_layer_token_embd.weight")
            tensors["layer_projection"] = TensorSpec((width, size), "per_layer_model_proj.weight")
            tensors["layer_norm"] = TensorSpec((self.layer_input_size,), "per_layer_proj_norm.weight")
        return tensors | (self.drafts_as.tensors(size, vocab_size) if self.drafts_as else {})

    @property
    def optional_tensors(self) -> set[str]:
        names = set(self.drafts_as.optional_tensors if self.drafts_as else ())
        return names | {"head"} if self.is_tied else names

    def layer_tensors(self, layer: Layer) -> Tensors:
        return layer.tensors(self.hidden_size, self.layer_input_size)

    def mtp_tensors(self) -> Tensors:
        """What the MTP layers share. Each lists them under its own prefix."""
        return Mtp(target_hidden_size=self.hidden_size).tensors(self.hidden_size, self.vocab_size)

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        """Of each tensor that the model itself needs. They come lazily, as a bad config may claim 10^9 experts."""
        outer = {name: tensor for name, tensor in self.outer_tensors().items() if name not in self.optional_tensors}
        layers = ((prefix, self.layer_tensors(layer)) for prefix, layer in self.named_layers.items())
        for prefix, tensors in itertools.chain([("", outer)], layers):
            for name, tensor in tensors.items():
                yield from ((prefix + each, tensor.shape) for each in tensor.names(name))

    def sharded(self, shard: Shard) -> Self:
        """The model with one rank's share of each layer."""
        layers = tuple(layer.sharded(shard) for layer in self.layers)
        return replace(self, layers=layers, mtp_layers=tuple(layer.sharded(shard) for layer in self.mtp_layers))

    def sharding_obstacle(self, num_ranks: int) -> str | None:
        """Why the model cannot be divided among so many ranks, if it cannot."""
        for layer in dict.fromkeys((*self.layers, *self.mtp_layers)):
            for split in (split for tensor in self.layer_tensors(layer).values() for split in tensor.splits):
                if not split.divides_among(num_ranks):
                    return f"it has {split.num_units} {split.units}"
        return f"a replica has at most {MAX_RANKS}" if num_ranks > MAX_RANKS else None

    def possible_rank_counts(self) -> list[int]:
        return [count for count in range(1, MAX_RANKS + 1) if not self.sharding_obstacle(count)]
