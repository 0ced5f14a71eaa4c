"""LFM2's gated short convolution for a whole batch. `eager/short_conv.py` has the same in plain torch."""

from typing import Any

import torch
import triton
import triton.language as tl

from specdec_core.backends.cuda.state_kernels import load_input, sequence_of
from specdec_core.models.layers import ShortConv

CHANNELS = 512  # of one program


def advance(mixer: ShortConv, num_sequences: int, inputs: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """Returns [tokens, size]."""
    output = inputs.new_zeros((len(inputs), mixer.size))
    _gated_conv[len(inputs), triton.cdiv(mixer.size, CHANNELS)](
        inputs, *arguments, num_sequences, output, mixer.size, mixer.conv_size, CHANNELS
    )
    return output


@triton.jit(do_not_specialize=["positions", "starts", "table", "stride", "layer", "num_sequences"])
def _gated_conv(
    inputs,
    positions,
    starts,
    table,
    stride,
    layer,
    conv,
    num_sequences,
    output,
    SIZE: tl.constexpr,
    CONV: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """One program for each token and some channels."""
    token = tl.program_id(0).to(tl.int64)
    sequence = sequence_of(token, starts, num_sequences)
    if sequence == num_sequences:
        return
    start, at = tl.load(starts + sequence), tl.load(positions + token)
    source = (inputs + start * 3 * SIZE, tl.load(positions + start), table + sequence, stride, layer)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    mask, total = channels < SIZE, tl.zeros([CHANNELS], tl.float32)
    for tap in tl.static_range(CONV):
        key = load_input(at - (CONV - 1) + tap, SIZE + channels, mask, source, 3 * SIZE, CONV)
        value = load_input(at - (CONV - 1) + tap, 2 * SIZE + channels, mask, source, 3 * SIZE, CONV)
        total += key * value * tl.load(conv + channels * CONV + tap, mask, 0.0)
    query = load_input(at, channels, mask, source, 3 * SIZE, CONV)
    tl.store(output + token * SIZE + channels, (query * total).to(output.dtype.element_ty), mask)
