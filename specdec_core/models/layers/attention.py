"""Causal self-attention with grouped queries, over the paged KV cache."""

from dataclasses import dataclass, replace
from typing import Self

from specdec_core.models.layers.base import (
    Block,
    GgufConvention,
    GgufOrder,
    Tensors,
    TensorSpec,
    output_matrix,
    transposed_order,
    vector,
)
from specdec_core.models.sharding import Shard, Split


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary position embedding. Channel i of a head pairs with channel i + len(frequencies); the rest stay."""

    frequencies: tuple[float, ...]  # radians for each position, each a float32
    scale: float = 1.0  # of the cosines and sines
    shift: int = 0  # added to each position


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # of the dot products
    window: int = 0  # a token sees this many, itself included; 0 for all
    rope: Rope | None = None
    has_head_norms: bool = False  # `query_norm` and `key_norm`, on each head, before RoPE
    has_output_gate: bool = False  # the heads' output is multiplied by sigmoid(`output_gate`(x))
    has_value_norm: bool = False  # an RMS norm with no weight, on each head
    has_sinks: bool = False  # each head's softmax has one more score, its entry of `sinks`, which weighs no value
    values_are_keys: bool = False  # there is no `value`: `key` serves as it, before its norm and RoPE
    kv_layer: int | None = None  # it reads that layer's keys and values, and has no `key`, `value` or `key_norm`
    num_inputs: int | None = None  # of `query`, `key` and `value`, where that is not the hidden size

    @property
    def has_own_kv(self) -> bool:
        return self.kv_layer is None

    @property
    def projections(self) -> tuple[str, ...]:
        """The matrices for the queries, and for any keys and values."""
        if not self.has_own_kv:
            return ("query",)
        return ("query", "key", "key" if self.values_are_keys else "value")

    @property
    def head_dims(self) -> tuple[int, ...]:
        return (self.head_dim,)

    def tensors(self, hidden_size: int) -> Tensors:
        heads = Split("heads", self.num_heads, self.head_dim)
        kv_heads = Split("KV heads", self.num_kv_heads, self.head_dim, may_repeat=True)

        def projection(rows: Split, gguf: str) -> TensorSpec:
            return TensorSpec((rows.size, self.num_inputs or hidden_size), gguf, (rows,), "attn_qkv.weight")

        tensors = {"query": projection(heads, "attn_q.weight")}
        if self.has_output_gate:
            tensors["output_gate"] = tensors["query"]
        for name in self.projections[1:]:
            tensors[name] = projection(kv_heads, f"attn_{name[0]}.weight")
        tensors["output"] = output_matrix(hidden_size, heads.size, "attn_output.weight")
        if self.has_head_norms:
            for name in self.projections[:2]:
                tensors[f"{name}_norm"] = TensorSpec((self.head_dim,), f"attn_{name[0]}_norm.weight")
        if self.has_sinks:
            tensors["sinks"] = vector(self.num_heads, "attn_sinks.weight", Split("heads", self.num_heads))
        if self.num_inputs:  # an EAGLE-3 head's first layer
            tensors["hidden_norm"] = TensorSpec((hidden_size,), "attn_norm_2.weight")
        return tensors

    def sharded(self, shard: Shard) -> Self:
        return replace(self, num_heads=len(shard.of(self.num_heads)), num_kv_heads=len(shard.of(self.num_kv_heads)))

    def gguf_orders(self, convention: GgufConvention) -> dict[str, GgufOrder]:
        if self.has_output_gate:  # each head's queries are followed by its gates
            queries, gates = transposed_order(1, self.num_heads, 2, self.head_dim).reshape(2, -1)
            return {"query": GgufOrder(queries), "output_gate": GgufOrder(gates)}
        if convention.pairs_rope_channels:
            queries = transposed_order(self.num_heads, self.head_dim // 2, 2, 1)
            return {"query": GgufOrder(queries), "key": GgufOrder(queries[: self.num_kv_heads * self.head_dim])}
        return {}
