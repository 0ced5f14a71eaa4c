"""Llama-shaped models in a dozen kernels a layer. transformers' code launches about four times as many."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from specdec_core.backends.cpu.network import FAMILIES
from specdec_core.backends.cuda.attention import attend
from specdec_core.backends.cuda.layer_kernels import add_and_norm, gate, rotate_heads
from specdec_core.backends.interface import ForwardBatch, Output, kv_shape_of
from specdec_core.backends.kv_cache import KvCache, KvLayer

Linear = tuple[torch.Tensor, torch.Tensor | None]  # weight and bias


def supports(model: Any) -> bool:
    return model.config.model_type in FAMILIES and model.config.hidden_act == "silu"


@dataclass(frozen=True, kw_only=True, slots=True)
class _Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    head_norms: torch.Tensor | None  # [query heads + key heads, head_dim]
    scale: float
    window: int
    out: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


class FusedNetwork:
    """Copies the weights of a transformers model to the device. Its batches must be there too."""

    state_bytes = 0

    def __init__(self, model: Any, device: torch.device) -> None:
        config, body = model.config, model.model
        self.kv_shape = kv_shape_of(config)
        self._device = device
        self._num_heads = config.num_attention_heads
        self._eps = config.rms_norm_eps
        self._embeddings = body.embed_tokens.weight.data.to(device)
        is_tied = model.lm_head.weight is body.embed_tokens.weight
        self._head = self._embeddings if is_tied else model.lm_head.weight.data.to(device)
        self._layers = [self._layer(layer, config) for layer in body.layers]
        self._norm = body.norm.weight.data.to(device)
        # The context ends before RoPE would rescale, so these never change.
        self._frequencies = body.rotary_emb.inv_freq.to(device, torch.float32)
        self._rope_scale = body.rotary_emb.attention_scaling

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        angles = batch.positions[:, None] * self._frequencies
        rope = angles.cos() * self._rope_scale, angles.sin() * self._rope_scale
        residual = F.embedding(batch.token_ids, self._embeddings)
        x = torch.zeros_like(residual)
        for index, layer in enumerate(self._layers):
            x = add_and_norm(residual, x, layer.attention_norm, self._eps)
            x = F.linear(self._attend(x, layer, rope, batch, cache[index]), *layer.out)
            x = add_and_norm(residual, x, layer.mlp_norm, self._eps)
            x = F.linear(gate(F.linear(x, *layer.gate_up)), *layer.down)
        hidden = add_and_norm(residual, x, self._norm, self._eps)
        return Output(F.linear(hidden.index_select(0, batch.logit_rows), self._head).float(), hidden)

    def _attend(
        self, x: torch.Tensor, layer: _Layer, rope: tuple[torch.Tensor, torch.Tensor], batch: ForwardBatch, kv: KvLayer
    ) -> torch.Tensor:
        num_kv_heads = self.kv_shape.num_heads
        heads = F.linear(x, *layer.qkv).unflatten(1, (-1, self.kv_shape.head_dim))
        turned = rotate_heads(heads[:, :-num_kv_heads], *rope, layer.head_norms, self._eps)
        queries, keys, values = turned[:, :-num_kv_heads], turned[:, -num_kv_heads:], heads[:, -num_kv_heads:]
        return attend(batch, kv, queries, keys, values, layer.scale, layer.window).flatten(1)

    def _layer(self, layer: Any, config: Any) -> _Layer:
        mixer, mlp = layer.self_attn, layer.mlp
        is_joined = hasattr(mixer, "qkv_proj")  # as Phi-3 stores them
        window = None if config.model_type == "llama" else getattr(mixer, "sliding_window", config.sliding_window)
        head_norms = None
        if hasattr(mixer, "q_norm"):
            rows = [mixer.q_norm.weight] * self._num_heads + [mixer.k_norm.weight] * self.kv_shape.num_heads
            head_norms = torch.stack(rows).detach().to(self._device)
        return _Layer(
            attention_norm=layer.input_layernorm.weight.data.to(self._device),
            qkv=self._join([mixer.qkv_proj] if is_joined else [mixer.q_proj, mixer.k_proj, mixer.v_proj]),
            head_norms=head_norms,
            scale=mixer.scaling,
            window=window or 0,
            out=self._join([mixer.o_proj]),
            mlp_norm=layer.post_attention_layernorm.weight.data.to(self._device),
            gate_up=self._join([mlp.gate_up_proj] if is_joined else [mlp.gate_proj, mlp.up_proj]),
            down=self._join([mlp.down_proj]),
        )

    def _join(self, parts: list[Any]) -> Linear:
        """Joined on the host, so that no freed part leaves a hole in the card's memory."""
        weight = torch.cat([part.weight.data for part in parts]).to(self._device)
        bias = None if parts[0].bias is None else torch.cat([part.bias.data for part in parts]).to(self._device)
        return weight, bias
