"""The gated delta net of Qwen3.5: linear attention, whose state is one matrix for each value head."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from specdec_core.models.layers.base import (
    GgufConvention,
    GgufOrder,
    Recurrent,
    Shape,
    Tensors,
    TensorSpec,
    output_matrix,
    transposed_order,
    vector,
)
from specdec_core.models.sharding import Shard, Split


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Recurrent):
    """`delta_qkv` gives all queries, then all keys, then all values, and they pass through silu(`delta_conv`).

    Value head h reads key head h // (num_value_heads // num_key_heads). At each token its state decays by
    exp(`delta_rate` * softplus(`delta_alpha`(x) + `delta_step`)), and learns the value by sigmoid(`delta_beta`(x)).
    The result is `output`(`delta_norm`(heads) * silu(`output_gate`(x))).
    """

    input_matrices = ("delta_qkv", "delta_beta", "delta_alpha")

    num_key_heads: int
    num_value_heads: int
    key_dim: int  # of one head, like value_dim
    value_dim: int
    conv_size: int

    @property
    def conv_dim(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def input_size(self) -> int:
        return self.conv_dim + 2 * self.num_value_heads

    @property
    def matrix_shape(self) -> Shape:
        return self.num_value_heads, self.key_dim, self.value_dim

    @property
    def head_dims(self) -> tuple[int, ...]:
        return self.key_dim, self.value_dim

    def tensors(self, hidden_size: int) -> Tensors:
        heads = Split("heads", self.num_value_heads)
        values = Split("heads", self.num_value_heads, self.value_dim)
        keys = Split("key heads", self.num_key_heads, self.key_dim, may_repeat=True)
        channels = (keys, keys, values)
        qkv_gate, beta_alpha = "attn_qkv_gate.weight", "ssm_beta_alpha.weight"
        conv_shape = (self.conv_dim, self.conv_size)
        return {
            "delta_qkv": TensorSpec((self.conv_dim, hidden_size), "attn_qkv.weight", channels, qkv_gate),
            "output_gate": TensorSpec((values.size, hidden_size), "attn_gate.weight", (values,), qkv_gate),
            "delta_beta": TensorSpec((heads.size, hidden_size), "ssm_beta.weight", (heads,), beta_alpha),
            "delta_alpha": TensorSpec((heads.size, hidden_size), "ssm_alpha.weight", (heads,), beta_alpha),
            "delta_conv": TensorSpec(conv_shape, "ssm_conv1d.weight", channels, may_have_bias=False),
            "delta_rate": vector(heads.size, "ssm_a", heads),
            "delta_step": vector(heads.size, "ssm_dt.bias", heads),
            "delta_norm": TensorSpec((self.value_dim,), "ssm_norm.weight"),
            "output": output_matrix(hidden_size, values.size, "ssm_out.weight"),
        }

    def sharded(self, shard: Shard) -> Self:
        num_key_heads, num_value_heads = len(shard.of(self.num_key_heads)), len(shard.of(self.num_value_heads))
        return replace(self, num_key_heads=num_key_heads, num_value_heads=num_value_heads)

    def gguf_orders(self, convention: GgufConvention) -> dict[str, GgufOrder]:
        group_size = self.num_value_heads // self.num_key_heads
        if not convention.tiles_value_heads:  # then one tensor has each key head's betas, followed by its alphas
            betas, alphas = transposed_order(1, self.num_key_heads, 2, group_size).reshape(2, -1)
            return {"delta_beta": GgufOrder(betas), "delta_alpha": GgufOrder(alphas)}
        tiles = (1, group_size, self.num_key_heads)
        heads, values = transposed_order(*tiles, 1), transposed_order(*tiles, self.value_dim)
        first_value = self.conv_dim - len(values)
        channels = np.concatenate([np.arange(first_value), first_value + values])
        return {
            **dict.fromkeys(["delta_qkv", "delta_conv"], GgufOrder(channels)),
            **dict.fromkeys(["delta_beta", "delta_alpha", "delta_rate", "delta_step"], GgufOrder(heads)),
            "output_gate": GgufOrder(values),
            "output": GgufOrder(heads=heads),
        }
