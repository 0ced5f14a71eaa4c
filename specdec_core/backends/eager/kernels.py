"""The operations that a faster kernel may stand in for. All of a model's layers share one set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from specdec_core.backends import attention, recurrent
from specdec_core.backends.eager import matrices
from specdec_core.backends.eager.ops import Ops
from specdec_core.backends.interface import ForwardBatch
from specdec_core.models.layers import Recurrent


class RecurrentLayer(Protocol):
    index: int
    constants: tuple[torch.Tensor, ...]  # the float32 tensors that its recurrence reads

    @property
    def spec(self) -> Recurrent: ...

    def rule(self, inputs: torch.Tensor, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A `recurrent.Recurrence` in plain torch."""


class Recurrence:
    """Runs the recurrent layers of a batch, one sequence at a time."""

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        """Called once for each forward, before any layer."""
        return batch

    def __call__(self, layer: RecurrentLayer, inputs: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        return recurrent.advance(batch, layer.index, layer.spec, inputs, layer.rule)


@dataclass(slots=True)
class Kernels:
    """A model's kernels. Each starts as plain torch, and may be replaced at load."""

    attend: attention.Attend = attention.attend
    ops: Ops = field(default_factory=Ops)
    multiply: Callable[..., torch.Tensor] = matrices.multiply
    recurrence: Recurrence = field(default_factory=Recurrence)
