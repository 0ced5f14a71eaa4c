"""A decoder layer: a mixer and an MLP, with the norms around them."""

from dataclasses import dataclass, replace
from typing import Self

from specdec_core.models.layers.base import Block, Tensors, TensorSpec, vector
from specdec_core.models.sharding import Shard


@dataclass(frozen=True, kw_only=True)
class BlockConv:
    """DFlash2's causal convolutions over a block's slots: one on a sublayer's normed input, and one on its output.

    A slot's two kernels are `base` + `projection`(its normed input), which gives one number for each group of channels.
    """

    num_taps: int
    group_size: int

    def tensors(self, hidden_size: int) -> Tensors:
        base = (2, self.num_taps, hidden_size)
        projection = (2 * self.num_taps * hidden_size // self.group_size, hidden_size)
        tensors = {}
        for name, gguf in (("attention", "attn"), ("mlp", "ffn")):
            tensors[f"{name}_conv_base"] = TensorSpec(base, f"{gguf}_conv_base", may_have_bias=False)
            tensors[f"{name}_conv_projection"] = TensorSpec(projection, f"{gguf}_conv_proj.weight")
        return tensors


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A layer adds two blocks to the residual stream x:

        x += residual_scale * `attention_post_norm`(mixer(`attention_norm`(x)))
        x += residual_scale * `mlp_post_norm`(mlp(`mlp_norm`(x)))

    With an input for each layer, x += `input_norm`(`input_down`(gelu_tanh(`input_gate`(x)) * input)) follows.
    """

    mixer: Block
    mlp: Block
    has_post_norms: bool = False
    has_output_scale: bool = False  # last of all, x *= `output_scale`
    block_conv: BlockConv | None = None  # around the mixer and around the MLP, only in a DFlash2 head

    def tensors(self, hidden_size: int, layer_input_size: int = 0) -> Tensors:
        norms = {"attention_norm": "attn_norm.weight", "mlp_norm": "ffn_norm.weight"}
        if self.has_post_norms:
            norms |= {"attention_post_norm": "post_attention_norm.weight", "mlp_post_norm": "post_ffw_norm.weight"}
        tensors = {name: TensorSpec((hidden_size,), gguf) for name, gguf in norms.items()}
        tensors |= self.mixer.tensors(hidden_size) | self.mlp.tensors(hidden_size)
        if layer_input_size:
            tensors["input_gate"] = TensorSpec((layer_input_size, hidden_size), "inp_gate.weight")
            tensors["input_down"] = TensorSpec((hidden_size, layer_input_size), "proj.weight")
            tensors["input_norm"] = TensorSpec((hidden_size,), "post_norm.weight")
        if self.has_output_scale:
            tensors["output_scale"] = vector(1, "layer_output_scale.weight")
        if self.block_conv:
            tensors |= self.block_conv.tensors(hidden_size)
        return tensors

    def sharded(self, shard: Shard) -> Self:
        return replace(self, mixer=self.mixer.sharded(shard), mlp=self.mlp.sharded(shard))
