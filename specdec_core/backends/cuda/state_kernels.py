"""Triton code that all recurrent layers share: finding a sequence's state, and keeping its last inputs."""

import triton
import triton.language as tl

from specdec_core.backends.interface import STATE_FIELDS

BEFORE, AFTER, SNAPSHOT = (
    tl.constexpr(STATE_FIELDS.index(f"{name}_matrix")) for name in ("before", "after", "snapshot")
)
INPUTS, NUM_ROWS, LENGTH = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)  # past each of those
SCAN = tl.constexpr(128)  # sequences that a program looks through at once


@triton.jit
def sequence_of(token, starts, num_sequences):
    """The index of a token's sequence, or `num_sequences` for padding."""
    count = 0
    for first in range(0, num_sequences, SCAN):
        sequences = first + tl.arange(0, SCAN)
        ends = tl.load(starts + 1 + sequences, sequences < num_sequences, token + 1)
        count += tl.sum((ends <= token).to(tl.int32), 0)
    return count


@triton.jit
def mask_if(mask, condition):
    """`mask & condition`, which Triton's interpreter cannot do for a scalar."""
    return mask.to(tl.int32) * condition.to(tl.int32) > 0


@triton.jit
def state_tensor(fields, stride, field):
    """The address in one row of the state table. It is that of a whole allocation, and so aligned."""
    return tl.multiple_of(tl.load(fields + field * stride).to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def load_input(at, channels, mask, source, WIDTH: tl.constexpr, CONV: tl.constexpr):
    """Channels of the tokens at positions `at`: from this forward, from the state, or zeros before the first token.

    `source` is the sequence's new inputs, the position of the first, its column of the state table, that table's
    stride, and the layer.
    """
    inputs, position, fields, stride, layer = source
    num_rows, length = tl.load(fields + (BEFORE + NUM_ROWS) * stride), tl.load(fields + (BEFORE + LENGTH) * stride)
    old = state_tensor(fields, stride, BEFORE + INPUTS) + (layer * num_rows + at - length + CONV - 1) * WIDTH
    new = tl.load(inputs + (at - position) * WIDTH + channels, mask_if(mask, at >= position), 0.0).to(tl.float32)
    return new + tl.load(old + channels, mask_if(mask_if(mask, at < position), num_rows > 0), 0.0)


@triton.jit(do_not_specialize=["positions", "starts", "table", "stride", "layer"])
def keep_inputs(
    inputs, positions, starts, table, stride, layer, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, CONV: tl.constexpr
):
    """One program for each sequence and some channels. A state keeps the inputs of its last tokens and guesses."""
    sequence = tl.program_id(0)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start == end:
        return
    fields = table + sequence
    source = (inputs + start * WIDTH, tl.load(positions + start), fields, stride, layer)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    mask = channels < WIDTH
    for state in tl.static_range(AFTER, SNAPSHOT + 1, SNAPSHOT - AFTER):
        num_rows = tl.load(fields + (state + NUM_ROWS) * stride)
        first = tl.load(fields + (state + LENGTH) * stride) - (CONV - 1)
        for row in range(0, num_rows):
            x = load_input(first + row, channels, mask, source, WIDTH, CONV)
            tl.store(
                state_tensor(fields, stride, state + INPUTS) + (layer * num_rows + row) * WIDTH + channels, x, mask
            )
