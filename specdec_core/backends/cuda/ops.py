"""The Triton kernels as the `Ops` of the eager network, which then launches about a dozen kernels a layer."""

import torch
from triton import cdiv, next_power_of_2

from specdec_core.backends.cuda import layer_kernels, routing
from specdec_core.backends.eager.ops import Angles, Norm, Ops
from specdec_core.models.layers import Experts, Mlp

BLOCK = 1024  # elements that a program takes at once, where it does not need a whole row


class FusedOps(Ops):
    """`Ops` on Triton kernels. What has no kernel, such as GPT-2's layer norm, stays in plain torch."""

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        if x.ndim != 2 or not _is_rms(norm):
            return super().norm(x, norm)
        return _add_and_norm(x.contiguous(), None, 1.0, norm)

    def add_and_norm(self, residual: torch.Tensor, update: torch.Tensor, scale: float, norm: Norm) -> torch.Tensor:
        if not _is_rms(norm):
            return super().add_and_norm(residual, update, scale, norm)
        return _add_and_norm(residual, update, float(scale), norm)

    def apply_rope(self, heads: torch.Tensor, angles: Angles | None, norm: Norm | None) -> torch.Tensor:
        if angles is None or (norm is not None and not _is_rms(norm)):
            return super().apply_rope(heads, angles, norm)
        weights, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        (width, num_heads, size), num_pairs, output = heads.shape, angles[0].shape[1], heads.new_empty(heads.shape)
        layer_kernels.apply_rope[width, num_heads](
            heads, heads.stride(0), *angles, weights, output, eps, num_pairs, size, next_power_of_2(size), num_warps=1
        )
        return output

    def activate(self, x: torch.Tensor, mlp: Mlp) -> torch.Tensor:
        if not mlp.is_gated:
            return super().activate(x, mlp)
        output, is_gelu = x.new_empty((len(x), mlp.size)), mlp.activation == "gelu_tanh"
        layer_kernels.gate[len(x), cdiv(mlp.size, BLOCK)](x, output, mlp.size, BLOCK, is_gelu, mlp.clamp, mlp.alpha)
        return output

    def route(self, scores: torch.Tensor, spec: Experts) -> tuple[torch.Tensor, torch.Tensor]:
        shares = scores.new_empty((len(scores), spec.num_routed), dtype=torch.float32)
        chosen, sizes = torch.empty_like(shares, dtype=torch.int64), (scores.shape[1], spec.num_routed)
        routing.route[(len(scores),)](
            scores.contiguous(), shares, chosen, *sizes, spec.renormalises, *map(next_power_of_2, sizes), num_warps=1
        )
        return shares, chosen

    def sort_by_expert(
        self, x: torch.Tensor, chosen: torch.Tensor, places: torch.Tensor, num_experts: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        tokens, starts = chosen.new_empty(chosen.numel()), chosen.new_empty(num_experts + 1)
        rows = chosen.new_empty(chosen.shape)
        routing.sort_by_expert[(num_experts + 1,)](
            chosen.contiguous(), places, tokens, starts, rows, chosen.numel(), chosen.shape[1], BLOCK
        )
        return x.index_select(0, tokens), starts, rows

    def combine(self, outputs: torch.Tensor, rows: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        (num_tokens, num_routed), size = rows.shape, outputs.shape[1]
        combined = outputs.new_empty((num_tokens, size))
        routing.combine[num_tokens, cdiv(size, BLOCK)](
            outputs.contiguous(), rows, shares.contiguous(), combined, size, num_routed, BLOCK
        )
        return combined


def _add_and_norm(residual: torch.Tensor, update: torch.Tensor | None, scale: float, norm: Norm) -> torch.Tensor:
    (width, size), output = residual.shape, torch.empty_like(residual)
    layer_kernels.add_and_norm[(width,)](
        residual, update, scale, norm.weight, output, norm.eps, size, next_power_of_2(size), num_warps=8
    )
    return output


def _is_rms(norm: Norm) -> bool:
    return not norm.subtracts_mean and norm.bias is None
