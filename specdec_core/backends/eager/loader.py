"""Brings a model's tensors to their device and dtype, a slice at a time."""

from dataclasses import dataclass, replace

import torch

from specdec_core.backends.eager.ops import Norm
from specdec_core.backends.linear import Kernel, Linear
from specdec_core.models.spec import ModelSpec
from specdec_core.weights.interface import Weights, read_float32

SLICE_SIZE = 1 << 21  # weights read at once. Dequantising takes several float32 copies of them


@dataclass(frozen=True, slots=True)
class Loader:
    spec: ModelSpec
    weights: Weights
    dtype: torch.dtype
    device: torch.device
    kernel: Kernel
    prefix: str = ""

    def under(self, prefix: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def float32(self, name: str) -> torch.Tensor:
        return read_float32(self.weights, self.prefix + name).to(self.device, copy=True)

    def norm(self, name: str) -> Norm:
        return Norm(self.float32(name), self._bias(name), self.spec.norm_eps, self.spec.norm == "layer")

    def matrix(self, *names: str) -> torch.Tensor:
        """The rows of all, one after another. Quantised ones are expanded."""
        shapes = [self.weights.shape(self.prefix + name) for name in names]
        heights, width = [shape[0] for shape in shapes], shapes[0][1]
        joined = torch.empty(sum(heights), width, dtype=self.dtype, device=self.device)
        step = max(1, SLICE_SIZE // width)
        for name, part in zip(names, joined.split(heights), strict=True):
            for start in range(0, len(part), step):
                rows = slice(start, min(start + step, len(part)))
                stored = self.weights.read(self.prefix + name, rows)
                part[rows] = stored if isinstance(stored, torch.Tensor) else stored.dequantise()
        return joined

    def linear(self, *names: str) -> Linear:
        """One layer whose outputs are those of all, side by side."""
        biases = [self._bias(name) for name in names]
        if self.kernel.takes_stored:  # each may be quantised in its own way, so they stay apart
            stored = (self.weights.read(self.prefix + name) for name in names)
            parts = list(map(self.kernel.linear, stored, biases))
            return parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], dim=-1)
        if all(bias is None for bias in biases):
            return self.kernel.linear(self.matrix(*names), None)
        filled = [
            torch.zeros(self.weights.shape(self.prefix + name)[0], device=self.device) if bias is None else bias
            for name, bias in zip(names, biases, strict=True)
        ]
        return self.kernel.linear(self.matrix(*names), torch.cat(filled).to(self.dtype))

    def _bias(self, name: str) -> torch.Tensor | None:
        return self.float32(f"{name}.bias") if f"{self.prefix}{name}.bias" in self.weights else None
