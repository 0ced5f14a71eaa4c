"""Quantisation at load."""

import shutil

import pytest
import torch

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings
from specdec_core.weights.load import open_weights
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix
from specdec_core.weights.quantise import QuantisedWeights, quantise
from tests import families
from tests.reference import Reference


class Given:
    def __init__(self, stored):
        self.read = lambda name, rows: stored


def matrix(rows=300, columns=512):
    return 0.05 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bits", [6, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_weight_goes_to_its_nearest_level(bits, dtype):
    original = matrix().to(dtype)
    quantised = quantise(original, bits)
    assert original.equal(matrix().to(dtype))
    assert (quantised.zero, quantised.offsets, quantised.scales.blocks.dtype) == (2 ** (bits - 1), None, torch.float16)
    steps = original.float().abs().view(-1, 32).amax(1, keepdim=True) / (quantised.zero - 1)
    assert ((quantised.dequantise() - original).abs().view(-1, 32) <= 0.501 * steps).all()


def test_four_bits_beat_plain_rounding():
    groups = matrix().view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8  # as GGUF's Q4_0, the better of the plain ways
    plain_errors = ((groups / scales).round().clamp(-8, 7) * scales - groups).square().sum(1)
    errors = (quantise(matrix(), 4).dequantise().view(-1, 32) - groups).square().sum(1)
    assert errors.sum() < 0.92 * plain_errors.sum()
    assert (errors < 1.01 * plain_errors).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("columns", [1, 45, 544])
def test_any_width_works_and_a_slice_is_rounded_as_in_the_whole(bits, columns):
    original = matrix(columns=columns)
    original[7], original[8] = 0, 1e-12
    whole = quantise(original, bits)
    assert whole.shape == original.shape and int(whole.codes.max()) < 2**bits
    assert (whole.dequantise() - original).norm() < 1.6 * 2**-bits * original.norm()
    assert not whole.dequantise()[7:9].any()
    for rows in (slice(5, 6), slice(201, 300), slice(0, 0)):
        assert quantise(original[rows], bits).dequantise().equal(whole.dequantise()[rows])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e12])
def test_numbers_that_no_scale_holds_are_refused(bits, value):
    original = matrix(4, 64)
    original[2, 3] = value
    with pytest.raises(ModelError, match=r"layers\.0\.up cannot be quantised"):
        QuantisedWeights(Given(original), bits).read("layers.0.up")


def test_a_quantised_matrix_is_rounded_again_only_to_fewer_bits():
    fp8 = Fp8Matrix(values=matrix().to(torch.float8_e4m3fn), scales=torch.ones(300, 1), block_size=512)
    for stored, bits in ((quantise(matrix(), 4), 8), (quantise(matrix(), 4), 4), (fp8, 8)):
        assert QuantisedWeights(Given(stored), bits).read("layers.0.up") is stored
    for stored in (quantise(matrix(), 8), fp8):
        assert QuantisedWeights(Given(stored), 4).read("layers.0.up").bits == 4


@pytest.mark.parametrize(("quantization", "bits", "table_bits"), [("int8", 8, 8), ("int4", 4, 6)])
def test_sensitive_tensors_keep_more_bits(quantization, bits, table_bits):
    checkpoint = fetch(ModelSettings(model=families.saved("qwen3_5_moe")))
    weights = open_weights(checkpoint, quantization)
    stored = {name.rpartition(".")[2]: weights.read(name) for name, _ in checkpoint.spec.shapes()}
    assert {kind: each.bits for kind, each in stored.items() if isinstance(each, IntegerMatrix)} == {
        **dict.fromkeys(["embedding", "head"], table_bits),
        **dict.fromkeys(["query", "key", "value", "output", "output_gate", "delta_qkv", "gate", "up", "down"], bits),
    }


def test_a_model_in_int8_gives_nearly_its_own_logits():
    checkpoint = fetch(ModelSettings(model=families.saved("gpt2")))
    exact, rounded = (
        Reference(checkpoint.spec, open_weights(checkpoint, quantization)).logits(families.prompt(8))
        for quantization in ("none", "int8")
    )
    assert 0 < (rounded - exact).norm() < 0.06 * exact.norm()


def test_weights_that_disagree_with_the_config_are_refused_by_the_models_name(tmp_path):
    folder = shutil.copytree(families.saved("llama"), tmp_path / "edited")
    families.edit_json(folder / "config.json", num_hidden_layers=3)
    with pytest.raises(ModelError, match=r"edited could not be loaded\. .* such as layers\.2\."):
        open_weights(fetch(ModelSettings(model=str(folder))))
