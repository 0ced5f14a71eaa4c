"""The quantised product and the sampling kernel, against plain torch."""

from types import SimpleNamespace

import pytest
import torch

from specdec_core.backends.eager import matrices
from specdec_core.sampling import fused
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix, Scales, rows_of
from tests.devices import DEVICE, needs_triton

pytestmark = needs_triton

HEIGHT = 42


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


@pytest.mark.parametrize("form", FORMS)
def test_a_product_equals_that_of_the_dequantised_matrix(form):
    from specdec_core.backends.cuda import matmul

    torch.manual_seed(0)
    stored = FORMS[form]()
    matrix, dense = on_device(stored), (stored if form == "plain" else stored.dequantise()).to(DEVICE)
    torch.testing.assert_close(matrix.rows(slice(None)), dense, rtol=0, atol=2e-3 * float(dense.abs().max()))
    for width, starts in ((1, None), (70, None), (24, torch.tensor([0, 19, 19, 21], device=DEVICE))):
        x = torch.randn(width, stored.shape[1], device=DEVICE)
        expected = matrices.multiply(matrix, x, starts)
        torch.testing.assert_close(matmul.multiply(matrix, x, starts), expected, rtol=0, atol=2e-4)
    torch.testing.assert_close(expected[19:21], x[19:21] @ matrix.rows(slice(28, 42)).T, rtol=0, atol=2e-4)
    assert not expected[21:].any()


def test_the_sampling_kernel_gives_the_same_noise_and_winners_and_a_wrong_one_is_noticed(monkeypatch):
    assert fused.fault.__wrapped__(DEVICE) is None
    monkeypatch.setattr("specdec_core.backends.cuda.sampling.draw", lambda scores, *rest: (scores, scores.argmax(1)))
    assert "sampling is off" in fused.fault.__wrapped__(DEVICE)
