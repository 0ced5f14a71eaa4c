"""Brings a model's tensors to their device and dtype, a slice at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch

from specdec_core.backends.eager.kernels import Kernels
from specdec_core.backends.eager.matrices import DeviceMatrix, format_of, read_slices
from specdec_core.backends.eager.ops import Angles, Norm
from specdec_core.backends.expert_cache import ExpertCache
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.linear import Linear, LinearKernel
from specdec_core.backends.ranks import Ranks
from specdec_core.models.layers import Rope
from specdec_core.models.spec import ModelSpec
from specdec_core.weights.interface import Weights, read_float32
from specdec_core.weights.matrices import as_tensor


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """What all layers share in one forward."""

    batch: ForwardBatch
    cache: KvCache
    angles: Mapping[Rope, Angles]
    layer_inputs: torch.Tensor | None


@dataclass(frozen=True, slots=True)
class Loader:
    spec: ModelSpec
    weights: Weights
    dtype: torch.dtype
    device: torch.device
    kernel: LinearKernel
    kernels: Kernels = field(default_factory=Kernels)
    packs: bool = False  # quantised matrices stay so, and a layer's experts are stacked
    ranks: Ranks | None = None
    experts: ExpertCache | None = None
    prefix: str = ""

    def under(self, prefix: str) -> "Loader":
        return replace(self, prefix=self.prefix + prefix)

    def float32(self, name: str) -> torch.Tensor:
        return read_float32(self.weights, self.prefix + name).to(self.device, copy=True)

    def norm(self, name: str) -> Norm:
        return Norm(self.float32(name), self.bias(name), self.spec.norm_eps, self.spec.norm == "layer")

    def bias(self, name: str) -> torch.Tensor | None:
        return self.float32(f"{name}.bias") if f"{self.prefix}{name}.bias" in self.weights else None

    def matrix(self, *names: str) -> torch.Tensor:
        """These matrices stacked as one, and dequantised."""
        shapes = [self.weights.shape(self.prefix + name) for name in names]
        joined = torch.empty(sum(each[0] for each in shapes), shapes[0][1], dtype=self.dtype, device=self.device)
        start = 0
        for stored in read_slices(self.weights, [self.prefix + name for name in names]):
            joined[start : start + stored.shape[0]] = as_tensor(stored)
            start += stored.shape[0]
        return joined

    def packed(self, *names: str) -> DeviceMatrix:
        return DeviceMatrix(self.weights, [self.prefix + name for name in names], self.dtype, self.device)

    def is_packed(self, name: str) -> bool:
        return self.packs and format_of(self.weights, self.prefix + name).bits > 0

    def linear(self, *names: str) -> Linear:
        """One layer whose outputs are those of all, side by side. Those that are quantised differently stay apart."""
        if self.kernel.takes_stored:
            parts = [self.kernel.linear(self.weights.read(self.prefix + name), self.bias(name)) for name in names]
        elif any(map(self.is_packed, names)):
            groups = groupby(names, lambda name: format_of(self.weights, self.prefix + name))
            parts = [self._joined(*alike) for _, alike in groups]
        else:
            parts = [self._joined(*names)]
        return parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], dim=-1)

    def linear_out(self, name: str) -> Linear:
        """The linear layer that ends a block. With several ranks, it gathers both its inputs and its outputs."""
        linear, ranks = self.linear(name), self.ranks
        return linear if ranks is None else lambda x: ranks.all_gather(linear(ranks.all_gather(x)))

    def _joined(self, *names: str) -> Linear:
        biases, bias = [self.bias(name) for name in names], None
        if any(each is not None for each in biases):
            sizes = [self.weights.shape(self.prefix + name)[0] for name in names]
            filled = [
                torch.zeros(n, device=self.device) if b is None else b for n, b in zip(sizes, biases, strict=True)
            ]
            bias = torch.cat(filled).to(self.dtype)
        if not self.is_packed(names[0]):
            return self.kernel.linear(self.matrix(*names), bias)
        matrix, kernels = self.packed(*names), self.kernels
        return lambda x: kernels.multiply(matrix, x) if bias is None else kernels.multiply(matrix, x) + bias
