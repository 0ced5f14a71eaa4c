"""A dense MLP."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from specdec_core.models.layers.base import Block, Tensors, TensorSpec, output_matrix
from specdec_core.models.sharding import Shard, Split

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class Mlp(Block):
    """`down`(activation(`gate`(x)) * `up`(x)), or with no gate `down`(activation(`up`(x))).

    With a `clamp`, as in gpt-oss, the product is g * sigmoid(alpha * g) * (u + 1), where g is the gate limited to at
    most `clamp`, and u is `up`(x) limited to that on both sides.
    """

    size: int
    activation: Activation = "silu"
    is_gated: bool = True
    clamp: float = 0.0
    alpha: float = 1.0

    @property
    def matrices(self) -> tuple[str, ...]:
        """In the order that they are used."""
        return ("up", "gate", "down") if self.is_gated else ("up", "down")

    @property
    def inner_sizes(self) -> tuple[int, ...]:
        return (self.size,)

    def tensors(self, hidden_size: int, gguf_suffix: str = "") -> Tensors:
        shape, channels = (self.size, hidden_size), (Split("MLP channels", self.size),)
        tensors = {
            name: TensorSpec(shape, f"ffn_{name}{gguf_suffix}.weight", channels, "ffn_up.weight")  # Phi-3 fuses them
            for name in (("gate", "up") if self.is_gated else ("up",))
        }
        return tensors | {"down": output_matrix(hidden_size, self.size, f"ffn_down{gguf_suffix}.weight")}

    def sharded(self, shard: Shard) -> Self:
        return replace(self, size=self.size // shard.size)
