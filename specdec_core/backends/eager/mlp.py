"""A layer's MLP: dense, or routed among experts that are loaded one by one, stacked, or streamed."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.matrices import form_of
from specdec_core.backends.expert_cache import ExpertCache
from specdec_core.backends.experts import mix_experts
from specdec_core.models.layers import Experts, Mlp


class EagerMlp:
    waits_for_device = False

    def __init__(self, spec: Mlp, load: Loader) -> None:
        self.spec, self.kernels = spec, load.kernels
        self.up = load.linear("gate", "up") if spec.is_gated else load.linear("up")
        self.down = load.linear_out("down")

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self.down(self.kernels.ops.activate(self.up(x), self.spec))


class EagerExperts:
    def __init__(self, spec: Experts, load: Loader) -> None:
        self.spec, self.kernels, self.ranks = spec, load.kernels, load.ranks
        self.router = load.linear("router")
        self.shared = spec.shared and EagerMlp(spec.shared, load.under("shared."))
        if spec.has_own_norms:
            self.scales, router_norm = load.float32("expert_scales"), load.norm("router_norm")
            self.router_norm = replace(router_norm, weight=router_norm.weight / math.sqrt(load.spec.hidden_size))
            self.norm, self.post_norm = load.norm("experts_norm"), load.norm("experts_post_norm")
            self.shared_post_norm = load.norm("shared_post_norm")
        elif spec.shared:
            self.shared_router = load.linear("shared_router")
        whole = replace(load, ranks=None)  # an expert is not shared among ranks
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
        y = self.ranks.sum(y) if self.ranks else y
        if self.shared and spec.has_own_norms:
            return norm(y, self.post_norm) + norm(self.shared(x), self.shared_post_norm)
        return y + self.shared(x) * self.shared_router(x).sigmoid() if self.shared else y


def _can_stack(spec: Experts, load: Loader) -> bool:
    if not load.packs or load.experts or not spec.local_experts:
        return False
    for parts in (spec.expert.matrices[:-1], ["down"]):
        names = [f"{load.prefix}experts.{index}.{part}" for index in spec.local_experts for part in parts]
        if len({form_of(load.weights, name) for name in names}) > 1:
            return False
    return True


class _StackedLinear:
    """One linear layer of each expert. Rows starts[e] to starts[e + 1] take expert e, and any later ones give zeros."""

    def __init__(self, names: list[str], num_experts: int, load: Loader) -> None:
        self.matrix, self.kernels = load.packed(*names), load.kernels
        biases = [bias for name in names if (bias := load.bias(name)) is not None]
        self.biases = F.pad(torch.cat(biases).view(num_experts, -1), (0, 0, 0, 1)).to(load.dtype) if biases else None

    def __call__(self, x: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        y = self.kernels.multiply(self.matrix, x, starts)
        if self.biases is None:
            return y
        return y + self.biases[torch.searchsorted(starts, torch.arange(len(x), device=x.device), right=True) - 1]


class _StackedExperts:
    """All experts in two products, with no wait for the device."""

    def __init__(self, spec: Experts, load: Loader) -> None:
        self.spec, self.kernels = spec, load.kernels
        ups = ("gate", "up") if spec.expert.is_gated else ("up",)
        local = spec.local_experts
        self.up = _StackedLinear([f"experts.{index}.{part}" for index in local for part in ups], len(local), load)
        self.down = _StackedLinear([f"experts.{index}.down" for index in local], len(local), load)
        places = [local.index(index) if index in local else len(local) for index in range(spec.num_experts)]
        self.places = torch.tensor(places, device=load.device)  # another rank's experts sort last

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        ops = self.kernels.ops
        inputs, starts, rows = ops.sort_by_expert(x, chosen, self.places, len(self.spec.local_experts))
        inner = ops.activate(self.up(inputs, starts), self.spec.expert)
        return ops.combine(self.down(inner, starts), rows, shares)


class _SeparateExperts:
    """One product for each expert that has tokens, which the host must first learn from the device."""

    def __init__(self, spec: Experts, load: Loader) -> None:
        self.cache: ExpertCache | None = load.experts
        self.streamed = {
            index: _StreamedExpert(spec.expert, load.under(f"experts.{index}.")) for index in spec.local_experts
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

    def __init__(self, spec: Mlp, load: Loader) -> None:
        self._spec, self._load = spec, load
        self.num_bytes = len(spec.matrices) * spec.size * load.spec.hidden_size * load.dtype.itemsize
        if load.experts and load.is_packed("up"):
            self.num_bytes //= load.dtype.itemsize  # a byte for a code of 8 bits, or for one of 4 and its scales

    def read(self, *, keeps: bool) -> EagerMlp:
        return EagerMlp(self._spec, self._load)
