"""A linear layer on the native matrix kernel."""

import torch
import torch.nn.functional as F

from specdec_core.backends.cpu import library
from specdec_core.backends.cpu.library import LANES, PANEL
from specdec_core.backends.hardware import lazy_zeros


class NativeLinear(torch.nn.Module):
    """Keeps the weight's own precision, and computes in float32."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        padding = -self.out_features % PANEL
        if padding:
            weight = F.pad(weight, (0, 0, 0, padding))
        self._bias = None if bias is None else F.pad(bias.float(), (0, padding))
        self._panels = _pack(weight)
        self.matrix = library.Matrix(
            self._panels.data_ptr(),
            library.address(self._bias),
            self.in_features,
            self.out_features,
            library.FORMATS[weight.dtype],
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.empty(*x.shape[:-1], self.out_features, dtype=torch.float32)
        library.call("linear", self.matrix, x.float().contiguous(), y, x.numel() // self.in_features)
        return y


def _pack(weight: torch.Tensor) -> torch.Tensor:
    """[outputs, inputs] -> [panel, inputs, PANEL], in the order that `load_strip` reads."""
    halves = weight.reshape(-1, 2, LANES, weight.shape[1])
    ordered = halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)
    return lazy_zeros(tuple(ordered.shape), weight.dtype).copy_(ordered)
