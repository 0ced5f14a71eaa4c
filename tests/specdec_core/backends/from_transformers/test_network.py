"""Families that have no spec."""

import pytest
import torch

from specdec_core.backends.from_transformers.load import count_weights
from specdec_core.backends.from_transformers.network import TransformersNetwork
from specdec_core.loading.load import load_runner
from specdec_core.loading.selftest import self_test
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings
from tests import tiny
from tests.networks import assert_reads_like, logits_of
from tests.reference import relative_error

ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
# model type: config fields
UNKNOWN = {
    "gemma": {"head_dim": 32},
    "mixtral": ROUTED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoeshared": ROUTED | {"shared_intermediate_size": 32},
    "aria_text": {"moe_num_experts": 4},  # its experts are stored transposed
}


def load(folder, **settings):
    runner = load_runner(ModelSettings(model=folder, device="cpu", num_threads=1, **settings))
    assert isinstance(runner.network, TransformersNetwork)
    return runner


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny.save(tiny.build("mixtral", **ROUTED).bfloat16(), tmp_path_factory.mktemp("mixtral"))


@pytest.mark.parametrize("model_type", UNKNOWN)
def test_16_bit_weights_give_the_float32_logits_and_no_expert_is_widened(model_type, tmp_path):
    folder = tiny.save(tiny.build(model_type, **UNKNOWN[model_type]).bfloat16(), tmp_path)
    runner = load(folder)
    assert_reads_like(tiny.reference_model(folder), runner)

    widened = list(runner.network.model.parameters())
    assert all(weight.ndim < 3 for weight in widened)
    assert sum(weight.numel() for weight in widened) == count_weights(fetch(ModelSettings(model=folder)))[1]


@pytest.mark.parametrize("settings", [{}, {"kernel": "torch"}, {"dtype": "bfloat16"}], ids=str)
def test_quantising_at_load_moves_the_logits_a_little_and_int4_more(mixtral, settings):
    runners = [load(mixtral, quantization=name, **settings) for name in ("none", "int8", "int4")]
    exact, int8, int4 = (logits_of(runner, length=3) for runner in runners)
    assert 0 < relative_error(int8, exact) < relative_error(int4, exact) < 0.6
    assert [runner.info.quantization for runner in runners] == ["none", "int8", "int4"]
    assert self_test(runners[1]) is None


def test_a_stray_file_beside_the_weights_is_not_read(tmp_path):
    folder = tiny.save(tiny.build("gemma", head_dim=16), tmp_path)
    before = logits_of(load(folder))
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut short")
    assert torch.equal(logits_of(load(folder)), before)
