"""The delta nets of a whole batch in two launches a layer.

A sequence's state is two tensors for all layers, and the kernels find them through a table of addresses. So a graph
serves any batch, and a state can still be shared with a fork or the prefix cache, since none is ever written twice.
"""

from dataclasses import replace
from itertools import pairwise

import torch
import triton
import triton.language as tl

from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.recurrent import STATE_FIELDS, LayerState
from specdec_core.models.spec import DeltaNet, ModelSpec

VALUES = 32  # columns of a state that one program keeps in registers
CHANNELS = 1024
ALL_LAYERS = 0  # the key of a `State`'s one entry
BEFORE, AFTER, SNAPSHOT = (
    tl.constexpr(STATE_FIELDS.index(f"{name}_matrix")) for name in ("before", "after", "snapshot")
)
INPUTS, NUM_ROWS, LENGTH = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)  # past each of those


class FusedRecurrence:
    """Implements `Recurrence`."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        nets = {i: layer.attention for i, layer in enumerate(spec.layers) if isinstance(layer.attention, DeltaNet)}
        (self._net,), self._layers, self._device = set(nets.values()), list(nets), device

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        overlap, positions, rows = self._net.conv_size - 1, batch.positions.tolist(), []
        for step, (start, end) in zip(batch.recurrent, pairwise(batch.starts.tolist()), strict=True):
            num_waiting = positions[start] + end - start - step.final_length
            step.after[ALL_LAYERS] = self._new_state(step.final_length, overlap + num_waiting)
            if step.snapshot_length:
                step.snapshot[ALL_LAYERS] = self._new_state(step.snapshot_length, overlap)
            rows.append(
                [word for state in (step.before, step.after, step.snapshot) for word in _words(state.get(ALL_LAYERS))]
            )
        return replace(batch, state_table=torch.tensor(rows).T.contiguous())

    def __call__(
        self, index: int, inputs: torch.Tensor, constants: tuple[torch.Tensor, ...], batch: ForwardBatch
    ) -> torch.Tensor:
        net, table, num_sequences = self._net, batch.state_table, len(batch.starts) - 1
        assert table is not None
        shared = (inputs.contiguous(), batch.positions, batch.starts, table, table.stride(0), self._layers.index(index))
        sizes = {"WIDTH": inputs.shape[1], "CONV": net.conv_size}
        output = inputs.new_zeros((len(inputs), net.num_value_heads, net.value_dim), dtype=torch.float32)
        _advance[num_sequences, net.num_value_heads, triton.cdiv(net.value_dim, VALUES)](
            *shared,
            *constants,
            output,
            KEY_HEADS=net.num_key_heads,
            HEADS=net.num_value_heads,
            KEY_DIM=net.key_dim,
            VALUE_DIM=net.value_dim,
            KEYS=triton.next_power_of_2(net.key_dim),
            VALUES=VALUES,
            **sizes,
        )
        _keep_inputs[num_sequences, triton.cdiv(inputs.shape[1], CHANNELS)](*shared, CHANNELS=CHANNELS, **sizes)
        return output

    def _new_state(self, length: int, num_rows: int) -> LayerState:
        net, count = self._net, len(self._layers)
        matrix = torch.empty(count, net.num_value_heads, net.key_dim, net.value_dim, device=self._device)
        return LayerState(length, matrix, matrix.new_empty(count, num_rows, net.conv_dim + 2 * net.num_value_heads))


def _words(state: LayerState | None) -> tuple[int, ...]:
    if state is None or state.matrix is None:
        return 0, 0, 0, 0
    return state.matrix.data_ptr(), state.inputs.data_ptr(), state.inputs.shape[1], state.length


@triton.jit
def _when(mask, condition):
    """`mask & condition`, which Triton's interpreter cannot do for a scalar."""
    return mask.to(tl.int32) * condition.to(tl.int32) > 0


@triton.jit
def _tensor(fields, stride, field):
    return tl.load(fields + field * stride).to(tl.pointer_type(tl.float32))


@triton.jit
def _input(at, channels, mask, inputs, position, fields, stride, layer, WIDTH: tl.constexpr, CONV: tl.constexpr):
    """Channels of the token at position `at`: from this forward, from those that waited, or zeros before the first."""
    num_rows, length = tl.load(fields + (BEFORE + NUM_ROWS) * stride), tl.load(fields + (BEFORE + LENGTH) * stride)
    old = _tensor(fields, stride, BEFORE + INPUTS) + (layer * num_rows + at - length + CONV - 1) * WIDTH
    new = tl.load(inputs + (at - position) * WIDTH + channels, _when(mask, at >= position), 0.0).to(tl.float32)
    return new + tl.load(old + channels, _when(_when(mask, at < position), num_rows > 0), 0.0)


@triton.jit
def _convolved(
    at, channels, mask, conv, inputs, position, fields, stride, layer, WIDTH: tl.constexpr, CONV: tl.constexpr
):
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(CONV):
        x = _input(at - (CONV - 1) + tap, channels, mask, inputs, position, fields, stride, layer, WIDTH, CONV)
        total += x * tl.load(conv + channels * CONV + tap, mask, 0.0)
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=["stride", "layer"])
def _advance(
    inputs,
    positions,
    starts,
    table,
    stride,
    layer,
    conv,
    rates,
    steps,
    output,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    WIDTH: tl.constexpr,
    CONV: tl.constexpr,
):
    """One program for each sequence, value head and some of its channels. It goes on from the last token folded in."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start == end:
        return
    fields, position = table + sequence, tl.load(positions + start)
    inputs += start * WIDTH
    keys, values = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    cells = ((layer * HEADS + head) * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    has_state = tl.load(fields + BEFORE * stride) != 0
    state = tl.load(_tensor(fields, stride, BEFORE) + cells, _when(is_cell, has_state), 0.0)
    final, snapshot = tl.load(fields + (AFTER + LENGTH) * stride), tl.load(fields + (SNAPSHOT + LENGTH) * stride)
    own_keys = head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    own_values = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values
    both = tl.arange(0, 2)
    gate_channels = WIDTH - 2 * HEADS + head + both * HEADS
    stop = position + end - start
    for at in range(tl.load(fields + (BEFORE + LENGTH) * stride), stop + 1):
        if at == final:
            tl.store(_tensor(fields, stride, AFTER) + cells, state, is_cell)
        if (at == snapshot) & (snapshot > 0):
            tl.store(_tensor(fields, stride, SNAPSHOT) + cells, state, is_cell)
        if at < stop:
            query = _convolved(at, own_keys, is_key, conv, inputs, position, fields, stride, layer, WIDTH, CONV)
            key = _convolved(
                at, own_keys + KEY_HEADS * KEY_DIM, is_key, conv, inputs, position, fields, stride, layer, WIDTH, CONV
            )
            value = _convolved(at, own_values, is_value, conv, inputs, position, fields, stride, layer, WIDTH, CONV)
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
            gates = _input(at, gate_channels, both < 2, inputs, position, fields, stride, layer, WIDTH, CONV)
            beta = tl.sum(tl.where(both == 0, tl.sigmoid(gates), 0.0), 0)
            alpha = tl.sum(tl.where(both == 1, gates, 0.0), 0) + tl.load(steps + head)
            state *= tl.exp(tl.load(rates + head) * (tl.maximum(alpha, 0.0) + tl.log(1 + tl.exp(-tl.abs(alpha)))))
            state += key[:, None] * (beta * (value - tl.sum(state * key[:, None], 0)))[None, :]
            cell = ((start + at - position) * HEADS + head) * VALUE_DIM + values
            tl.store(output + cell, tl.sum(state * query[:, None], 0), _when(is_value, at >= position))


@triton.jit(do_not_specialize=["stride", "layer"])
def _keep_inputs(
    inputs, positions, starts, table, stride, layer, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, CONV: tl.constexpr
):
    """One program for each sequence and some channels. A state keeps the inputs of its last tokens and guesses."""
    sequence = tl.program_id(0)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start == end:
        return
    fields, position = table + sequence, tl.load(positions + start)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    mask = channels < WIDTH
    for state in tl.static_range(AFTER, SNAPSHOT + 1, SNAPSHOT - AFTER):
        num_rows = tl.load(fields + (state + NUM_ROWS) * stride)
        first = tl.load(fields + (state + LENGTH) * stride) - (CONV - 1)
        for row in range(0, num_rows):
            x = _input(
                first + row, channels, mask, inputs + start * WIDTH, position, fields, stride, layer, WIDTH, CONV
            )
            tl.store(_tensor(fields, stride, state + INPUTS) + (layer * num_rows + row) * WIDTH + channels, x, mask)
