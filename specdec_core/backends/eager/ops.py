"""The operations between a layer's matrix products: norms, RoPE, activations and routing."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from specdec_core.backends import attention
from specdec_core.models.layers import Experts, Mlp

Angles = tuple[torch.Tensor, torch.Tensor]  # RoPE's cosines and sines, each float32 [num_tokens, num_pairs]


@dataclass(frozen=True, slots=True)
class Norm:
    weight: torch.Tensor  # float32, like the bias: [size], or [heads, size] with a row for each head
    bias: torch.Tensor | None
    eps: float
    subtracts_mean: bool


class Ops:
    """These operations in plain torch. Each keeps the dtype of its input."""

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        y = x.float()
        if norm.subtracts_mean:
            y = y - y.mean(-1, keepdim=True)
        y = F.rms_norm(y, y.shape[-1:], eps=norm.eps) * norm.weight
        return (y if norm.bias is None else y + norm.bias).to(x.dtype)

    def add_and_norm(self, residual: torch.Tensor, update: torch.Tensor, scale: float, norm: Norm) -> torch.Tensor:
        """Add `scale * update` to `residual` in place, and return the norm of the sum."""
        return self.norm(residual.add_(update, alpha=scale), norm)

    def apply_rope(self, heads: torch.Tensor, angles: Angles | None, norm: Norm | None) -> torch.Tensor:
        """The norm, then RoPE, on [num_tokens, heads, head_dim]."""
        if norm is not None:
            heads = self.norm(heads, norm)
        return heads if angles is None else attention.apply_rope(heads, *angles)

    def activate(self, x: torch.Tensor, mlp: Mlp) -> torch.Tensor:
        """Apply an MLP's activation. If it is gated, a row of `x` is the outputs of `gate`, then those of `up`."""
        gate = x[:, : mlp.size]
        if mlp.clamp:
            gate, up = gate.clamp(max=mlp.clamp), x[:, mlp.size :].clamp(-mlp.clamp, mlp.clamp)
            return gate * (mlp.alpha * gate).sigmoid() * (up + 1)
        active = F.silu(gate) if mlp.activation == "silu" else F.gelu(gate, approximate="tanh")
        return active * x[:, mlp.size :] if mlp.is_gated else active

    def route(self, scores: torch.Tensor, spec: Experts) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's float32 routing weights and its int64 experts, both [tokens, num_routed]."""
        shares, chosen = scores.float().softmax(-1).topk(spec.num_routed)
        if spec.renormalises:
            shares = shares / shares.sum(-1, keepdim=True)
        return shares, chosen

    def sort_by_expert(
        self, x: torch.Tensor, chosen: torch.Tensor, places: torch.Tensor, num_experts: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The rows of `x` grouped by `places[expert]`, where each group starts, and the row of each choice."""
        sorted_places, order = places[chosen.flatten()].sort(stable=True)
        starts = torch.searchsorted(sorted_places, torch.arange(num_experts + 1, device=x.device))
        return x[order // chosen.shape[1]], starts, order.argsort().view_as(chosen)

    def combine(self, outputs: torch.Tensor, rows: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """The weighted sum of each token's rows of the experts' outputs."""
        return (outputs[rows] * shares[..., None]).sum(1).to(outputs.dtype)
