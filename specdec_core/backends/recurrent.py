"""Gated delta net layers (Qwen3.5), whose state is a running sum and cannot simply be cut back.

So a guess never enters the stored state. Its inputs wait beside it, and the next forward folds in those
that survived. A rollback of any depth costs a few rows of memory, not a copy of the state for each guess.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from specdec_core.models.spec import DeltaNet, ModelSpec


@dataclass(frozen=True, slots=True)
class LayerState:
    length: int  # the tokens folded into `matrix`
    matrix: torch.Tensor | None  # [1, heads, key_dim, value_dim]; None before the first token
    inputs: torch.Tensor  # the last `kernel size - 1` of those tokens, for the convolution, then those that wait


State = dict[int, LayerState]  # by layer index. Never changed once a forward has built it, so it can be shared.

# The rows of `ForwardBatch.state_table`, which has a column for each sequence. Tensors are given by their addresses.
STATE_FIELDS = tuple(
    f"{state}_{name}"
    for state in ("before", "after", "snapshot")
    for name in ("matrix", "inputs", "num_rows", "length")
)


@dataclass(frozen=True, slots=True)
class RecurrentStep:
    """One sequence's passage through one forward."""

    before: State
    final_length: int  # fold up to here
    snapshot_length: int | None  # also keep the state at this length, for the prefix cache
    after: State = field(default_factory=dict)
    snapshot: State = field(default_factory=dict)


# (inputs, matrix) -> (outputs, next matrix). It continues from `matrix`, which it leaves as it is, over all but the
# first conv_size - 1 rows of `inputs`. A row of inputs is `delta_qkv`, `delta_beta` and `delta_alpha` of one token.
DeltaRule = Callable[[torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]


def advance(
    step: RecurrentStep, index: int, net: DeltaNet, position: int, new: torch.Tensor, rule: DeltaRule
) -> torch.Tensor:
    """The outputs of layer `index` for one sequence's `new` inputs, the first of which is at `position`."""
    overlap = net.conv_size - 1
    state = step.before.get(index) or LayerState(0, None, new.new_zeros(overlap, new.shape[1]))
    inputs = torch.cat([state.inputs[: overlap + position - state.length], new])  # rejected guesses go here
    length, matrix, outputs = state.length, state.matrix, []
    for stop in sorted({step.snapshot_length or length, step.final_length, position + len(new)}):
        if stop > length:
            output, matrix = rule(inputs[: overlap + stop - length], matrix)
            outputs.append(output)
            length, inputs = stop, inputs[stop - length :]
        if stop == step.snapshot_length:
            step.snapshot[index] = LayerState(stop, matrix, inputs[:overlap].clone())
        if stop == step.final_length:
            step.after[index] = LayerState(stop, matrix, inputs.clone())
    return torch.cat(outputs)[-len(new) :]


def state_bytes(spec: ModelSpec) -> int:
    """Of one sequence, in float32."""
    nets = [layer.attention for layer in spec.layers if isinstance(layer.attention, DeltaNet)]
    return sum(4 * (n.num_value_heads * n.key_dim * n.value_dim + (n.conv_size - 1) * n.conv_dim) for n in nets)
