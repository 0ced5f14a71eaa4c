"""Puts our own linear layers into a transformers model."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from specdec_core.backends.experts import mix_experts
from specdec_core.backends.hardware import discard
from specdec_core.backends.linear import Linear

MakeLinear = Callable[[torch.Tensor, torch.Tensor | None], Linear]  # from a weight and a bias, which it copies


def swap_linear_layers(model: torch.nn.Module, make_linear: Callable[..., Linear]) -> None:
    """`make_linear` is a `MakeLinear` that takes the module's name first.

    Each weight's memory is given back as soon as it has been copied, so that the model is never held twice.
    """
    num_users = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if not (weights := matrices_of(child)):
                continue
            swapped = SwappedExperts if _are_experts(child) else SwappedLinear
            setattr(parent, name, swapped(child, partial(make_linear, name)))
            for weight in weights:
                if num_users[weight.data_ptr()] == 1:  # a tied weight is still needed
                    discard(weight.data)


def matrices_of(module: Any) -> list[torch.nn.Parameter]:
    """The weights that `swap_linear_layers` takes out of this module."""
    if _are_experts(module):
        return [getattr(module, _up_name(module)), module.down_proj]
    return [module.weight] if type(module) in (torch.nn.Linear, Conv1D) else []


class SwappedLinear(torch.nn.Module):
    def __init__(self, layer: Any, make_linear: MakeLinear) -> None:
        super().__init__()
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        self._linear = make_linear(weight, None if layer.bias is None else layer.bias.data)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._linear(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])


class SwappedExperts(torch.nn.Module):
    """transformers stacks a mixture's experts in two tensors, and describes their layout in attributes."""

    def __init__(self, experts: Any, make_linear: MakeLinear) -> None:
        super().__init__()
        self._ups = self._take(experts, _up_name(experts), make_linear)
        self._downs = self._take(experts, "down_proj", make_linear)
        self.experts = experts  # what is left of it: the activation, and any norm

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return mix_experts(hidden_states, top_k_index, top_k_weights, self._run)

    def _run(self, index: int, x: torch.Tensor) -> torch.Tensor:
        experts = self.experts
        activate = experts._apply_gate if experts.has_gate else experts.act_fn
        y = self._downs[index](activate(self._ups[index](x)))
        if experts.has_post_expert_norm:
            return experts._apply_post_expert_norm(y, torch.full((len(y),), index, device=y.device))
        return y

    @staticmethod
    def _take(experts: Any, name: str, make_linear: MakeLinear) -> list[Linear]:
        stack = getattr(experts, name).data
        biases = getattr(experts, f"{name}_bias").data if experts.has_bias else [None] * len(stack)
        delattr(experts, name)
        return list(map(make_linear, stack.mT if experts.is_transposed else stack, biases))


def _are_experts(module: Any) -> bool:
    """Of any class that transformers decorates with `use_experts_implementation`."""
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def _up_name(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"
