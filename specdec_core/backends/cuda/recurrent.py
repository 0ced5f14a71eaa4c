"""The recurrent layers of a whole batch, in a fixed number of launches a layer.

A sequence's state is two tensors for all layers, and the kernels find them through a table of addresses. So a graph
serves any batch, and a state can still be shared with a fork or the prefix cache, since none is ever written twice.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
import triton

from specdec_core.backends.cuda import delta_net, short_conv
from specdec_core.backends.cuda.state_kernels import keep_inputs
from specdec_core.backends.eager.kernels import Recurrence, RecurrentLayer
from specdec_core.backends.interface import ForwardBatch, LayerState
from specdec_core.models.layers import DeltaNet, ShortConv
from specdec_core.models.spec import ModelSpec

KERNELS: dict[type, Callable[..., torch.Tensor]] = {DeltaNet: delta_net.advance, ShortConv: short_conv.advance}
CHANNELS = 1024  # that one program copies
ALL_LAYERS = 0  # the key of a `State`'s one entry


class FusedRecurrence(Recurrence):
    """Runs the recurrent layers on Triton kernels, for a model in which they are all alike."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        mixers = spec.recurrent_mixers
        (self._mixer,), self._layers, self._device = set(mixers.values()), list(mixers), device

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        """Allocate each sequence's next state, and give the batch its `state_table`."""
        overlap, positions, rows = self._mixer.conv_size - 1, batch.positions.tolist(), []
        for step, (start, end) in zip(batch.recurrent, pairwise(batch.starts.tolist()), strict=True):
            num_waiting = positions[start] + end - start - step.final_length
            step.after[ALL_LAYERS] = self._new_state(step.final_length, overlap + num_waiting)
            if step.snapshot_length:
                step.snapshot[ALL_LAYERS] = self._new_state(step.snapshot_length, overlap)
            rows.append(
                [word for state in (step.before, step.after, step.snapshot) for word in _words(state.get(ALL_LAYERS))]
            )
        return replace(batch, state_table=torch.tensor(rows).T.contiguous())

    def __call__(self, layer: RecurrentLayer, inputs: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        mixer, table, num_sequences = self._mixer, batch.state_table, len(batch.starts) - 1
        assert table is not None
        place = self._layers.index(layer.index)
        shared = (inputs.contiguous(), batch.positions, batch.starts, table, table.stride(0), place)
        output = KERNELS[type(mixer)](mixer, num_sequences, *shared, *layer.constants)
        grid = num_sequences, triton.cdiv(mixer.input_size, CHANNELS)
        keep_inputs[grid](*shared, CHANNELS=CHANNELS, WIDTH=mixer.input_size, CONV=mixer.conv_size)
        return output

    def _new_state(self, length: int, num_rows: int) -> LayerState:
        matrix = torch.empty(len(self._layers), *self._mixer.matrix_shape, device=self._device)
        return LayerState(length, matrix, matrix.new_empty(len(self._layers), num_rows, self._mixer.input_size))


def _words(state: LayerState | None) -> tuple[int, ...]:
    if state is None:
        return 0, 0, 0, 0
    return state.matrix.data_ptr(), state.inputs.data_ptr(), state.inputs.shape[1], state.length
