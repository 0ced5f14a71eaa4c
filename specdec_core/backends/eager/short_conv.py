"""LFM2's gated short convolution in plain torch."""

import torch

from specdec_core.backends.eager.loader import ForwardContext, Loader
from specdec_core.models.layers import ShortConv


class EagerShortConv:
    def __init__(self, spec: ShortConv, index: int, loader: Loader) -> None:
        self.spec, self.index, self.kernels = spec, index, loader.kernels
        self.inputs = loader.linear(*spec.input_matrices)
        self.constants: tuple[torch.Tensor, ...] = (loader.float32("conv"),)
        self.output = loader.linear_out("output")

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        return self.output(self.kernels.recurrence(self, self.inputs(x), context.batch).to(x.dtype))

    def rule(self, inputs: torch.Tensor, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        queries, keys, values = inputs.float().chunk(3, dim=1)
        windows = (keys * values).unfold(0, self.spec.conv_size, 1)
        return queries[self.spec.conv_size - 1 :] * (windows * self.constants[0]).sum(-1), matrix
