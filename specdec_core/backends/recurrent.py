"""Rollback for recurrent layers, whose state is a running sum and cannot be truncated as a KV cache can.

A draft token never enters the stored state. Its inputs wait beside the state, and the next forward folds in those
that were accepted. So a rollback of any depth costs a few rows of memory, and not a copy of the state for each token.
"""

from collections.abc import Callable
from itertools import pairwise

import torch

from specdec_core.backends.interface import ForwardBatch, LayerState, RecurrentStep
from specdec_core.models.layers import Recurrent

# One kind of layer's arithmetic: (inputs, matrix) -> (outputs, next matrix). It leaves `matrix` as it is. The first
# conv_size - 1 rows of `inputs` are earlier tokens', and get no output.
Recurrence = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def advance(batch: ForwardBatch, index: int, mixer: Recurrent, inputs: torch.Tensor, rule: Recurrence) -> torch.Tensor:
    """The outputs of layer `index` for a batch's inputs, one sequence at a time."""
    positions, outputs = batch.positions.tolist(), []
    for step, (start, end) in zip(batch.recurrent, pairwise(batch.starts.tolist()), strict=True):
        outputs.append(_advance_sequence(step, index, mixer, positions[start], inputs[start:end], rule))
    return torch.cat(outputs)


def _advance_sequence(
    step: RecurrentStep, index: int, mixer: Recurrent, position: int, new: torch.Tensor, rule: Recurrence
) -> torch.Tensor:
    overlap = mixer.conv_size - 1
    if (state := step.before.get(index)) is None:
        matrix = new.new_zeros(mixer.matrix_shape, dtype=torch.float32)
        state = LayerState(0, matrix, new.new_zeros(overlap, mixer.input_size))
    inputs = torch.cat([state.inputs[: overlap + position - state.length], new])  # drops the rejected tokens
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
