"""What a model computes, in plain data. With its weights, this is all that a back end needs.

    x = embedding[token] * embedding_scale + positions[position]
    for each layer:
        x += residual_scale * attention_post_norm(attention(attention_norm(x)))
        x += residual_scale * mlp_post_norm(mlp(mlp_norm(x)))
    logits = head(norm(x)) * logit_scale, and with a cap then logit_cap * tanh(logits / logit_cap)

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
    shift: int = 0  # added to each position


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
    has_value_norm: bool = False  # an RMS norm with no weight, on each head
    values_are_keys: bool = False  # there is no `value`: `key` serves as it, before its norm and RoPE
    kv_layer: int | None = None  # it reads that layer's keys and values, and has no `key`, `value` or `key_norm`
    num_inputs: int | None = None  # of `query`, `key` and `value`, where that is not the hidden size

    @property
    def projections(self) -> tuple[str, ...]:
        """The matrices for the queries, and for any keys and values."""
        return ("query",) if self.kv_layer is not None else ("query", "key", "key" if self.values_are_keys else "value")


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

    @property
    def matrices(self) -> tuple[str, ...]:
        """In the order that they are used."""
        return ("up", "gate", "down") if self.is_gated else ("up", "down")


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each token takes the experts with the highest softmax(`router`(x)). Their tensors are under `experts.E.`.

    With `has_own_norms`, as in Gemma 4, there is no `shared_router`. For the residual stream r and x = mlp_norm(r):

        shares = softmax(router(`router_norm`(r) / sqrt(hidden_size))), and after renormalising times `expert_scales`
        result = `shared_post_norm`(shared(x)) + `experts_post_norm`(experts(`experts_norm`(r)))
    """

    expert: Mlp
    num_experts: int
    num_routed: int
    renormalises: bool = True  # the shares of the routed experts are scaled to sum to 1
    shared: Mlp | None = None  # under `shared.`; every token takes it, times sigmoid(`shared_router`(x))
    has_own_norms: bool = False
    held: range | None = None  # by this rank, in a shard

    @property
    def own(self) -> range:
        return range(self.num_experts) if self.held is None else self.held


@dataclass(frozen=True, kw_only=True)
class Layer:
    """`attention_norm` and `mlp_norm`.

    In a model with inputs for each layer, x += `input_norm`(`input_down`(gelu_tanh(`input_gate`(x)) * input)) follows.
    """

    attention: Attention | DeltaNet
    mlp: Mlp | Experts
    has_post_norms: bool = False  # `attention_post_norm` and `mlp_post_norm`
    has_output_scale: bool = False  # last of all, x *= `output_scale` [1]


@dataclass(frozen=True, kw_only=True)
class Eagle3:
    """A head whose hidden state is `join` of the target's residual stream as it enters some layers, or its own last x.

    The first layer's attention reads concat(attention_norm(embedding), `hidden_norm`(hidden state)), and adds to the
    hidden state. `embedding` may be left to the target. Row i of `head` is token i + `token_offsets`[i], if it has any.
    """

    tapped_layers: tuple[int, ...]  # each -1, where the config leaves them to the target's depth
    target_hidden_size: int
    num_draft_tokens: int  # rows of `head`
    num_join_norms: int = 0  # `join_norm0`, `join_norm1`...: each over an equal part of `join`'s input
    normalises_residual: bool = False  # attention adds to the hidden state after its norm
    passes_on_norm: bool = False  # the next step takes x after the last norm, not before


@dataclass(frozen=True, kw_only=True)
class Assistant:
    """A Gemma 4 head. Its x is `join`(concat(the target's embedding, hidden state)), and it reads the target's KV.

    `unjoin`(norm(x)) is the next step's hidden state. With clusters, only the tokens in those that `centroids` ranks
    highest get logits, where cluster c is the c-th equal run of `token_order`.
    """

    target_hidden_size: int
    num_clusters: int = 0
    num_chosen_clusters: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """`embedding`, `norm` and `head`.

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
    drafts_as: Eagle3 | Assistant | None = None  # it is a head, and no model of its own
