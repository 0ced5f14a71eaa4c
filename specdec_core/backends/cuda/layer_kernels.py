"""Triton kernels for norms, RoPE and gated activations. All compute in float32. `ops.py` launches them."""

import triton
import triton.language as tl


@triton.jit
def add_and_norm(residual, update, scale, weight, output, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Add any `update`, scaled, to a row of `residual` in place, and write the RMS norm of the sum."""
    channels = tl.arange(0, BLOCK)
    mask = channels < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + channels
    x = tl.load(residual + at, mask, 0.0).to(tl.float32)
    if update is not None:
        x += scale * tl.load(update + at, mask, 0.0).to(tl.float32)
        tl.store(residual + at, x.to(residual.dtype.element_ty), mask)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps) * tl.load(weight + channels, mask, 0.0).to(tl.float32)
    tl.store(output + at, normed.to(output.dtype.element_ty), mask)


@triton.jit
def apply_rope(
    heads, token_stride, cos, sin, norms, output, eps, NUM_PAIRS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """Any RMS norm of a head, then RoPE. Channel i rotates with channel i + NUM_PAIRS, and any after those stay."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels = tl.arange(0, BLOCK)
    mask, is_first, is_rotated = channels < SIZE, channels < NUM_PAIRS, channels < 2 * NUM_PAIRS
    partners = tl.where(is_first, channels + NUM_PAIRS, channels - NUM_PAIRS)
    heads += token * token_stride + head * SIZE
    x = tl.load(heads + channels, mask, 0.0).to(tl.float32)
    partner = tl.load(heads + partners, is_rotated, 0.0).to(tl.float32)
    if norms is not None:
        factor = tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps)
        x *= factor * tl.load(norms + head * SIZE + channels, mask, 0.0).to(tl.float32)
        partner *= factor * tl.load(norms + head * SIZE + partners, is_rotated, 0.0).to(tl.float32)
    angles = token * NUM_PAIRS + channels % NUM_PAIRS
    cosine, sine = tl.load(cos + angles, is_rotated, 1.0), tl.load(sin + angles, is_rotated, 0.0)
    x = x * cosine + tl.where(is_first, -partner, partner) * sine
    tl.store(output + (token * tl.num_programs(1) + head) * SIZE + channels, x.to(output.dtype.element_ty), mask)


@triton.jit
def gate(
    gate_up,
    output,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_GELU: tl.constexpr,
    CLAMP: tl.constexpr,
    ALPHA: tl.constexpr,
):
    """The activation of the first half of a row, times the second half."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < SIZE
    x = tl.load(gate_up + token * 2 * SIZE + channels, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + channels, mask, 0.0).to(tl.float32)
    if CLAMP > 0:
        x, up = tl.minimum(x, CLAMP), tl.minimum(tl.maximum(up, -CLAMP), CLAMP) + 1
    # GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3)).
    logit = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else ALPHA * x
    tl.store(output + token * SIZE + channels, (x * tl.sigmoid(logit) * up).to(output.dtype.element_ty), mask)
