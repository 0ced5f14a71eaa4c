"""LFM2's gated short convolution. Its state is only the inputs of the last few tokens."""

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
)
from specdec_core.models.sharding import Shard, Split


@dataclass(frozen=True, kw_only=True)
class ShortConv(Recurrent):
    """`output`(`query`(x) * `conv`(`key`(x) * `value`(x))), where `conv` is causal and has a filter for each channel.

    LFM2 calls the three projections C, B and x.
    """

    input_matrices = ("query", "key", "value")

    size: int  # channels
    conv_size: int

    @property
    def input_size(self) -> int:
        return 3 * self.size

    @property
    def matrix_shape(self) -> Shape:
        return (0,)

    @property
    def inner_sizes(self) -> tuple[int, ...]:
        return (self.size,)

    def tensors(self, hidden_size: int) -> Tensors:
        channels = (Split("convolution channels", self.size),)
        projection = TensorSpec((self.size, hidden_size), "shortconv.in_proj.weight", channels)
        return {
            **dict.fromkeys(self.input_matrices, projection),
            "conv": TensorSpec((self.size, self.conv_size), "shortconv.conv.weight", channels, may_have_bias=False),
            "output": output_matrix(hidden_size, self.size, "shortconv.out_proj.weight"),
        }

    def sharded(self, shard: Shard) -> Self:
        return replace(self, size=self.size // shard.size)

    def gguf_orders(self, convention: GgufConvention) -> dict[str, GgufOrder]:
        thirds = np.arange(3 * self.size).reshape(3, -1)
        return {name: GgufOrder(rows) for name, rows in zip(("key", "query", "value"), thirds, strict=True)}
