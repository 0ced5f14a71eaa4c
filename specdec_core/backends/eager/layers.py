"""The parts of a decoder layer. `models/spec.py` says what each computes, and names its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F

from specdec_core.backends.eager.delta_rule import delta_rule
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.mlp import Experts, Mlp
from specdec_core.backends.eager.ops import Angles, Norm
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.recurrent import advance
from specdec_core.models import spec as specs

UNIT_LENGTH_EPS = 1e-6  # the delta net's, whatever the model's norms use


@dataclass(frozen=True, slots=True)
class Context:
    """What all layers share in one forward."""

    batch: ForwardBatch
    cache: KvCache
    angles: Mapping[specs.Rope, Angles]
    layer_inputs: torch.Tensor | None


class Attention:
    def __init__(self, spec: specs.Attention, index: int, load: Loader) -> None:
        self.spec, self.kernels = spec, load.kernels
        self.kv_layer = index if spec.kv_layer is None else spec.kv_layer
        self.num_own_keys = spec.num_kv_heads if spec.kv_layer is None else 0
        self.qkv = load.linear(*dict.fromkeys(spec.projections))
        self.value_norm = Norm(torch.ones(spec.head_dim, device=load.device), None, load.spec.norm_eps, False)
        self.head_norms = self._head_norms(load) if spec.has_head_norms else None
        self.output_gate = load.linear("output_gate") if spec.has_output_gate else None
        self.output = load.linear_out("output")

    def __call__(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        spec, ops = self.spec, self.kernels.ops
        heads = self.qkv(x).unflatten(1, (-1, spec.head_dim))
        angles = context.angles[spec.rope] if spec.rope else None
        turned = ops.rotate(heads[:, : spec.num_heads + self.num_own_keys], angles, self.head_norms)
        queries, keys, values = turned[:, : spec.num_heads], None, None
        if self.num_own_keys:
            keys, values = turned[:, spec.num_heads :], heads[:, -spec.num_kv_heads :]
            if spec.has_value_norm:
                values = ops.norm(values.flatten(0, 1), self.value_norm).view(keys.shape)
        kv = context.cache[self.kv_layer]
        y = self.kernels.attend(context.batch, kv, queries, keys, values, spec.scale, spec.window).flatten(1)
        return self.output(y * self.output_gate(x).sigmoid() if self.output_gate else y)

    def _head_norms(self, load: Loader) -> Norm:
        """Those of the queries and the keys as one."""
        query, key = load.norm("query_norm"), load.norm("key_norm" if self.num_own_keys else "query_norm")

        def rows(of_query: torch.Tensor, of_key: torch.Tensor) -> torch.Tensor:
            return torch.stack([of_query] * self.spec.num_heads + [of_key] * self.num_own_keys)

        bias = None if query.bias is None or key.bias is None else rows(query.bias, key.bias)
        return replace(query, weight=rows(query.weight, key.weight), bias=bias)


class DeltaNet:
    """The products take the whole batch, and the plain recurrence takes one sequence at a time, in float32."""

    def __init__(self, spec: specs.DeltaNet, index: int, load: Loader) -> None:
        self.spec, self.index, self.kernels = spec, index, load.kernels
        self.inputs = load.linear("delta_qkv", "delta_beta", "delta_alpha")
        self.conv, self.rate, self.step = map(load.float32, ("delta_conv", "delta_rate", "delta_step"))
        self.norm = load.norm("delta_norm")
        self.output_gate = load.linear("output_gate")
        self.output = load.linear_out("output")

    def __call__(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        batch, inputs = context.batch, self.inputs(x)
        if self.kernels.recurrence:
            heads = self.kernels.recurrence(self.index, inputs, (self.conv, self.rate, self.step), batch)
        else:
            spans = zip(batch.recurrent, pairwise(batch.starts.tolist()), strict=True)
            heads = torch.cat(
                [
                    advance(step, self.index, self.spec, int(batch.positions[a]), inputs[a:b], self._rule)
                    for step, (a, b) in spans
                ]
            )
        y = self.kernels.ops.norm(heads.flatten(0, 1), self.norm).view(len(x), -1)
        return self.output((y * F.silu(self.output_gate(x).float())).to(x.dtype))

    def _rule(self, inputs: torch.Tensor, matrix: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """A `DeltaRule`."""
        spec = self.spec
        qkv = F.silu((inputs[:, : spec.conv_dim].float().unfold(0, spec.conv_size, 1) * self.conv).sum(-1))
        beta, alpha = inputs[spec.conv_size - 1 :, spec.conv_dim :].float().chunk(2, dim=1)
        qk, values = qkv.tensor_split([2 * spec.num_key_heads * spec.key_dim], dim=1)
        qk = qk.unflatten(1, (-1, spec.key_dim)).transpose(0, 1)
        qk = qk * (qk.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()
        queries, keys = qk.repeat_interleave(spec.num_value_heads // spec.num_key_heads, dim=0).chunk(2)
        outputs, state = delta_rule(
            queries * spec.key_dim**-0.5,
            keys,
            values.unflatten(1, (-1, spec.value_dim)).transpose(0, 1),
            beta.sigmoid().T[..., None],
            (self.rate * F.softplus(alpha + self.step)).T[..., None],
            qkv.new_zeros(spec.num_value_heads, spec.key_dim, spec.value_dim) if matrix is None else matrix[0],
        )
        return outputs.transpose(0, 1), state[None]


class Layer:
    def __init__(self, spec: specs.Layer, index: int, load: Loader) -> None:
        net, mlp = spec.attention, spec.mlp
        self.index, self.kernels, self.residual_scale = index, load.kernels, load.spec.residual_scale
        self.attention_norm, self.mlp_norm = load.norm("attention_norm"), load.norm("mlp_norm")
        self.attention = Attention(net, index, load) if isinstance(net, specs.Attention) else DeltaNet(net, index, load)
        self.mlp = Mlp(mlp, load) if isinstance(mlp, specs.Mlp) else Experts(mlp, load)
        self.has_separate_experts = isinstance(self.mlp, Experts) and not self.mlp.is_stacked
        self.post_norms = [load.norm(f"{name}_post_norm") for name in ("attention", "mlp") if spec.has_post_norms]
        if load.spec.layer_input_size:
            self.input_gate, self.input_down = load.linear("input_gate"), load.linear("input_down")
            self.input_norm = load.norm("input_norm")
        self.output_scale = load.float32("output_scale") if spec.has_output_scale else None

    def __call__(
        self, residual: torch.Tensor, update: torch.Tensor | None, context: Context, given: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Takes the last layer's update and returns its own, so that each addition can be fused with the next norm."""
        ops, scale = self.kernels.ops, self.residual_scale
        if update is not None:
            given = ops.add_and_norm(residual, update, scale, self.attention_norm)
        elif given is None:
            given = ops.norm(residual, self.attention_norm)
        update = self._after(0, self.attention(given, context))
        x = ops.add_and_norm(residual, update, scale, self.mlp_norm)
        update = self._after(1, self.mlp(x) if isinstance(self.mlp, Mlp) else self.mlp(x, residual))
        if context.layer_inputs is not None:
            gate = F.gelu(self.input_gate(residual.add_(update, alpha=scale)), approximate="tanh")
            update = ops.norm(self.input_down(gate * context.layer_inputs[:, self.index]), self.input_norm)
        if self.output_scale is None:
            return update
        residual.add_(update, alpha=scale).mul_(self.output_scale)
        return None

    def _after(self, block: int, update: torch.Tensor) -> torch.Tensor:
        return self.kernels.ops.norm(update, self.post_norms[block]) if self.post_norms else update
