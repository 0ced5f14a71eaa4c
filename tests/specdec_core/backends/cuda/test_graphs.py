"""The GPU's networks behind the real runner. Without a GPU, a replay runs the step again on the static buffers."""

import warnings

import pytest
import torch

from specdec_core.backends.cuda import load as cuda
from specdec_core.backends.cuda.graphs import GraphRecorder
from specdec_core.backends.cuda.padding import BUCKETS, StaticBatch
from specdec_core.backends.cuda.timing import Stopwatch
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.network import EagerNetwork
from specdec_core.backends.eager.ops import Ops
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer
from specdec_core.backends.linear import TORCH
from specdec_core.control.costs import KNOTS
from specdec_core.models.checkpoint import fetch
from specdec_core.request import SamplingOptions
from specdec_core.runner import load
from specdec_core.runner.interface import Feed, RunnerInfo
from specdec_core.runner.paged import PagedRunner
from specdec_core.runner.selftest import self_test
from specdec_core.sampling.sampler import Query, pick
from specdec_core.sampling.state import SamplingState
from specdec_core.settings import ModelSettings
from specdec_core.weights.load import open_weights
from tests import families, tiny
from tests.devices import DEVICE, HAS_GPU, needs_gpu, needs_triton
from tests.networks import TEXT, assert_reads_like

pytestmark = needs_triton

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}  # the interpreter is slow
ONE_LAYER = {"num_hidden_layers": 1}
NUM_PAGES = 6


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Makes a runner as `load_runner` does on a GPU, and returns it with the model of its checkpoint."""

    def build(family, record=None, *, try_kernels=False, **overrides):
        if not try_kernels:
            monkeypatch.setattr(cuda, "_try_attention", lambda *arguments: None)
        model = families.build(family, **SMALL | overrides)
        network, kernel, notes = cuda.build_network(loader_of(model, tmp_path, DEVICE), len(TEXT), "float32")
        info = RunnerInfo(
            **{"model": family, "revision": "", "device": "", "dtype": "float32", "kv_dtype": "float32"},
            **{"vocab_size": tiny.VOCAB_SIZE, "context_length": len(TEXT), "num_threads": 1},
            kernel=kernel,
            notes=notes,
        )
        budget_bytes = NUM_PAGES * (network.kv_shape.page_bytes("float32") + 2 * network.state_bytes)
        runner = PagedRunner(network, info, DEVICE, budget_bytes)
        load.capture_graphs(runner, record or (GraphRecorder() if HAS_GPU else lambda step: step))
        return runner, model

    return build


def loader_of(model, folder, device):
    checkpoint = fetch(ModelSettings(model=tiny.save(model, folder)))
    return Loader(checkpoint.spec, open_weights(checkpoint), torch.float32, device, TORCH)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ONE_LAYER | {"attention_bias": True, "mlp_bias": True}),
        ("mistral", ONE_LAYER),
        ("qwen2", {}),
        ("qwen3", ONE_LAYER),
        ("phi3", ONE_LAYER | {"hidden_size": 64, "partial_rotary_factor": 0.5}),
        ("gemma3", {}),
        ("smollm3", {"num_hidden_layers": 2, "no_rope_layers": [1, 0]}),
        ("granite", ONE_LAYER),
        ("gpt2", ONE_LAYER | {"num_key_value_heads": 2}),
    ],
)
def test_a_dense_family_runs_padded_and_matches_transformers(build, family, overrides):
    runner, model = build(family, **overrides)
    assert (runner.info.kernel, runner.info.notes) == ("triton+graphs", ())
    assert_reads_like(model, runner)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "reason"), [("qwen3_moe", "experts"), ("qwen3_5", "recurrent")])
def test_another_family_runs_eagerly_and_says_so(build, family, reason):
    runner, model = build(family)
    (note,) = runner.info.notes
    assert "eagerly" in note and reason in note and runner.info.kernel == "triton"
    assert_reads_like(model, runner)


def test_after_a_failed_capture_the_model_runs_eagerly_and_says_so(build):
    def record(step):
        raise RuntimeError("operation not permitted when stream is capturing\nand pages of advice")

    runner, model = build("llama", record, try_kernels=True, **ONE_LAYER)
    (note,) = runner.info.notes
    assert "eagerly" in note and note.endswith("when stream is capturing).") and runner.info.kernel == "triton"
    assert_reads_like(model, runner)


def test_kernels_that_give_a_wrong_answer_are_not_used(build, monkeypatch):
    monkeypatch.setattr("specdec_core.backends.cuda.attention.attend", lambda batch, layer, queries, *rest: queries)
    runner, model = build("llama", try_kernels=True)
    assert runner.info.kernel == "torch" and "differs from torch's" in runner.info.notes[0]
    assert_reads_like(model, runner)


def test_padding_writes_to_no_page(build):
    steps = []
    runner, _ = build("llama", lambda step: steps.append(step) or step, **ONE_LAYER)
    pools = [pool for layer in runner.cache.values() for pool in (layer.keys, layer.values)]
    with torch.inference_mode():
        steps[-2]()  # as a capture does
    assert not any(pool.any() for pool in pools)

    runner.open("a")
    runner.forward([Feed("a", TEXT[:4])])
    before = [pool.clone() for pool in pools]
    runner.open("b")
    runner.forward([Feed("b", TEXT[4:7])])  # in the same bucket, with one token of padding
    for old, new in zip(before, pools, strict=True):
        changed = (old != new).any(3).any(1).flatten().nonzero().flatten()
        assert changed.tolist() == [PAGE_SIZE, PAGE_SIZE + 1, PAGE_SIZE + 2]


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "gpt2"])
def test_the_code_that_is_captured_never_reads_a_tensor_on_the_host(family, tmp_path):
    """Tensors on the meta device have no data, so any such read raises."""
    meta = torch.device("meta")
    loader = loader_of(families.build(family), tmp_path, meta)
    network = EagerNetwork(loader, lambda batch, layer, queries, *rest: queries, Ops())
    cache = {index: KvLayer(network.kv_shape, "float32", 1, meta) for index in network.kv_shape.layers}
    assert network.forward(StaticBatch(64, meta).view(8), cache).logits.shape == (8, tiny.VOCAB_SIZE)


def test_the_kv_budget_leaves_room_for_graphs(build, tmp_path):
    runner, _ = build("llama")
    checkpoint, free_bytes = fetch(ModelSettings(model=str(tmp_path))), 10 << 30
    assert 9 << 30 < cuda.kv_budget_bytes(free_bytes, checkpoint, runner.network) < free_bytes - cuda.GRAPH_BYTES


def test_the_cost_curve_can_step_at_every_bucket():
    assert {size + side for size in BUCKETS for side in (0, 1)} <= set(KNOTS.tolist())


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_loads_in_bfloat16_and_passes_its_self_test(family, tmp_path):
    folder = tiny.save(families.build(family), tmp_path)
    runner = load.load_runner(ModelSettings(model=folder, device="cuda", kv_budget_mb=16))
    is_dense = "moe" not in family and "qwen3_5" not in family
    assert runner.info.kernel == ("triton+graphs" if is_dense else "triton"), runner.info.notes
    assert self_test(runner) is None


@pytest.mark.gpu
@needs_gpu
def test_a_batch_wider_than_every_bucket_fits_beside_a_budget_from_free_memory(tiny_target):
    runner = load.load_runner(ModelSettings(model=tiny_target, device="cuda", dtype="float32", gpu_memory_share=0.3))
    assert torch.cuda.memory_allocated() < 0.3 * torch.cuda.mem_get_info()[1]
    runner.open("a")
    logits = runner.forward([Feed("a", TEXT * 2)]).logits.cpu()
    expected = tiny.reference_model(tiny_target)(torch.tensor([TEXT * 2])).logits[0, -1:].detach()
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("options", [SamplingOptions(), SamplingOptions(temperature=1, top_k=9, frequency_penalty=1)])
def test_a_step_synchronises_once(tiny_target, options):
    runner = load.load_runner(ModelSettings(model=tiny_target, device="cuda", kv_budget_mb=16))
    query = Query(SamplingState(options, TEXT[:1], tiny.VOCAB_SIZE), TEXT[1:3], 3)
    runner.open("a")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pick(runner.forward([Feed("a", TEXT[:3], num_logits=3, num_guesses=2)]).logits, [query])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.gpu
@needs_gpu
def test_a_stopwatch_waits_for_queued_work():
    x = torch.ones(8192, 8192, device="cuda")
    stopwatch = Stopwatch()
    x @ x
    assert stopwatch.elapsed_s() > 0 and torch.cuda.current_stream().query()
