"""The Triton kernels as the `Ops` of the eager network, which then launches about a dozen kernels a layer."""

import torch

from specdec_core.backends.cuda import layer_kernels as kernels
from specdec_core.backends.eager.ops import Angles, Norm, Ops
from specdec_core.models.layers import Mlp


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
        return kernels.rotate_heads(heads, *angles, weights, eps)

    def activate(self, x: torch.Tensor, mlp: Mlp) -> torch.Tensor:
        return kernels.gate(x, is_gelu=mlp.activation == "gelu_tanh") if mlp.is_gated else super().activate(x, mlp)


def _is_rms(norm: Norm) -> bool:
    return not norm.subtracts_mean and norm.bias is None
