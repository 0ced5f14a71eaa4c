"""What a model computes, in plain data. With its weights, this is all that a back end needs.

    x = embedding[token] * embedding_scale + positions[position]
    for each layer:
        x += residual_scale * attention_post_norm(attention(attention_norm(x)))
        x += residual_scale * mlp_post_norm(mlp(mlp_norm(x)))
    logits = head(norm(x)) * logit_scale

Each class lists its tensors under our own names. A layer's have the prefix `layers.N.`, and an MTP layer's `mtp.N.`.
A matrix is [outputs, inputs]. A matrix or a norm `NAME` may have a `NAME.bias`. A norm's weight is the whole factor:
the 1 that Gemma and Qwen3.5 leave out of their files has been added.
"""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Channel i of a head turns with channel i + len(frequencies). Any channels past those stay as they are."""

    frequencies: tuple[float, ...]  # radians for each position, each a float32
    scale: float = 1.0  # of the cosines and sines


@dataclass(frozen=True, kw_only=True)
class Attention:
    """`query`, `key`, `value` and `output`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # of the dot products
    window: int = 0  # a token sees this many, itself included; 0 for all
    rope: Rope | None = None
    has_head_norms: bool = False  # `query_norm` and `key_norm`, each [head_dim], before RoPE
    has_output_gate: bool = False  # the heads' output is multiplied by sigmoid(`output_gate`(x))


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """A gated delta net. Value head h reads key head h // (num_value_heads // num_key_heads).

    Matrices: `delta_qkv` (all queries, then all keys, then all values), `delta_beta` and `delta_alpha` (a row for
    each value head), `output_gate` and `output`. Besides: `delta_conv` [conv_dim, conv_size], `delta_norm`
    [value_dim], and `delta_rate` and `delta_step` [num_value_heads]. At each token the state decays by
    exp(delta_rate * softplus(delta_alpha(x) + delta_step)), so `delta_rate` is negative.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int  # of one head, like value_dim
    value_dim: int
    conv_size: int

    @property
    def conv_dim(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """`down`(activation(`gate`(x)) * `up`(x)), or with no gate `down`(activation(`up`(x)))."""

    size: int
    activation: Activation = "silu"
    is_gated: bool = True


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each token takes the experts with the highest softmax(`router`(x)). Their tensors are under `experts.E.`."""

    expert: Mlp
    num_experts: int
    num_routed: int
    renormalises: bool = True  # the shares of the routed experts are scaled to sum to 1
    shared: Mlp | None = None  # under `shared.`; every token takes it, times sigmoid(`shared_router`(x))


@dataclass(frozen=True, kw_only=True)
class Layer:
    """`attention_norm` and `mlp_norm`."""

    attention: Attention | DeltaNet
    mlp: Mlp | Experts
    has_post_norms: bool = False  # `attention_post_norm` and `mlp_post_norm`


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """`embedding`, `norm` and `head`.

    An MTP layer takes `join`(concat(`embedding_norm`(embedding of the next token), `hidden_norm`(hidden state))) as
    its x, and ends with a `norm` of its own. The embedding and the head are the model's.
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
    mtp_layers: tuple[Layer, ...] = ()
