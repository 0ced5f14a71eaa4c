"""The quantised products, narrow and wide, against plain torch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from specdec_core.backends.eager import matrices
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix, Scales, rows_of
from tests.devices import DEVICE, HAS_GPU, needs_gpu, needs_triton

pytestmark = needs_triton

HEIGHT = 72  # more than one tile, and three experts of 24
STARTS = torch.tensor([0, 19, 19, 21], device=DEVICE)  # of 24 rows


def integers(bits, width, block_size, group_size=None, *, has_offsets=False, **fields):
    def scales():
        multipliers = torch.randint(-8, 8, (HEIGHT, width // group_size), dtype=torch.int8) if group_size else None
        return Scales((torch.randn(HEIGHT, -(-width // block_size)) / 2**bits / 4).half(), multipliers)

    codes = torch.randint(2**bits, (HEIGHT, width), dtype=torch.uint8)
    sizes = {"block_size": block_size, "group_size": group_size or block_size}
    return IntegerMatrix(
        codes=codes, bits=bits, scales=scales(), offsets=scales() if has_offsets else None, **sizes, **fields
    )


def fp8(width, block_size):
    values = (torch.randn(HEIGHT, width) * torch.logspace(-3, 2, width)).to(torch.float8_e4m3fn)
    return Fp8Matrix(values=values, scales=torch.rand(HEIGHT, -(-width // block_size)) / 100, block_size=block_size)


FORMS = {
    "plain": lambda: torch.randn(HEIGHT, 75) / 4,
    "Q4_K": lambda: integers(4, 256, 256, 32, has_offsets=True),
    "Q6_K": lambda: integers(6, 256, 256, 16, zero=32),
    "3 bits, ragged": lambda: integers(3, 200, 96, zero=4),
    "int8 by row": lambda: integers(8, 160, 160, zero=128),
    "levels": lambda: integers(4, 64, 32, zero=128, levels=tuple(range(110, 142, 2))),
    "reordered": lambda: integers(4, 256, 128, has_offsets=True, column_order=torch.randperm(256)),
    "FP8 blocks": lambda: fp8(200, 128),
    "FP8 by row": lambda: fp8(75, 75),
}


def on_device(stored, dtype=torch.float32, device=DEVICE):
    weights = SimpleNamespace(shape=lambda name: stored.shape, read=lambda name, rows: rows_of(stored, rows))
    return matrices.DeviceMatrix(weights, ["w"], dtype, device)


def inputs_for(matrix, width):
    return torch.randn(width, matrix.num_inputs, generator=torch.Generator().manual_seed(0)).to(DEVICE, matrix.dtype)


@pytest.fixture(params=FORMS)
def stored(request):
    torch.manual_seed(0)
    return FORMS[request.param]()


@pytest.fixture
def bfloat16_arithmetic(monkeypatch):
    """Triton's interpreter keeps bfloat16 as integers. This makes it compute as a GPU does, rounding each result."""
    if HAS_GPU:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def as_float32(handle):
        return (handle.data.astype(np.uint32) << 16).view(np.float32)

    def binary_op(builder, left, right, op, original=InterpreterBuilder.binary_op):
        if not left.dtype.scalar.is_bf16():
            return original(builder, left, right, op)
        result = torch.from_numpy(op(as_float32(left), as_float32(right))).bfloat16()
        return TensorHandle(result.view(torch.uint16).numpy(), left.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)


def test_a_narrow_product_equals_that_of_the_dequantised_matrix(stored):
    from specdec_core.backends.cuda import matmul

    matrix, dense = on_device(stored), (stored if isinstance(stored, torch.Tensor) else stored.dequantise()).to(DEVICE)
    torch.testing.assert_close(matrix.rows(slice(None)), dense, rtol=0, atol=2e-3 * float(dense.abs().max()))
    for width, starts in ((70 if matrix.format.has_offsets else 1, None), (24, STARTS)):
        x = inputs_for(matrix, width)
        expected = matrices.multiply(matrix, x, starts)
        torch.testing.assert_close(matmul.multiply(matrix, x, starts), expected, rtol=0, atol=2e-4)
    torch.testing.assert_close(expected[19:21], x[19:21] @ matrix.rows(slice(48, 72)).T, rtol=0, atol=2e-4)
    assert not expected[21:].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_weights_made_in_16_bits_are_right_to_their_rounding(stored, dtype, bfloat16_arithmetic):
    from specdec_core.backends.cuda.dequantise import dequantise

    exact = on_device(stored)
    expected = exact.rows(slice(8, 40))[:, slice(None) if exact.column_order is None else exact.column_order]
    weights = dequantise(on_device(stored, dtype), 1, range(8, 40))[0].float()
    rounding = 2 * torch.finfo(dtype).eps
    atol = rounding * float(expected.abs().max()) if exact.format.has_offsets else 1e-6
    torch.testing.assert_close(weights, expected, rtol=rounding, atol=atol)


@pytest.mark.parametrize("form", ["reordered", "plain"])
def test_wide_products_go_to_the_libraries_in_slices(form, monkeypatch):
    from specdec_core.backends.cuda import wide_matmul

    monkeypatch.setattr(wide_matmul, "SLICE_BYTES", 32 << 10)
    monkeypatch.delattr(wide_matmul.matmul, "multiply")
    matrix = on_device(FORMS[form]() if form != "plain" else torch.randn(HEIGHT, 80))
    for x, starts in ((inputs_for(matrix, wide_matmul.MIN_ROWS), None), (inputs_for(matrix, 24), STARTS)):
        y = wide_matmul.multiply_grouped(matrix, x, starts, min_rows=8)
        torch.testing.assert_close(y, matrices.multiply(matrix, x, starts), rtol=0, atol=2e-4)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("width", [1, 32, 400])
def test_products_in_bfloat16_equal_torchs(stored, width):
    from specdec_core.backends.cuda import wide_matmul

    matrix = on_device(stored, torch.bfloat16)
    x = inputs_for(matrix, width)
    for starts in (None, STARTS * width // 24):
        expected = matrices.multiply(matrix, x, starts).float()
        assert (wide_matmul.multiply_grouped(matrix, x, starts) - expected).norm() <= 0.02 * expected.norm()
