"""Llama-shaped models as one native call a forward. Through Python, half of a small model's step is overhead."""

import ctypes
from typing import Any

import torch

from specdec_core.backends.cpu import attention, library
from specdec_core.backends.cpu.library import LANES
from specdec_core.backends.cpu.linear import NativeLinear
from specdec_core.backends.hardware import discard
from specdec_core.backends.interface import ForwardBatch, Output, kv_shape_of
from specdec_core.backends.kv_cache import KvCache, KvShape

FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3", "phi3"})


def supports(model: Any) -> bool:
    config = model.config
    return (
        config.model_type in FAMILIES
        and type(model).__module__.startswith("transformers.models.")  # a checkpoint's own code may do anything
        and config.hidden_act == "silu"
        and config.hidden_size % LANES == config.intermediate_size % LANES == 0
        and attention.supports(kv_shape_of(config))
    )


class NativeNetwork:
    """Takes the weights out of a transformers model, which is of no use afterwards."""

    state_bytes = 0

    def __init__(self, model: Any) -> None:
        config, body = model.config, model.model
        self.kv_shape: KvShape = kv_shape_of(config)
        self._owned: list[object] = []  # everything that the structs point into
        self._embeddings = body.embed_tokens.weight.data
        self._head = NativeLinear(model.lm_head.weight.data)
        self._layers = (library.Layer * len(body.layers))(*(self._layer(layer, config) for layer in body.layers))
        self._decoder = library.Decoder(
            ctypes.addressof(self._layers),
            self._vector(body.norm.weight),
            self._vector(body.rotary_emb.inv_freq),
            len(body.layers),
            len(body.rotary_emb.inv_freq),
            body.rotary_emb.attention_scaling,
            config.rms_norm_eps,
        )
        first = self._layers[0]
        self._scratch_widths = (
            max(config.hidden_size, first.out.num_inputs),
            max(first.qkv.num_outputs, first.down.num_inputs),
            2 * len(body.rotary_emb.inv_freq),
        )
        self._cache_view: tuple[KvCache, ctypes.Array] | None = None

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        hidden = self._embeddings[batch.token_ids].float()
        scratch = (torch.empty(len(hidden), width, dtype=torch.float32) for width in self._scratch_widths)
        library.call("decoder", self._decoder, self._view(cache), attention.view_batch(batch), hidden, *scratch)
        return Output(self._head(hidden[batch.logit_rows]), hidden)

    def _view(self, cache: KvCache) -> ctypes.Array:
        if self._cache_view is None or self._cache_view[0] is not cache:
            self._cache_view = cache, (library.KvLayer * len(cache))(*map(attention.view_layer, cache.values()))
        return self._cache_view[1]

    def _layer(self, layer: Any, config: Any) -> library.Layer:
        mixer, mlp = layer.self_attn, layer.mlp
        is_joined = hasattr(mixer, "qkv_proj")  # as Phi-3 stores them
        qkv = [mixer.qkv_proj] if is_joined else [mixer.q_proj, mixer.k_proj, mixer.v_proj]
        gate_up = [mlp.gate_up_proj] if is_joined else [mlp.gate_proj, mlp.up_proj]
        head_norms = (
            [self._vector(mixer.q_norm.weight), self._vector(mixer.k_norm.weight)]
            if hasattr(mixer, "q_norm")
            else [None, None]
        )
        window = None if config.model_type == "llama" else getattr(mixer, "sliding_window", config.sliding_window)
        return library.Layer(
            self._vector(layer.input_layernorm.weight),
            self._vector(layer.post_attention_layernorm.weight),
            *head_norms,
            self._matrix(qkv),
            self._matrix([mixer.o_proj]),
            self._matrix(gate_up, is_gated=True),
            self._matrix([mlp.down_proj]),
            library.Attention(config.num_attention_heads, window or 0, mixer.scaling),
        )

    def _vector(self, tensor: torch.Tensor) -> int:
        copy = tensor.data.to(torch.float32, copy=True)
        self._owned.append(copy)
        return copy.data_ptr()

    def _matrix(self, parts: list[Any], *, is_gated: bool = False) -> library.Matrix:
        def join(tensors: list[torch.Tensor]) -> torch.Tensor:
            joined = torch.cat(tensors)
            # A gated panel holds LANES rows of the gate, and the same rows of the up projection.
            return joined.unflatten(0, (2, -1, LANES)).transpose(0, 1).flatten(0, 2) if is_gated else joined

        bias = None if parts[0].bias is None else join([part.bias.data for part in parts])
        linear = NativeLinear(join([part.weight.data for part in parts]), bias)
        self._owned.append(linear)
        for part in parts:
            discard(part.weight.data)
        return linear.matrix
