"""The native kernel of each kind of recurrent layer, as a `recurrent.Recurrence`. The structs are those of csrc/."""

import ctypes
from collections.abc import Callable
from ctypes import c_long, c_void_p
from typing import TYPE_CHECKING, Any

import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.models.layers import DeltaNet, ShortConv

if TYPE_CHECKING:
    from specdec_core.backends.cpu.loader import NativeBuilder


class NativeDeltaNet:
    has_silu_gate = True

    class Struct(ctypes.Structure):
        _fields_ = (
            *((name, c_void_p) for name in ("conv", "rate", "step")),
            ("norm", structs.Norm),
            *((name, c_long) for name in ("num_key_heads", "num_value_heads", "key_dim", "value_dim", "conv_size")),
        )

    def __init__(self, spec: DeltaNet, prefix: str, builder: "NativeBuilder") -> None:
        self._spec, self._num_threads = spec, builder.num_threads
        self._struct = self.Struct(
            builder.float32(prefix + "delta_conv", transposed=True),
            builder.float32(prefix + "delta_rate"),
            builder.float32(prefix + "delta_step"),
            builder.norm_struct(prefix + "delta_norm"),
            *(spec.num_key_heads, spec.num_value_heads, spec.key_dim, spec.value_dim, spec.conv_size),
        )

    def __call__(self, inputs: torch.Tensor, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        spec, state = self._spec, matrix.clone()
        heads = inputs.new_empty(len(inputs) - (spec.conv_size - 1), spec.num_value_heads * spec.value_dim)
        library.call("delta_rule", self._num_threads, self._struct, inputs, state, heads, len(heads))
        return heads, state


class NativeShortConv:
    has_silu_gate = False

    def __init__(self, spec: ShortConv, prefix: str, builder: "NativeBuilder") -> None:
        self._spec, self._num_threads = spec, builder.num_threads
        self._conv = builder.float32(prefix + "conv", transposed=True)

    def __call__(self, inputs: torch.Tensor, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        size, conv_size = self._spec.size, self._spec.conv_size
        outputs = inputs.new_empty(len(inputs) - (conv_size - 1), size)
        library.call("short_conv", self._num_threads, self._conv, inputs, outputs, len(outputs), size, conv_size)
        return outputs, matrix


RULES: dict[type, Callable[..., Any]] = {DeltaNet: NativeDeltaNet, ShortConv: NativeShortConv}
