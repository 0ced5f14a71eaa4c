"""What every kind of block says about itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from specdec_core.models.sharding import Shard, Split

Shape = tuple[int, ...]

BUDGETED_DEPTH = 8  # draft tokens whose inputs wait beside a recurrent state


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """One tensor of a model. A matrix is [outputs, inputs]."""

    shape: Shape
    gguf: str  # its name in a GGUF file. Tensors that give the same name share that tensor's rows
    splits: tuple[Split, ...] = ()  # of its rows, among the ranks; with none, each rank holds it whole
    gguf_fused: str = ""  # a file may instead hold all tensors that give this name as one, in their order
    may_have_bias: bool = True  # under its name with `.bias`
    num_experts: int = 0  # if set, `experts.up` stands for `experts.0.up`, `experts.1.up` and so on

    def names(self, name: str) -> Iterator[str]:
        if self.num_experts:
            yield from (name.replace("experts.", f"experts.{index}.") for index in range(self.num_experts))
        else:
            yield name


Tensors = dict[str, TensorSpec]  # by our name, without the layer's prefix


class GgufConvention(NamedTuple):
    """How llama.cpp's converter reorders the weights of one architecture."""

    pairs_rope_channels: bool = False  # the two channels of a head that RoPE rotates together are neighbours
    tiles_value_heads: bool = True  # the first value head of every key head comes first, then the second of each


class GgufOrder(NamedTuple):
    rows: np.ndarray | None = None  # our row i is the file's rows[i]
    heads: np.ndarray | None = None  # the columns are heads of one size: our head i is the file's heads[i]


class Block(ABC):
    """Half of a decoder layer: a mixer, which passes information between tokens, or an MLP."""

    @abstractmethod
    def tensors(self, hidden_size: int) -> Tensors: ...

    @abstractmethod
    def sharded(self, shard: Shard) -> Self:
        """The block with one rank's share of its heads, channels or experts."""

    @property
    def head_dims(self) -> tuple[int, ...]:
        """The sizes of its heads. A back end may support only some, as with `inner_sizes`."""
        return ()

    @property
    def inner_sizes(self) -> tuple[int, ...]:
        """The sizes of the other vectors that it works on."""
        return ()

    def gguf_orders(self, convention: GgufConvention) -> dict[str, GgufOrder]:
        """For each tensor that a GGUF file holds in another order than ours."""
        return {}


class Recurrent(Block):
    """A mixer that keeps a state of fixed size for each sequence, in place of keys and values.

    The outputs of its three `input_matrices`, side by side, pass through a causal convolution and then any recurrence.
    The result is multiplied by `output`. `backends/recurrent.py` rolls the state back.
    """

    input_matrices: ClassVar[tuple[str, str, str]]
    conv_size: int

    @property
    @abstractmethod
    def input_size(self) -> int:
        """The outputs of all `input_matrices` together."""

    @property
    @abstractmethod
    def matrix_shape(self) -> Shape:
        """Of the state that the recurrence carries from token to token; (0,) if there is none."""

    @property
    def state_bytes(self) -> int:
        """For one sequence, in float32: that matrix, and the inputs of the last tokens and of some draft tokens."""
        return 4 * (math.prod(self.matrix_shape) + (self.conv_size - 1 + BUDGETED_DEPTH) * self.input_size)


def vector(size: int, gguf: str, *splits: Split) -> TensorSpec:
    """Numbers that are neither a norm nor a matrix, and so have no bias."""
    return TensorSpec((size,), gguf, splits, may_have_bias=False)


def output_matrix(hidden_size: int, num_inputs: int, gguf: str) -> TensorSpec:
    """The matrix that ends a block."""
    return TensorSpec((hidden_size, num_inputs), gguf, (Split("hidden channels", hidden_size),))


def transposed_order(outer: int, first: int, second: int, inner: int) -> np.ndarray:
    """The order that reads rows stored as [outer, first, second, inner] as [outer, second, first, inner]."""
    rows = np.arange(outer * first * second * inner, dtype=np.int32)
    return rows.reshape(outer, first, second, inner).swapaxes(1, 2).ravel()
