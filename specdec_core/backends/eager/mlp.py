"""A layer's MLP: dense, or routed among experts that are loaded one by one, stacked, or streamed."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.matrices import format_of
from specdec_core.backends.expert_cache import ExpertCache
from specdec_core.backends.experts import mix_experts
from specdec_core.models.layers import Experts, Mlp


class EagerMlp:
    waits_for_device = False

    def __init__(self, spec: Mlp, loader: Loader) -> None:
        self.spec, self.kernels = spec, loader.kernels
        self.up = loader.linear("gate", "up") if spec.is_gated else loader.linear("up")
        self.down = loader.linear_out("down")

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self.down(self.kernels.ops.activate(self.up(x), self.spec))


class EagerExperts:
    def __init__(self, spec: Experts, loader: Loader) -> None:
        self.spec, self.kernels, self.ranks = spec, loader.kernels, loader.ranks
        self.router = loader.linear("router")
        self.shared = spec.shared and EagerMlp(spec.shared, loader.under("shared."))
        if spec.has_own_norms:
            self.scales, router_norm = loader.float32("expert_scales"), loader.norm("router_norm")
            self.router_norm = replace(router_norm, weight=router_norm.weight / math.sqrt(loader.spec.hidden_size))
            self.norm, self.post_norm = loader.norm("experts_norm"), loader.norm("experts_post_norm")
            self.shared_post_norm = loader.norm("shared_post_norm")
        elif spec.shared:
            self.shared_router = loader.linear("shared_router")
        whole = replace(loader, ranks=None)  # an expert is not shared among ranks
        self.waits_for_device = not _can_stack(spec, whole)
        self.mix = _SeparateExperts(spec, whole) if self.waits_for_device else _StackedExperts(spec, whole)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        spec, norm = self.spec, self.kernels.ops.norm
        scores = self.router(norm(residual, self.router_norm) if spec.has_own_norms else x)
        shares, chosen = self.kernels.ops.route(scores, spec)
        if spec.has_own_norms:
            y = self.mix(norm(residual, self.norm), chosen, shares * self.scales[chosen])
        else:
            y = self.mix(x, chosen, shares)
        y = self.ranks.all_reduce(y) if self.ranks else y
        if self.shared and spec.has_own_norms:
            return norm(y, self.post_norm) + norm(self.shared(x), self.shared_post_norm)
        return y + self.shared(x) * self.shared_router(x).sigmoid() if self.shared else y


def _can_stack(spec: Experts, loader: Loader) -> bool:
    if not loader.packs or loader.experts or not spec.local_experts:
        return False
    for parts in (spec.expert.matrices[:-1], ["down"]):
        names = [f"{loader.prefix}experts.{index}.{part}" for index in spec.local_experts for part in parts]
        if len({format_of(loader.weights, name) for name in names}) > 1:
            return False
    return True


class _StackedLinear:
    """One linear layer of each expert. Rows starts[e] to starts[e + 1] take expert e, and any later ones give zeros."""

    def __init__(self, names: list[str], num_experts: int, loader: Loader) -> None:
        self.matrix, self.kernels = loader.packed(*names), loader.kernels
        biases = [bias for name in names if (bias := loader.bias(name)) is not None]
        self.biases = F.pad(torch.cat(biases).view(num_experts, -1), (0, 0, 0, 1)).to(loader.dtype) if biases else None

    def __call__(self, x: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        y = self.kernels.multiply(self.matrix, x, starts)
        if self.biases is None:
            return y
        return y + self.biases[torch.searchsorted(starts, torch.arange(len(x), device=x.device), right=True) - 1]


class _StackedExperts:
    """All experts in two products, with no wait for the device."""

    def __init__(self, spec: Experts, loader: Loader) -> None:
        self.spec, self.kernels = spec, loader.kernels
        ups = ("gate", "up") if spec.expert.is_gated else ("up",)
        local = spec.local_experts
        self.up = _StackedLinear([f"experts.{index}.{part}" for index in local for part in ups], len(local), loader)
        self.down = _StackedLinear([f"experts.{index}.down" for index in local], len(local), loader)
        places = [local.index(index) if index in local else len(local) for index in range(spec.num_experts)]
        self.places = torch.tensor(places, device=loader.device)  # another rank's experts sort last

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        ops = self.kernels.ops
        inputs, starts, rows = ops.sort_by_expert(x, chosen, self.places, len(self.spec.local_experts))
        inner = ops.activate(self.up(inputs, starts), self.spec.expert)
        return ops.combine(self.down(inner, starts), rows, shares)


class _SeparateExperts:
    """One product for each expert that has tokens, which the host must first learn from the device."""

    def __init__(self, spec: Experts, loader: Loader) -> None:
        self.cache: ExpertCache | None = loader.experts
        self.streamed = {
            index: _StreamedExpert(spec.expert, loader.under(f"experts.{index}.")) for index in spec.local_experts
        }
        self.loaded = {} if self.cache else {index: each.read(keeps=True) for index, each in self.streamed.items()}

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        wanted = [index for index in chosen.unique().tolist() if index in self.streamed] if self.cache else []
        ready = {} if self.cache else self.loaded

        def run(index: int, rows: torch.Tensor) -> torch.Tensor:
            if index not in self.streamed:
                return torch.zeros_like(rows)
            if self.cache and index not in ready:
                ready.clear()
                rest = wanted[wanted.index(index) :]
                ready.update(zip(rest, self.cache.fetch([self.streamed[each] for each in rest]), strict=False))
            return ready[index](rows)

        return mix_experts(x, chosen, shares, run)


class _StreamedExpert:
    """Implements `Expert`."""

    is_lazy = False

    def __init__(self, spec: Mlp, loader: Loader) -> None:
        self._spec, self._load = spec, loader
        self.num_bytes = len(spec.matrices) * spec.size * loader.spec.hidden_size * loader.dtype.itemsize
        if loader.experts and loader.is_packed("up"):
            self.num_bytes //= loader.dtype.itemsize  # a byte for a code of 8 bits, or for one of 4 and its scales

    def read(self, *, keeps: bool) -> EagerMlp:
        return EagerMlp(self._spec, self._load)
