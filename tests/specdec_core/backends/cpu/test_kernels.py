import time

import pytest
import torch

from specdec_core.backends import attention
from specdec_core.backends.cpu import attention as native_attention
from specdec_core.backends.cpu import library
from specdec_core.backends.cpu.linear import NativeLinear
from specdec_core.backends.kv_cache import STORAGE, KvLayer, KvShape
from specdec_core.backends.stock import kernels
from specdec_core.errors import ConfigError
from specdec_core.runner.batch import pack
from specdec_core.runner.interface import Feed
from specdec_core.runner.load import load_runner
from specdec_core.settings import ModelSettings
from tests import tiny

needs_compiler = pytest.mark.skipif(not library.is_available(), reason="no C compiler with OpenMP")
IDS = list(range(10, 70))


@pytest.fixture(scope="module")
def bfloat16_model(tmp_path_factory):
    """With biases and a tied head, and wide enough that its weights fill whole memory pages."""
    model = tiny.build(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    return tiny.save(tiny.disturbed(model, noise=0.05).bfloat16(), tmp_path_factory.mktemp("bfloat16"))


def logits_of(runner, chunk=100):
    name = f"chunks of {chunk}"
    runner.open(name)
    chunks = [IDS[start : start + chunk] for start in range(0, len(IDS), chunk)]
    return torch.cat([runner.forward([Feed(name, ids, len(ids))]).logits for ids in chunks])


@pytest.mark.parametrize("kernel", kernels.KERNELS)
def test_every_kernel_gives_transformers_float32_logits(bfloat16_model, kernel):
    try:
        runner = load_runner(ModelSettings(model=bfloat16_model, kernel=kernel))
    except ConfigError as error:
        pytest.skip(str(error))
    expected = tiny.reference_model(bfloat16_model)(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(logits_of(runner), expected, atol=5e-5, rtol=0)


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("num_rows", [0, 1, 2, 5, 7, 200])
def test_the_native_product_is_right_for_sizes_that_fill_no_whole_tile(dtype, num_rows):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(83, 37).to(dtype), torch.randn(83), torch.randn(num_rows, 37)
    torch.testing.assert_close(NativeLinear(weight, bias)(x), x @ weight.float().T + bias)


@needs_compiler
@pytest.mark.parametrize("kv_dtype", STORAGE)
def test_native_logits_are_the_same_to_the_last_bit_at_every_width(bfloat16_model, kv_dtype):
    runner = load_runner(ModelSettings(model=bfloat16_model, kv_dtype=kv_dtype))
    whole = logits_of(runner)
    assert all(torch.equal(logits_of(runner, chunk), whole) for chunk in (1, 2, 5, 17))


@needs_compiler
@pytest.mark.parametrize("window", [0, 20])
@pytest.mark.parametrize("kv_dtype", STORAGE)
def test_native_attention_equals_torchs_on_scattered_pages(kv_dtype, window):
    torch.manual_seed(0)
    layers = [KvLayer(KvShape((0,), 2, 32), kv_dtype, 8, torch.device("cpu")) for _ in range(2)]
    for lengths, counts in [((0, 0), (45, 3)), ((45, 3), (1, 18))]:
        batch = pack([Feed("", [0] * count) for count in counts], lengths, [[5, 0, 3], [7, 2]])
        qkv = [torch.randn(sum(counts), heads, 32) for heads in (6, 2, 2)]
        expected = attention.attend(batch, layers[0], *qkv, 0.2, window)
        torch.testing.assert_close(
            native_attention.attend(batch, layers[1], *qkv, 0.2, window), expected, atol=2e-3, rtol=0
        )


@pytest.mark.parametrize(("kv_dtype", "error", "saving"), [("int8", 0.01, 1.8), ("int4", 0.11, 3.3)])
def test_a_quantised_cache_is_small_and_copes_with_an_outlier_channel(kv_dtype, error, saving):
    torch.manual_seed(0)
    shape = KvShape((0,), 2, 64)
    layer = KvLayer(shape, kv_dtype, 2, torch.device("cpu"))
    vectors = torch.randn(32, 2, 64)
    vectors[..., 7] += 30
    layer.write(torch.arange(32), vectors, vectors)
    for stored in layer.read(torch.arange(2)):
        assert (layer.unrotate(stored.transpose(0, 1)) - vectors).norm() < error * vectors.norm()
    tensors = (layer.keys, layer.values, layer.key_scales, layer.value_scales)
    assert sum(tensor.nbytes for tensor in tensors) == 2 * shape.page_bytes(kv_dtype)
    assert shape.page_bytes("float16") >= saving * shape.page_bytes(kv_dtype)


@pytest.mark.parametrize(("costs", "chosen"), [((9, 1), "second"), ((1, 9), "first"), ((1.2, 1), "first")])
def test_the_trial_keeps_the_preferred_kernel_unless_another_is_clearly_faster(monkeypatch, costs, chosen):
    clock = []
    fakes = {
        name: lambda *_, cost=cost: lambda x: clock.append(cost)
        for name, cost in zip(("first", "second"), costs, strict=True)
    }
    monkeypatch.setattr(kernels, "KERNELS", fakes)
    monkeypatch.setattr(kernels, "TRIAL_WEIGHTS", 64)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    assert kernels.choose_kernel(torch.nn.Linear(16, 16), "auto") == chosen


def test_without_a_compiler_another_kernel_serves(monkeypatch, bfloat16_model):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    assert load_runner(ModelSettings(model=bfloat16_model)).info.kernel != "native"
    with pytest.raises(ConfigError, match="kernel: native does not work"):
        load_runner(ModelSettings(model=bfloat16_model, kernel="native"))
