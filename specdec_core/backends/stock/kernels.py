"""The CPU's matrix kernels, and the choice among them. All compute in float32.

With torch's default kernel a forward costs in step with its width, and then no depth can pay.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from specdec_core.backends.cpu import library
from specdec_core.backends.cpu.linear import NativeLinear
from specdec_core.backends.hardware import discard
from specdec_core.errors import ConfigError

logger = logging.getLogger(__name__)

Kernel = Callable[[torch.Tensor, torch.Tensor | None], torch.nn.Module]  # (weight, bias) -> a linear layer

TRIAL_WEIGHTS = 24_000_000  # more than a cache holds. A smaller model gains nothing from a trial.
TRIAL_WIDTHS = (1, 6)
MARGIN = 1.5  # by which a later kernel must win, so that noise cannot flip the choice between two starts


class TorchLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight = weight.to(torch.float32, copy=True)
        self._bias = None if bias is None else bias.float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self._weight, self._bias)


class OnednnLinear(TorchLinear):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__(weight, bias)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight.contiguous(), max(TRIAL_WIDTHS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self._weight, self._bias, "none", [], "")


class FbgemmLinear(torch.nn.Module):
    """Holds float16, which keeps every bit of a 16-bit weight unless it is tiny (under 8e-6) or huge."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        if weight.dtype == torch.float32 or weight.abs().max() > torch.finfo(torch.float16).max:
            raise RuntimeError("float16 cannot hold these weights")
        bias = None if bias is None else bias.float()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x.contiguous(), self._packed)


KERNELS: dict[str, Kernel] = {  # in order of preference
    "native": NativeLinear,
    "fbgemm": FbgemmLinear,
    "onednn": OnednnLinear,
    "torch": TorchLinear,
}


def choose_kernel(model: torch.nn.Module, wanted: str) -> str:
    """Time the kernels that work here on the model's largest matrix, or check that the wanted one works."""
    largest = max((w for w in map(_weight_of, model.modules()) if w is not None), key=torch.numel)
    sample = largest[: TRIAL_WEIGHTS // largest.shape[1]]
    usable = [name for name in KERNELS if wanted in ("auto", name) and _works(name, sample)]
    if not usable:
        raise ConfigError(f"kernel: {wanted} does not work on this machine with these weights. Use auto.")
    if len(usable) == 1 or largest.numel() < TRIAL_WEIGHTS:
        return usable[0]
    times_s = _time_in_turns({name: KERNELS[name](sample, None) for name in usable}, sample.shape[1])
    logger.info("Kernel trial: %s", ", ".join(f"{name} {1000 * t:.1f} ms" for name, t in times_s.items()))
    return next(name for name in usable if times_s[name] <= MARGIN * min(times_s.values()))


def use_kernel(model: Any, name: str) -> None:
    """Swap every linear layer for the kernel's, and make the rest of the model float32."""
    kernel = KERNELS[name]
    num_users = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    for parent in list(model.modules()):
        for child_name, child in parent.named_children():
            if (weight := _weight_of(child)) is not None:
                setattr(parent, child_name, kernel(weight, None if child.bias is None else child.bias.data))
                if num_users[weight.data_ptr()] == 1:  # a tied weight is still needed
                    discard(child.weight.data)
            elif _are_experts(child):
                setattr(parent, child_name, PackedExperts(child, kernel))
    table = model.float().get_input_embeddings()
    if hasattr(table, "scalar_embed_scale"):  # Gemma's, which loading rounded to the checkpoint's precision
        table.embed_scale.fill_(table.scalar_embed_scale)


class PackedExperts(torch.nn.Module):
    """Stands in for a mixture's experts, which transformers keeps as two stacked tensors."""

    def __init__(self, experts: Any, kernel: Kernel) -> None:
        super().__init__()
        self._activate = experts.act_fn
        self._gate_ups = [kernel(weight, None) for weight in experts.gate_up_proj.data]
        self._downs = [kernel(weight, None) for weight in experts.down_proj.data]
        discard(experts.gate_up_proj.data)
        discard(experts.down_proj.data)

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            gate, up = self._gate_ups[expert](x[rows]).chunk(2, dim=-1)
            total.index_add_(0, rows, self._downs[expert](self._activate(gate) * up) * shares[rows, ranks, None])
        return total


def _are_experts(module: torch.nn.Module) -> bool:
    return type(module).__name__ in ("Qwen3MoeExperts", "Qwen3_5MoeExperts")


def _weight_of(module: Any) -> Any:
    """A linear layer's weight as [outputs, inputs], or None for any other module."""
    if type(module) is Conv1D:  # GPT-2's
        return module.weight.data.T
    return module.weight.data if type(module) is torch.nn.Linear else None


def _works(name: str, weight: torch.Tensor) -> bool:
    if name == "native":
        return library.is_available()
    try:
        KERNELS[name](weight[:16], None)(torch.zeros(1, weight.shape[1]))
    except (RuntimeError, AttributeError):  # neither FBGEMM nor oneDNN is in every build of torch
        return False
    return True


def _time_in_turns(layers: dict[str, torch.nn.Module], num_inputs: int) -> dict[str, float]:
    """Taking turns empties the cache between passes, and spreads a busy moment over all the kernels."""
    passes: dict[tuple[str, int], list[float]] = {}
    for width in TRIAL_WIDTHS * 7:
        for name, layer in layers.items():
            start_s = time.perf_counter()
            layer(torch.ones(width, num_inputs))
            passes.setdefault((name, width), []).append(time.perf_counter() - start_s)
    return {name: sum(min(passes[name, width]) for width in TRIAL_WIDTHS) for name in layers}
