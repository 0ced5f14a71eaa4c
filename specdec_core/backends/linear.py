"""Linear layers on torch's own matrix kernels, for where the native ones are not used.

On a CPU, a forward on the default kernel costs in step with its width, and then no depth can pay. The others do better.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

Linear = Callable[[torch.Tensor], torch.Tensor]

TYPICAL_WIDTH = 6  # oneDNN lays a matrix out for one width
FLOAT16_STEP = 2.0**-24  # between its smallest numbers


@dataclass(frozen=True, slots=True)
class LinearKernel:
    name: str
    linear: Callable[[Any, torch.Tensor | None], Linear]  # from a matrix and its bias
    takes_stored: bool = False  # the matrix is a `Stored`, and not a tensor in the dtype of the arithmetic


def _torch(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    return lambda x: F.linear(x, weight, bias)


def _onednn(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_WIDTH)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, bias, "none", [], "")


def _fbgemm(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    """Holds float16 and computes in float32. A matrix that float16 would round is left to the default kernel."""
    if any((rows.half() - rows).abs().max() > FLOAT16_STEP for rows in weight.split(256)):
        return _torch(weight, bias)
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x.contiguous(), packed)


FBGEMM = LinearKernel("fbgemm", _fbgemm)
ONEDNN = LinearKernel("onednn", _onednn)
TORCH = LinearKernel("torch", _torch)


def works(kernel: LinearKernel) -> bool:
    """Neither FBGEMM nor oneDNN is in every build of torch, or runs on every processor."""
    try:
        kernel.linear(torch.zeros(16, 16), None)(torch.zeros(1, 16))
    except (RuntimeError, AttributeError):
        return False
    return True
