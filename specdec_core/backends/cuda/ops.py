"""The Triton kernels as the `Ops` of the eager network, which then launches about a dozen kernels a layer."""

import torch

from specdec_core.backends.cuda import layer_kernels as kernels
from specdec_core.backends.cuda import routing
from specdec_core.backends.eager.ops import Angles, Norm, Ops
from specdec_core.models.layers import Experts, Mlp


class FusedOps(Ops):
    """What has no kernel, such as GPT-2's layer norm, stays in plain torch."""

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        if x.ndim != 2 or not _is_rms(norm):
            return super().norm(x, norm)
        return kernels.add_and_norm(x.contiguous(), None, 1.0, norm.weight, norm.eps)

    def add_and_norm(self, residual: torch.Tensor, update: torch.Tensor, scale: float, norm: Norm) -> torch.Tensor:
        if not _is_rms(norm):
            return super().add_and_norm(residual, update, scale, norm)
        return kernels.add_and_norm(residual, update, scale, norm.weight, norm.eps)

    def apply_rope(self, heads: torch.Tensor, angles: Angles | None, norm: Norm | None) -> torch.Tensor:
        if angles is None or (norm is not None and not _is_rms(norm)):
            return super().apply_rope(heads, angles, norm)
        weights, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        return kernels.apply_rope(heads, *angles, weights, eps)

    def activate(self, x: torch.Tensor, mlp: Mlp) -> torch.Tensor:
        return kernels.gate(x, mlp) if mlp.is_gated else super().activate(x, mlp)

    def route(self, scores: torch.Tensor, spec: Experts) -> tuple[torch.Tensor, torch.Tensor]:
        return routing.route(scores, spec.num_routed, renormalises=spec.renormalises)

    def sort_by_expert(
        self, x: torch.Tensor, chosen: torch.Tensor, places: torch.Tensor, num_experts: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        tokens, starts, rows = routing.sort_by_expert(chosen, places, num_experts)
        return x.index_select(0, tokens), starts, rows

    def combine(self, outputs: torch.Tensor, rows: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        return routing.combine(outputs, rows, shares)


def _is_rms(norm: Norm) -> bool:
    return not norm.subtracts_mean and norm.bias is None
