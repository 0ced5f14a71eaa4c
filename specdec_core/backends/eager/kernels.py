"""The operations that a faster kernel may stand in for. All of a model's layers share one set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from specdec_core.backends import attention
from specdec_core.backends.eager import matrices
from specdec_core.backends.eager.ops import Ops
from specdec_core.backends.interface import ForwardBatch


class Recurrence(Protocol):
    """The delta nets of a whole batch."""

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        """Give each sequence its next state, and the batch its `state_table`."""

    def __call__(
        self, index: int, inputs: torch.Tensor, constants: tuple[torch.Tensor, ...], batch: ForwardBatch
    ) -> torch.Tensor:
        """[tokens, value heads, value_dim] of layer `index`, whose constants are its convolution, rates and steps."""


@dataclass(slots=True)
class Kernels:
    """Plain torch, unless one is replaced."""

    attend: attention.Attend = attention.attend
    ops: Ops = field(default_factory=Ops)
    multiply: Callable[..., torch.Tensor] = matrices.multiply
    recurrence: Recurrence | None = None  # None: one sequence at a time
