import pytest
import torch

from specdec_core.backends import linear
from specdec_core.backends.eager import matrices
from specdec_core.backends.eager.builder import EagerBuilder
from specdec_core.backends.eager.delta_net import CHUNK_SIZE, delta_rule
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.mlp import EagerExperts
from specdec_core.loading.load import load_runner
from specdec_core.models.sharding import Shard
from specdec_core.settings import ModelSettings
from tests import families, tiny
from tests.networks import assert_reads_like


def load(model, folder, kernel="torch"):
    runner = load_runner(ModelSettings(model=tiny.save(model, folder), device="cpu", kernel=kernel, num_threads=1))
    assert isinstance(runner.network.builder, EagerBuilder) and runner.info.kernel == kernel
    return runner


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_equals_transformers(family, tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "SLICE_SIZE", 3000)  # which cuts each matrix unevenly
    model = families.build(family)
    assert_reads_like(model, load(model, tmp_path), prompt_length=CHUNK_SIZE + 15)


def test_experts_with_biases_can_be_stacked():
    weights, cpu = families.open_folder(families.saved("gpt_oss")), torch.device("cpu")
    spec, x = weights.spec.layers[0].mlp, torch.randn(9, 64)
    for shard in (Shard(), Shard(1, 2)):
        stacked, separate = (
            EagerExperts(
                spec.sharded(shard),
                Loader(weights.spec, weights, x.dtype, cpu, linear.TORCH, packs=packs).under("layers.0."),
            )
            for packs in (True, False)
        )
        assert not stacked.waits_for_device
        torch.testing.assert_close(stacked(x, x), separate(x, x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernel", [linear.FBGEMM, linear.ONEDNN], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_moe"])
def test_another_kernel_computes_16_bit_weights_in_float32(family, kernel, tmp_path):
    if not linear.works(kernel):
        pytest.skip(f"this build of torch has no {kernel.name}")
    model = families.build(family).bfloat16()
    runner = load(model, tmp_path, kernel.name)
    assert_reads_like(tiny.reference_model(str(tmp_path)), runner)


@pytest.mark.skipif(not linear.works(linear.FBGEMM), reason="this build of torch has no FBGEMM")
@pytest.mark.parametrize("value", [1e6, 1 + 2**-15])
def test_fbgemm_rounds_no_weight(value):
    weight = torch.eye(16) * value
    assert torch.equal(linear.FBGEMM.linear(weight, None)(torch.eye(16)), weight)


@pytest.mark.parametrize("decay_rate", [0.01, 30.0])
def test_the_chunked_delta_rule_equals_the_rule_token_by_token(decay_rate):
    torch.manual_seed(0)
    length = 2 * CHUNK_SIZE + 3
    queries, keys = torch.nn.functional.normalize(torch.randn(2, 3, length, 8), dim=-1)
    values, start = torch.randn(3, length, 5), torch.randn(3, 8, 5)
    betas, log_decays = torch.rand(3, length, 1), -decay_rate * torch.rand(3, length, 1)
    outputs, last = delta_rule(queries, keys, values, betas, log_decays, start)

    state = start
    for t, (query, key, value) in enumerate(zip(*(x.split(1, dim=1) for x in (queries, keys, values)), strict=True)):
        state = state * log_decays[:, t, None].exp()
        state = state + key.mT @ (betas[:, t, None] * (value - key @ state))
        torch.testing.assert_close(outputs[:, t, None], query @ state, atol=1e-4, rtol=0)
    torch.testing.assert_close(last, state, atol=1e-4, rtol=0)
