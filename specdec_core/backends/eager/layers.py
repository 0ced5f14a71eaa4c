"""The parts of a decoder layer. `models/spec.py` says what each computes, and names its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F

from specdec_core.backends.attention import Attend
from specdec_core.backends.eager.delta_rule import delta_rule
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.ops import Angles, Norm, Ops
from specdec_core.backends.experts import mix_experts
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
    attend: Attend
    ops: Ops


class Attention:
    def __init__(self, spec: specs.Attention, index: int, load: Loader) -> None:
        self.spec, self.index = spec, index
        self.qkv = load.linear("query", "key", "value")
        self.head_norms = self._head_norms(load) if spec.has_head_norms else None
        self.output_gate = load.linear("output_gate") if spec.has_output_gate else None
        self.output = load.linear("output")

    def __call__(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        spec = self.spec
        heads = self.qkv(x).unflatten(1, (-1, spec.head_dim))
        angles = context.angles[spec.rope] if spec.rope else None
        turned = context.ops.rotate(heads[:, : -spec.num_kv_heads], angles, self.head_norms)
        queries, keys, values = turned[:, : spec.num_heads], turned[:, spec.num_heads :], heads[:, -spec.num_kv_heads :]
        kv = context.cache[self.index]
        y = context.attend(context.batch, kv, queries, keys, values, spec.scale, spec.window).flatten(1)
        return self.output(y * self.output_gate(x).sigmoid() if self.output_gate else y)

    def _head_norms(self, load: Loader) -> Norm:
        """Those of the queries and the keys as one."""
        query, key = load.norm("query_norm"), load.norm("key_norm")

        def rows(of_query: torch.Tensor, of_key: torch.Tensor) -> torch.Tensor:
            return torch.stack([of_query] * self.spec.num_heads + [of_key] * self.spec.num_kv_heads)

        bias = None if query.bias is None or key.bias is None else rows(query.bias, key.bias)
        return replace(query, weight=rows(query.weight, key.weight), bias=bias)


class DeltaNet:
    """The products take the whole batch, and the recurrence takes one sequence at a time, in float32."""

    def __init__(self, spec: specs.DeltaNet, index: int, load: Loader) -> None:
        self.spec, self.index = spec, index
        self.inputs = load.linear("delta_qkv", "delta_beta", "delta_alpha")
        self.conv, self.rate, self.step = map(load.float32, ("delta_conv", "delta_rate", "delta_step"))
        self.norm = load.norm("delta_norm")
        self.output_gate = load.linear("output_gate")
        self.output = load.linear("output")

    def __call__(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        batch, inputs = context.batch, self.inputs(x)
        outputs = [
            advance(step, self.index, self.spec, int(batch.positions[start]), inputs[start:end], self._rule)
            for step, (start, end) in zip(batch.recurrent, pairwise(batch.starts.tolist()), strict=True)
        ]
        y = context.ops.norm(torch.cat(outputs), self.norm).flatten(1)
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


class Mlp:
    def __init__(self, spec: specs.Mlp, load: Loader) -> None:
        self.spec = spec
        self.up = load.linear("gate", "up") if spec.is_gated else load.linear("up")
        self.down = load.linear("down")

    def __call__(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        return self.down(context.ops.activate(self.up(x), self.spec))


class Experts:
    def __init__(self, spec: specs.Experts, load: Loader) -> None:
        self.spec = spec
        self.router = load.linear("router")
        self.experts = [Mlp(spec.expert, load.under(f"experts.{index}")) for index in range(spec.num_experts)]
        self.shared = (Mlp(spec.shared, load.under("shared")), load.linear("shared_router")) if spec.shared else None

    def __call__(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        shares, chosen = self.router(x).float().softmax(-1).topk(self.spec.num_routed)
        if self.spec.renormalises:
            shares = shares / shares.sum(-1, keepdim=True)
        y = mix_experts(x, chosen, shares, lambda index, rows: self.experts[index](rows, context))
        if self.shared:
            mlp, router = self.shared
            y += mlp(x, context) * router(x).sigmoid()
        return y


class Layer:
    def __init__(self, spec: specs.Layer, index: int, load: Loader) -> None:
        attention, mlp = spec.attention, spec.mlp
        self.attention_norm = load.norm("attention_norm")
        self.attention = (
            Attention(attention, index, load)
            if isinstance(attention, specs.Attention)
            else DeltaNet(attention, index, load)
        )
        self.attention_post_norm = load.norm("attention_post_norm") if spec.has_post_norms else None
        self.mlp_norm = load.norm("mlp_norm")
        self.mlp = Mlp(mlp, load) if isinstance(mlp, specs.Mlp) else Experts(mlp, load)
        self.mlp_post_norm = load.norm("mlp_post_norm") if spec.has_post_norms else None
        self.residual_scale = load.spec.residual_scale

    def __call__(self, residual: torch.Tensor, update: torch.Tensor, context: Context) -> torch.Tensor:
        """Takes the last layer's update and returns its own, so that each addition can be fused with the next norm."""
        for norm, block, post_norm in (
            (self.attention_norm, self.attention, self.attention_post_norm),
            (self.mlp_norm, self.mlp, self.mlp_post_norm),
        ):
            update = block(context.ops.add_and_norm(residual, update, self.residual_scale, norm), context)
            if post_norm is not None:
                update = context.ops.norm(update, post_norm)
        return update
