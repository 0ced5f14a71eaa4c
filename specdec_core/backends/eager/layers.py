"""A decoder layer in plain torch. `models/layers/` says what each block computes, and names its tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from specdec_core.backends.eager.delta_net import EagerDeltaNet
from specdec_core.backends.eager.loader import ForwardContext, Loader
from specdec_core.backends.eager.mlp import EagerExperts, EagerMlp
from specdec_core.backends.eager.ops import Norm
from specdec_core.backends.eager.short_conv import EagerShortConv
from specdec_core.models.layers import Attention, DeltaNet, Experts, Layer, Mlp, ShortConv


class EagerAttention:
    def __init__(self, spec: Attention, index: int, loader: Loader) -> None:
        self.spec, self.kernels = spec, loader.kernels
        self.kv_layer = index if spec.kv_layer is None else spec.kv_layer
        self.num_own_keys = spec.num_kv_heads if spec.kv_layer is None else 0
        self.qkv = loader.linear(*dict.fromkeys(spec.projections))
        self.value_norm = Norm(torch.ones(spec.head_dim, device=loader.device), None, loader.spec.norm_eps, False)
        self.head_norms = self._head_norms(loader) if spec.has_head_norms else None
        self.output_gate = loader.linear("output_gate") if spec.has_output_gate else None
        self.sinks = [loader.float32("sinks")] if spec.has_sinks else []
        self.output = loader.linear_out("output")

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        spec, ops = self.spec, self.kernels.ops
        heads = self.qkv(x).unflatten(1, (-1, spec.head_dim))
        angles = context.angles[spec.rope] if spec.rope else None
        rotated = ops.apply_rope(heads[:, : spec.num_heads + self.num_own_keys], angles, self.head_norms)
        queries, keys, values = rotated[:, : spec.num_heads], None, None
        if self.num_own_keys:
            keys, values = rotated[:, spec.num_heads :], heads[:, -spec.num_kv_heads :]
            if spec.has_value_norm:
                values = ops.norm(values.flatten(0, 1), self.value_norm).view(keys.shape)
        kv = context.cache[self.kv_layer]
        y = self.kernels.attend(context.batch, kv, queries, keys, values, spec.scale, spec.window, *self.sinks)
        y = y.flatten(1)
        return self.output(y * self.output_gate(x).sigmoid() if self.output_gate else y)

    def _head_norms(self, loader: Loader) -> Norm:
        """The norms of all query and key heads as one, with a row of weights for each head."""
        query, key = loader.norm("query_norm"), loader.norm("key_norm" if self.num_own_keys else "query_norm")

        def rows(of_query: torch.Tensor, of_key: torch.Tensor) -> torch.Tensor:
            return torch.stack([of_query] * self.spec.num_heads + [of_key] * self.num_own_keys)

        bias = None if query.bias is None or key.bias is None else rows(query.bias, key.bias)
        return replace(query, weight=rows(query.weight, key.weight), bias=bias)


# The arithmetic of each kind of block.
MIXERS: dict[type, Callable[..., Any]] = {Attention: EagerAttention, DeltaNet: EagerDeltaNet, ShortConv: EagerShortConv}
MLPS: dict[type, Callable[..., Any]] = {Mlp: EagerMlp, Experts: EagerExperts}


class EagerLayer:
    def __init__(self, spec: Layer, index: int, loader: Loader) -> None:
        self.index, self.kernels, self.residual_scale = index, loader.kernels, loader.spec.residual_scale
        self.attention_norm, self.mlp_norm = loader.norm("attention_norm"), loader.norm("mlp_norm")
        self.mixer = MIXERS[type(spec.mixer)](spec.mixer, index, loader)
        self.mlp = MLPS[type(spec.mlp)](spec.mlp, loader)
        self.post_norms = [loader.norm(f"{name}_post_norm") for name in ("attention", "mlp") if spec.has_post_norms]
        if loader.spec.layer_input_size:
            self.input_gate, self.input_down = loader.linear("input_gate"), loader.linear("input_down")
            self.input_norm = loader.norm("input_norm")
        self.output_scale = loader.float32("output_scale") if spec.has_output_scale else None

    def __call__(
        self, residual: torch.Tensor, update: torch.Tensor | None, context: ForwardContext, given: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Run the layer. It adds the previous layer's last update itself, which fuses that addition with a norm.

        Returns its own last update, unless that has been added. Any `given` is what the mixer reads.
        """
        ops, scale = self.kernels.ops, self.residual_scale
        if update is not None:
            given = ops.add_and_norm(residual, update, scale, self.attention_norm)
        elif given is None:
            given = ops.norm(residual, self.attention_norm)
        update = self._after(0, self.mixer(given, context))
        x = ops.add_and_norm(residual, update, scale, self.mlp_norm)
        update = self._after(1, self.mlp(x, residual))
        if context.layer_inputs is not None:
            gate = F.gelu(self.input_gate(residual.add_(update, alpha=scale)), approximate="tanh")
            update = ops.norm(self.input_down(gate * context.layer_inputs[:, self.index]), self.input_norm)
        if self.output_scale is None:
            return update
        residual.add_(update, alpha=scale).mul_(self.output_scale)
        return None

    def _after(self, block: int, update: torch.Tensor) -> torch.Tensor:
        return self.kernels.ops.norm(update, self.post_norms[block]) if self.post_norms else update
