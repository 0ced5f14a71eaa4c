"""The gated delta rule for a whole batch. `eager/delta_net.py` has the same in plain torch.

Decoding goes token by token. A prefill goes in chunks, by matrix products, in a launch of its own: that code takes so
many registers that it would slow a batch of decoding sequences.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from specdec_core.backends.cuda.state_kernels import (
    AFTER,
    BEFORE,
    LENGTH,
    SNAPSHOT,
    load_input,
    mask_if,
    sequence_of,
    state_tensor,
)
from specdec_core.models.layers import DeltaNet

CHUNK = 16  # tokens
MIN_PREFILL = 64  # new tokens of one sequence, from which it goes in chunks
VALUES = 32  # columns of a state that one program keeps in registers


def advance(net: DeltaNet, num_sequences: int, inputs: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """Returns float32 [tokens, value heads, value_dim]."""
    output = inputs.new_zeros((len(inputs), net.num_value_heads, net.value_dim), dtype=torch.float32)

    def launch(num_programs: int, **options: int) -> None:
        _advance[num_programs, net.num_value_heads, triton.cdiv(net.value_dim, VALUES)](
            *(inputs, *arguments, num_sequences, output),
            KEY_HEADS=net.num_key_heads,
            HEADS=net.num_value_heads,
            KEY_DIM=net.key_dim,
            VALUE_DIM=net.value_dim,
            KEYS=max(CHUNK, triton.next_power_of_2(net.key_dim)),
            VALUES=VALUES,
            WIDTH=net.input_size,
            CONV=net.conv_size,
            MIN_PREFILL=MIN_PREFILL,
            PRECISION="ieee" if inputs.dtype == torch.float32 else "tf32",  # which is finer than 16-bit inputs
            num_stages=1,
            **options,
        )

    launch(num_sequences, CHUNK=1)
    if len(inputs) >= MIN_PREFILL:
        launch(triton.cdiv(len(inputs), MIN_PREFILL), CHUNK=CHUNK, num_warps=8)
    return output


@triton.jit(do_not_specialize=["positions", "starts", "table", "stride", "layer", "num_sequences"])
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
    num_sequences,
    output,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    WIDTH: tl.constexpr,
    CONV: tl.constexpr,
    CHUNK: tl.constexpr,
    MIN_PREFILL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program for each sequence, value head and some of its channels. It goes on from the last token folded in."""
    head = tl.program_id(1)
    if CHUNK == 1:
        sequence = tl.program_id(0)
        start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        is_own = (start < end) & (end - start < MIN_PREFILL)
    else:  # every prefill holds a token whose index is a multiple of MIN_PREFILL, and the first one's program takes it
        token = tl.program_id(0) * MIN_PREFILL
        sequence = sequence_of(token, starts, num_sequences)
        start, end = tl.load(starts + sequence), tl.load(starts + tl.minimum(sequence + 1, num_sequences))
        is_own = (token - start < MIN_PREFILL) & (end - start >= MIN_PREFILL)
    if not is_own:
        return
    fields, position = table + sequence, tl.load(positions + start).to(tl.int32)
    inputs += start * WIDTH
    keys, values = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = (keys < KEY_DIM)[None, :], (values < VALUE_DIM)[None, :]
    query_channels = head // (HEADS // KEY_HEADS) * KEY_DIM + keys[None, :]
    key_channels = query_channels + KEY_HEADS * KEY_DIM
    value_channels = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values[None, :]
    cells = ((layer * HEADS + head) * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    is_cell = (keys < KEY_DIM)[:, None] & is_value
    has_state = tl.load(fields + BEFORE * stride) != 0
    state = tl.load(state_tensor(fields, stride, BEFORE) + cells, mask_if(is_cell, has_state), 0.0)

    first = tl.load(fields + (BEFORE + LENGTH) * stride).to(tl.int32)
    final = tl.load(fields + (AFTER + LENGTH) * stride).to(tl.int32)
    snapshot = tl.load(fields + (SNAPSHOT + LENGTH) * stride).to(tl.int32)
    stop = position + (end - start).to(tl.int32)
    _keep_state(state, first, fields, stride, cells, is_cell)
    while first < stop:
        last = tl.minimum(first + CHUNK, stop)  # a chunk also ends wherever a state is to be kept
        last = tl.where(final > first, tl.minimum(last, final), last)
        last = tl.where(snapshot > first, tl.minimum(last, snapshot), last)
        at = first + tl.arange(0, CHUNK)
        is_token, rows = at < last, at[:, None]
        source = (inputs, position, fields, stride, layer)
        key = _convolve(rows, key_channels, is_token, is_key, conv, source, WIDTH, CONV)
        key *= tl.rsqrt(tl.sum(key * key, 1) + 1e-6)[:, None]
        query = _convolve(rows, query_channels, is_token, is_key, conv, source, WIDTH, CONV)
        query *= tl.rsqrt((tl.sum(query * query, 1) + 1e-6) * KEY_DIM)[:, None]
        value = _convolve(rows, value_channels, is_token, is_value, conv, source, WIDTH, CONV)
        beta = tl.sigmoid(load_input(at, WIDTH - 2 * HEADS + head, is_token, source, WIDTH, CONV))
        alpha = load_input(at, WIDTH - HEADS + head, is_token, source, WIDTH, CONV) + tl.load(steps + head)
        softplus = tl.maximum(alpha, 0.0) + tl.log(1 + tl.exp(-tl.abs(alpha)))
        log_decay = tl.where(is_token, tl.load(rates + head) * softplus, 0.0)

        if CHUNK == 1:
            outputs, state = _one_token(query, key, value, beta, log_decay, state)
        else:
            query, key = query.to(inputs.dtype.element_ty), key.to(inputs.dtype.element_ty)
            outputs, state = _one_chunk(query, key, value, beta, log_decay, state, CHUNK, PRECISION)
        output_cells = ((start + rows - position) * HEADS + head) * VALUE_DIM + values[None, :]
        tl.store(output + output_cells, outputs, (is_token & (at >= position))[:, None] & is_value)
        _keep_state(state, last, fields, stride, cells, is_cell)
        first = last


@triton.jit
def _keep_state(state, length, fields, stride, cells, is_cell):
    """Store the state that has folded in `length` tokens, if it is the sequence's next one or its snapshot."""
    for kept in tl.static_range(AFTER, SNAPSHOT + 1, SNAPSHOT - AFTER):
        if (tl.load(fields + (kept + LENGTH) * stride) == length) & (tl.load(fields + kept * stride) != 0):
            tl.store(state_tensor(fields, stride, kept) + cells, state, is_cell)


@triton.jit
def _convolve(at, channels, is_token, is_channel, conv, source, WIDTH: tl.constexpr, CONV: tl.constexpr):
    """SiLU of the causal convolution, as [tokens, channels], with zeros outside the masks."""
    mask = is_token[:, None] & is_channel
    total = tl.zeros(mask.shape, tl.float32)
    for tap in range(CONV):
        x = load_input(at - (CONV - 1) + tap, channels, mask, source, WIDTH, CONV)
        total += x * tl.load(conv + channels * CONV + tap, is_channel, 0.0)
    return total * tl.sigmoid(total)


@triton.jit
def _one_token(query, key, value, beta, log_decay, state):
    """One token's output, and the state after it."""
    key = tl.trans(key)
    state *= tl.exp(tl.sum(log_decay, 0))
    state += key * (tl.sum(beta, 0) * (value - tl.sum(state * key, 0)[None, :]))
    return tl.sum(state * tl.trans(query), 0)[None, :], state


@triton.jit
def _one_chunk(query, key, value, beta, log_decay, state, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    """One chunk's outputs, and the state after it. A row whose key and `log_decay` are zero changes nothing."""
    later, earlier = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    total, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)
    since_start = tl.exp(total)[:, None]
    between = tl.where(later >= earlier, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
    rounded = state.to(key.dtype)  # only as an operand: the state itself adds up in float32
    overlaps = beta[:, None] * between * tl.dot(key, tl.trans(key), input_precision=PRECISION)
    scores = between * tl.dot(query, tl.trans(key), input_precision=PRECISION)
    outputs = since_start * tl.dot(query, rounded, input_precision=PRECISION)
    errors = beta[:, None] * (value - since_start * tl.dot(key, rounded, input_precision=PRECISION))
    updates = tl.dot(_invert_unit_lower(overlaps, CHUNK, PRECISION), errors, input_precision=PRECISION)
    outputs = tl.dot(scores, updates, outputs, input_precision=PRECISION)
    updates *= tl.exp(tl.minimum(whole - total, 0.0))[:, None]
    return outputs, tl.dot(tl.trans(key), updates.to(key.dtype), tl.exp(whole) * state, input_precision=PRECISION)


@triton.jit
def _invert_unit_lower(matrix, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of the identity plus what `matrix` has under its diagonal, by doubling the inverted blocks."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    below = tl.where(row > column, matrix, 0.0)
    inverse = tl.where(row == column, 1.0, 0.0) - tl.where((row ^ column) == 1, below, 0.0)
    tl.static_assert(CHUNK == 2**4)
    for level in tl.static_range(1, 4):
        corners = tl.where((row ^ column) >> level == 1, below, 0.0)  # which join two blocks that are inverted already
        inverse -= tl.dot(inverse, tl.dot(corners, inverse, input_precision=PRECISION), input_precision=PRECISION)
    return inverse
