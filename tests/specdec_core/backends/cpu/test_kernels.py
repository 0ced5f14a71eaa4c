"""Each kernel against plain torch, on every instruction set."""

import itertools
import time
from functools import partial

import psutil
import pytest
import torch

from specdec_core.backends import attention
from specdec_core.backends.cpu import attention as native_attention
from specdec_core.backends.cpu import library, packing
from specdec_core.backends.cpu.linear import NativeLinear, multiply, rounded_inputs, rows_of
from specdec_core.backends.kv_cache import STORAGE, KvLayer, KvShape
from specdec_core.weights.gguf.blocks import BLOCK_TYPES
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix, Scales
from tests.networks import batch_of
from tests.specdec_core.weights.gguf.test_blocks import finite_blocks

NUM_OUTPUTS = 83  # fills no whole panel
WIDTHS = (0, 1, 2, 3, 4, 5, 6, 7, 12, 14, 32, 50)


def integers(bits, num_inputs, block, group=None, *, offsets=None, dtype=torch.float16, **fields):
    """`offsets` is None, "plain" or "multiplied"."""

    def scales(is_multiplied):
        multipliers = torch.randint(-128, 128, (NUM_OUTPUTS, -(-num_inputs // (group or block))), dtype=torch.int8)
        blocks = torch.randn(NUM_OUTPUTS, -(-num_inputs // block)) / (2**bits * (64 if is_multiplied else 1))
        return Scales(blocks.to(dtype), multipliers if is_multiplied else None)

    return IntegerMatrix(
        codes=torch.randint(2**bits, (NUM_OUTPUTS, num_inputs), dtype=torch.uint8),
        bits=bits,
        block_size=block,
        group_size=group or block,
        scales=scales(group is not None),
        offsets=offsets and scales(offsets == "multiplied"),
        **fields,
    )


def fp8(num_inputs, block):
    values = torch.randint(256, (NUM_OUTPUTS, num_inputs), dtype=torch.uint8)
    values[values % 128 == 127] = 0  # NaN
    scales = torch.rand(NUM_OUTPUTS, -(-num_inputs // block)) / 100
    return Fp8Matrix(values=values.view(torch.float8_e4m3fn), scales=scales, block_size=block)


def integer_forms():
    for bits in range(2, 9):
        yield integers(bits, 75, 32, zero=2 ** (bits - 1))
        yield integers(bits, 160, 64, offsets="plain", dtype=torch.float32)
        yield integers(bits, 512, 256, 16, zero=2 ** (bits - 1))
        yield integers(bits, 512, 256, 16, offsets="multiplied")
        yield integers(bits, 512, 256, 32, offsets="multiplied")
    yield integers(4, 576, 256, 32, offsets="multiplied")
    yield integers(4, 512, 256, 32, offsets="multiplied", zero=3)
    yield integers(4, 384, 128, 32, offsets="multiplied")
    yield integers(4, 288, 96, zero=16)
    yield integers(4, 1024, 512, zero=8)
    yield integers(4, 600, 608, zero=8)
    without_scales = integers(4, 512, 256, 32, offsets="multiplied")
    without_scales.scales.blocks[::2] = 0
    yield without_scales
    yield integers(4, 512, 256, 32, offsets="plain")
    yield integers(4, 80, 16, offsets="plain")
    yield integers(8, 100, 128, zero=128)
    yield integers(4, 256, 128, zero=8, column_order=torch.randperm(256))
    levels = (0, *range(9, 250, 18), 255)
    yield integers(4, 64, 32, zero=128, levels=levels)
    yield integers(4, 256, 256, 32, zero=128, levels=levels)


def float_forms():
    for dtype, num_inputs in itertools.product([torch.float32, torch.bfloat16, torch.float16], [37, 64]):
        yield torch.randn(NUM_OUTPUTS, num_inputs).to(dtype)
    yield from (fp8(300, 128), fp8(37, 37), fp8(64, 128))


def packed(stored, bias=None, dtype=torch.float32):
    return packing.PackedMatrix(lambda rows: rows_of(stored, rows), stored.shape, bias, packing.Arena().take, dtype)


def dense(stored):
    return stored.float() if isinstance(stored, torch.Tensor) else stored.dequantise()


def check_product(stored, rounded, dtype=torch.float32):
    bias, x = torch.randn(NUM_OUTPUTS), torch.randn(max(WIDTHS), stored.shape[1])
    x[3] = 0
    matrix = packed(stored, bias, dtype)
    whole = multiply(matrix, x, 2)
    expected = rounded(x).double() @ dense(stored).double().T + bias
    torch.testing.assert_close(whole, expected.float(), rtol=0, atol=3e-6 * float(expected.abs().max()))
    for width in WIDTHS:
        assert torch.equal(multiply(matrix, x[len(x) - width :], 1), whole[len(x) - width :])


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(packing, "SLICE_WEIGHTS", 1)
    monkeypatch.setattr(packing, "SLAB_BYTES", 1)


def test_integer_products(kernels):
    for stored in integer_forms():
        check_product(stored, partial(rounded_inputs, packed(stored)))


def test_each_gguf_type_keeps_its_weights_and_multiplies_by_them(kernels):
    for name in BLOCK_TYPES:
        stored, expected = finite_blocks(name, (NUM_OUTPUTS, 512))
        matrix, rows = packed(stored), torch.empty(stored.shape)
        library.call("embed", 2, matrix.struct, torch.arange(NUM_OUTPUTS), rows, NUM_OUTPUTS)
        assert torch.equal(rows, expected)
        check_product(stored, partial(rounded_inputs, matrix))


def test_inputs_are_rounded_to_their_nearest_level(kernels):
    """Groups of 32 codes of 6 bits are the worst case, since their dot product is the first to pass 16 bits."""
    for stored in integer_forms():
        x = torch.randn(5, stored.shape[1])
        num_levels = 31 if stored.bits == 6 else 63
        error = (rounded_inputs(packed(stored), x) - x).abs()
        assert (error.amax(1) <= x.abs().amax(1) / num_levels / 2).all()


def test_an_outlier_coarsens_only_its_own_group(kernels):
    """In a K-quant, the other groups of its super-block get at least 32 times its precision."""
    x = torch.randn(1, 512)
    x[0, 0] = 1e3
    for stored in (integers(4, 512, 32, zero=8), integers(4, 512, 256, 32, offsets="multiplied")):
        error = (rounded_inputs(packed(stored), x) - x).abs()[0]
        assert error[32:256].max() <= 1e3 / 253 / 32 and error[256:].max() <= x[0, 256:].abs().max() / 253


def test_the_largest_codes_times_the_largest_inputs_do_not_overflow(kernels):
    signs = torch.stack([torch.ones(256), -torch.ones(256), torch.randn(256).sign()])
    for bits, group in itertools.product(range(2, 9), (None, 16, 32)):
        for zero in (0, 1, 2 ** (bits - 1), 2**bits):
            offsets = "multiplied" if group and zero == 0 else None
            stored = integers(bits, 256, 256 if group else 32, group, zero=zero, offsets=offsets)
            if group:
                stored.scales.multipliers[:6] = -128
            stored.codes[:6] = (torch.cat([signs, -signs]) > 0) * (2**bits - 1)
            matrix = packed(stored)
            expected = rounded_inputs(matrix, signs) @ dense(stored).T
            atol = 1e-5 * float(expected.abs().max())
            torch.testing.assert_close(multiply(matrix, signs, 1), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(own_kernels, value):
    x = torch.randn(2, 64)
    x[0, 9] = value
    y = multiply(packed(integers(4, 64, 32, zero=8)), x, 1)
    assert not y[0].isfinite().any() and y[1].isfinite().all()


def test_float_products(kernels):
    for stored in float_forms():
        check_product(stored, lambda x: x)


@pytest.mark.parametrize("num_inputs", [37, 64])
def test_bfloat16_products(kernels, num_inputs):
    check_product(torch.randn(NUM_OUTPUTS, num_inputs).bfloat16(), torch.Tensor.bfloat16, torch.bfloat16)


def test_a_packed_matrix_gives_back_its_rows_without_loss(kernels):
    for stored in (*integer_forms(), *float_forms()):
        matrix, rows = packed(stored), torch.empty(stored.shape)
        library.call("embed", 2, matrix.struct, torch.arange(NUM_OUTPUTS), rows, NUM_OUTPUTS)
        assert torch.equal(rows, dense(stored))


@pytest.mark.parametrize("head_dim", [16, 48, 64])
def test_attention_on_scattered_pages(kernels, head_dim):
    for kv_dtype, window in itertools.product(STORAGE, (0, 20)):
        layers = [KvLayer(KvShape((0,), 2, head_dim), kv_dtype, 8, torch.device("cpu")) for _ in range(2)]
        for lengths, counts in [((0, 0), (45, 3)), ((45, 3), (1, 18))]:
            batch = batch_of(counts, lengths, [[5, 0, 3], [7, 2]])
            qkv = [torch.randn(sum(counts), heads, head_dim) for heads in (6, 2, 2)]
            expected = attention.attend(batch, layers[0], *qkv, 0.2, window)
            actual = native_attention.attend(batch, layers[1], *qkv, 0.2, window)
            # A quantised vector that lies on the edge between two levels may take either.
            torch.testing.assert_close(actual, expected, atol=2e-2 if "int" in kv_dtype else 1e-5, rtol=0)


def test_a_linear_layer_among_torch_code_does_not_round_its_inputs(own_kernels):
    stored, bias, x = integers(8, 75, 32, zero=128), torch.randn(NUM_OUTPUTS), torch.randn(2, 5, 75)
    torch.testing.assert_close(NativeLinear(stored, bias)(x), x @ dense(stored).T + bias, atol=5e-4, rtol=0)


@pytest.mark.parametrize("steps", [(), (library.rest,), (library.rest, library.wake), (library.wake, library.rest)])
def test_workers_fall_asleep_after_a_call_and_serve_the_next(own_kernels, steps):
    matrix, x = packed(integers(4, 64, 32, zero=8)), torch.randn(3, 64)
    expected, before = multiply(matrix, x, 1), {thread.id for thread in psutil.Process().threads()}
    multiply(matrix, x, 3)
    workers = [psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id not in before]
    for step in steps:
        step()
    deadline = time.monotonic() + 30
    while any(worker.status() != psutil.STATUS_SLEEPING for worker in workers):
        assert time.monotonic() < deadline
    assert len(workers) == 2 and torch.equal(multiply(matrix, x, 3), expected)
