"""The gated delta rule for a whole batch, in one launch."""

from typing import Any

import torch
import triton
import triton.language as tl

from specdec_core.backends.cuda.state_kernels import AFTER, BEFORE, LENGTH, SNAPSHOT, load_input, mask_if, state_tensor
from specdec_core.models.layers import DeltaNet

VALUES = 32  # columns of a state that one program keeps in registers


def advance(net: DeltaNet, num_sequences: int, inputs: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """Returns float32 [tokens, value heads, value_dim]."""
    output = inputs.new_zeros((len(inputs), net.num_value_heads, net.value_dim), dtype=torch.float32)
    _advance[num_sequences, net.num_value_heads, triton.cdiv(net.value_dim, VALUES)](
        inputs,
        *arguments,
        output,
        KEY_HEADS=net.num_key_heads,
        HEADS=net.num_value_heads,
        KEY_DIM=net.key_dim,
        VALUE_DIM=net.value_dim,
        KEYS=triton.next_power_of_2(net.key_dim),
        VALUES=VALUES,
        WIDTH=net.input_size,
        CONV=net.conv_size,
    )
    return output


@triton.jit
def _convolved(
    at, channels, mask, conv, inputs, position, fields, stride, layer, WIDTH: tl.constexpr, CONV: tl.constexpr
):
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(CONV):
        x = load_input(at - (CONV - 1) + tap, channels, mask, inputs, position, fields, stride, layer, WIDTH, CONV)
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
    state = tl.load(state_tensor(fields, stride, BEFORE) + cells, mask_if(is_cell, has_state), 0.0)
    final, snapshot = tl.load(fields + (AFTER + LENGTH) * stride), tl.load(fields + (SNAPSHOT + LENGTH) * stride)
    own_keys = head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    own_values = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values
    both = tl.arange(0, 2)
    gate_channels = WIDTH - 2 * HEADS + head + both * HEADS
    stop = position + end - start
    for at in range(tl.load(fields + (BEFORE + LENGTH) * stride), stop + 1):
        if at == final:
            tl.store(state_tensor(fields, stride, AFTER) + cells, state, is_cell)
        if (at == snapshot) & (snapshot > 0):
            tl.store(state_tensor(fields, stride, SNAPSHOT) + cells, state, is_cell)
        if at < stop:
            query = _convolved(at, own_keys, is_key, conv, inputs, position, fields, stride, layer, WIDTH, CONV)
            key = _convolved(
                at, own_keys + KEY_HEADS * KEY_DIM, is_key, conv, inputs, position, fields, stride, layer, WIDTH, CONV
            )
            value = _convolved(at, own_values, is_value, conv, inputs, position, fields, stride, layer, WIDTH, CONV)
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
            gates = load_input(at, gate_channels, both < 2, inputs, position, fields, stride, layer, WIDTH, CONV)
            beta = tl.sum(tl.where(both == 0, tl.sigmoid(gates), 0.0), 0)
            alpha = tl.sum(tl.where(both == 1, gates, 0.0), 0) + tl.load(steps + head)
            state *= tl.exp(tl.load(rates + head) * (tl.maximum(alpha, 0.0) + tl.log(1 + tl.exp(-tl.abs(alpha)))))
            state += key[:, None] * (beta * (value - tl.sum(state * key[:, None], 0)))[None, :]
            cell = ((start + at - position) * HEADS + head) * VALUE_DIM + values
            tl.store(output + cell, tl.sum(state * query[:, None], 0), mask_if(is_value, at >= position))
