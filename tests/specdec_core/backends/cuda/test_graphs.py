"""The GPU's networks behind the real runner. Without a GPU, a replay runs the step again on the static buffers."""

import warnings

import pytest
import torch

from specdec_core.backends.cuda import graphs, padding
from specdec_core.backends.cuda.graphs import GraphedNetwork, GraphRecorder
from specdec_core.backends.cuda.load import fast_paths
from specdec_core.backends.cuda.padding import BUCKETS, StaticBatch
from specdec_core.backends.cuda.timing import Stopwatch
from specdec_core.backends.eager.builder import EagerBuilder
from specdec_core.backends.eager.kernels import Kernels
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer
from specdec_core.backends.linear import TORCH
from specdec_core.backends.network import Transformer
from specdec_core.control.costs import KNOTS
from specdec_core.errors import ConfigError
from specdec_core.loading import load
from specdec_core.loading.heads import load_heads
from specdec_core.loading.selftest import self_test
from specdec_core.models.checkpoint import fetch
from specdec_core.models.heads import fit_head
from specdec_core.request import SamplingOptions
from specdec_core.runner.interface import ForwardInput, RunnerInfo
from specdec_core.runner.paged import PagedRunner
from specdec_core.sampling import fused
from specdec_core.sampling.sampler import Query, pick
from specdec_core.sampling.state import SamplingState
from specdec_core.settings import ModelSettings
from specdec_core.weights.load import open_shard
from tests import assistants, eagles, families, heads, tiny
from tests.devices import DEVICE, HAS_GPU, needs_gpu, needs_triton
from tests.networks import TEXT, assert_reads_like, logits_of

pytestmark = needs_triton

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}  # the interpreter is slow
ONE_LAYER = {"num_hidden_layers": 1}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2}
NUM_PAGES = 12


def network_of(folder, device=DEVICE, quantization="none", taps=()):
    spec, weights = open_shard(fetch(ModelSettings(model=folder)), quantization, None)
    return Transformer(EagerBuilder(Loader(spec, weights, torch.float32, device, TORCH, Kernels(), packs=True)), taps)


def info_of(context_length):
    return RunnerInfo(
        **{"model": "", "revision": "", "device": "", "dtype": "float32", "kv_dtype": "float32", "kernel": "triton"},
        **{"vocab_size": tiny.VOCAB_SIZE, "context_length": context_length, "num_threads": 1},
    )


def runner_of(network, record=None, *, is_tried=False):
    """As `load_runner` makes one on a GPU. Untried, the fast kernels are taken on trust, which is quicker."""
    info = info_of(len(TEXT))
    if is_tried:
        info = load.with_fast_kernels(network, info)
    for path in () if is_tried else fast_paths(network.spec, torch.float32, DEVICE):
        setattr(network.builder.loader.kernels, path.field, path.load())
    page_bytes = sum(shape.page_bytes("float32") for shape in network.kv_shapes)
    runner = PagedRunner(network, info, DEVICE, 2 * NUM_PAGES * (page_bytes + network.state_bytes))
    record = record or (GraphRecorder() if HAS_GPU else without_capture)
    if is_tried:
        load.capture_graphs(runner, record)
    else:
        runner.network, runner.record = GraphedNetwork(network, runner.cache, len(TEXT)), record
        for bucket in runner.network.buckets:
            runner.network.capture(bucket, record)
    return runner


def without_capture(step):
    return step


@pytest.fixture
def build(tmp_path, monkeypatch):
    for module in () if HAS_GPU else (graphs, padding):
        monkeypatch.setattr(module, "BUCKETS", (1, 4, 16))
        monkeypatch.setattr("specdec_core.loading.gpu.TRIAL_LENGTH", 10)

    def build(family, record=None, *, is_tried=False, **overrides):
        model = families.build(family, **SMALL | overrides)
        return runner_of(network_of(tiny.save(model, tmp_path)), record, is_tried=is_tried), model

    return build


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ONE_LAYER | {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),
        ("phi3", ONE_LAYER | {"hidden_size": 64, "partial_rotary_factor": 0.5}),
        ("gemma4", {}),
        ("gemma4_moe", {}),
        ("smollm3", {"num_hidden_layers": 2, "no_rope_layers": [1, 0]}),
        ("granitemoe", ONE_LAYER),
        ("gpt2", ONE_LAYER | {"num_key_value_heads": 2}),
        ("qwen3_5_moe", HYBRID),
        ("lfm2", {}),
        ("gpt_oss", {}),
    ],
)
def test_a_family_runs_padded_and_matches_transformers(build, family, overrides):
    runner, model = build(family, **overrides)
    assert_reads_like(model, runner, atol=2e-4)


@pytest.mark.slow
def test_the_fused_delta_net_goes_on_from_a_snapshot_and_from_a_fork(build):
    runner, model = build("qwen3_5", **HYBRID)
    expected = model(torch.tensor([TEXT[:20]])).logits[0, -1:].detach()
    runner.open("a")
    runner.forward([ForwardInput("a", [*TEXT[:19], 7], num_guesses=2)])
    assert runner.open("cached", TEXT[:19]) == PAGE_SIZE and runner.fork("a", "fork", 19)
    logits = runner.forward(
        [ForwardInput("cached", TEXT[16:20]), ForwardInput("fork", TEXT[19:20], num_guesses=1)]
    ).logits
    torch.testing.assert_close(logits.cpu(), expected.expand(2, -1), rtol=0, atol=2e-4)


@pytest.mark.slow
def test_the_fused_delta_net_prefills_in_chunks_beside_decoding_and_keeps_its_states(build, monkeypatch):
    monkeypatch.setattr("specdec_core.backends.cuda.delta_net.MIN_PREFILL", 8)
    runner, model = build("qwen3_5", **HYBRID)
    text = [*TEXT[:20], *[7] * 20, *TEXT[20:22]]  # equal keys are the hardest to invert
    expected = model(torch.tensor([text])).logits[0].detach()
    runner.open("a")
    runner.open("b")
    rows = [runner.forward([ForwardInput("a", text[:4], num_logits=3, num_guesses=2)]).logits[:2]]
    runner.truncate("a", 3)
    rows.append(runner.forward([ForwardInput("b", text[:2]), ForwardInput("a", text[3:40], 37, num_guesses=2)]).logits)
    runner.truncate("a", 39)
    assert runner.open("cached", text[:33]) == 2 * PAGE_SIZE
    rows.append(runner.forward([ForwardInput("a", text[39:]), ForwardInput("cached", text[32:33])]).logits)
    torch.testing.assert_close(torch.cat(rows).cpu(), expected[[1, 2, 1, *range(3, 40), 41, 32]], rtol=0, atol=2e-4)


@pytest.mark.slow
def test_quantised_weights_stay_so_and_pass_the_trial_at_load(build, tmp_path):
    folder = tiny.save(families.build("qwen3_moe", **SMALL | ONE_LAYER), tmp_path)
    runner = runner_of(network_of(folder, quantization="int4"), is_tried=True)
    assert (runner.info.kernel, runner.info.notes) == ("triton+graphs", ())
    expanded = load.load_runner(ModelSettings(model=folder, device="cpu", kernel="torch", quantization="int4"))
    torch.testing.assert_close(logits_of(runner, 5).cpu(), logits_of(expanded, 5), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "eagle3", "assistant"])
def test_a_head_has_graphs_too(build, tmp_path, kind):
    if kind == "mtp":
        model = families.build("qwen3_5", **SMALL | HYBRID, mtp_num_hidden_layers=1)
        heads.save(model, reference := heads.Head(model), tmp_path / "target")
    else:
        model = families.build("gemma4_moe" if kind == "assistant" else "llama")
        tiny.save(model, tmp_path / "target")
    if kind == "eagle3":
        eagles.save(reference := eagles.Head(model.config, taps=[0, 1]), tmp_path / "head", "authors")
    if kind == "assistant":
        (reference := assistants.build("gemma4_moe")).save_pretrained(tmp_path / "head")
    target = fetch(ModelSettings(model=str(tmp_path / "target")))
    named = None if kind == "mtp" else fit_head(fetch(ModelSettings(model=str(tmp_path / "head"))), target)
    runner = runner_of(network_of(target.name, taps=(0, 1) * (kind == "eagle3")))
    ((head,),) = load_heads(runner, target, named).values()
    assert isinstance(head.network, GraphedNetwork), runner.info.notes

    runner.open("a")
    head.open("a")
    hidden, first = runner.forward([ForwardInput("a", TEXT[:3])], keep_hidden=True).hidden, 0 if head.has_kv else 2
    logits = head.forward([ForwardInput("a", TEXT[first + 1 : 4], hidden=hidden[first:])]).logits
    module = {"mtp": heads, "eagle3": eagles, "assistant": assistants}[kind]
    torch.testing.assert_close(logits.cpu(), module.reference_logits(model, reference, TEXT[:4], 1), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "record",
    [lambda step: 1 / 0, lambda step: (lambda: None) if step.args == (1,) else step],
    ids=["fails", "differs at a width that the trial's text never has"],
)
def test_graphs_that_fail_or_differ_are_turned_off_with_a_note(build, record):
    runner, model = build("llama", record, is_tried=True, **ONE_LAYER)
    (note,) = runner.info.notes
    assert note.startswith("The CUDA graphs of the model are off") and runner.info.kernel == "triton"
    assert_reads_like(model, runner)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "wrong", "title"),
    [
        ("attention.attend", lambda batch, layer, queries, *rest: queries, "attention"),
        ("ops.FusedOps.activate", lambda self, x, mlp: x.chunk(2, 1)[0], "norms, RoPE, gates and routing"),
        ("matmul.multiply", lambda *arguments: 1 / 0, "quantised products and experts"),
        (
            "recurrent.FusedRecurrence.__call__",
            lambda self, index, inputs, *rest: inputs[:, :32].view(-1, 2, 16),
            "recurrent layers",
        ),
    ],
    ids=["attention", "gate", "product", "delta net"],
)
def test_a_kernel_that_fails_or_differs_is_turned_off_with_a_note(build, monkeypatch, kernel, wrong, title):
    monkeypatch.setattr(
        "specdec_core.loading.gpu.fast_paths",
        lambda *arguments: [p for p in fast_paths(*arguments) if p.title == title],
    )
    monkeypatch.setattr(f"specdec_core.backends.cuda.{kernel}", wrong)
    runner, model = build("qwen3_5_moe", is_tried=True, **HYBRID)
    assert runner.info.notes[0].startswith(f"The fast kernel for {title} is off")
    assert_reads_like(model, runner)


def test_padding_and_the_check_of_a_graph_write_to_no_page(build):
    runner, _ = build("llama", **ONE_LAYER)
    runner.network.run_eagerly(4)
    runner.network.check(1)
    pools = [pool for layer in runner.cache.values() for pool in (layer.keys, layer.values)]
    assert not any(pool.any() for pool in pools)

    runner.open("a")
    runner.forward([ForwardInput("a", TEXT[:4])])
    before = [pool.clone() for pool in pools]
    runner.open("b")
    logits = runner.forward([ForwardInput("b", TEXT[4:7])]).logits  # in the same bucket, with one token of padding
    for old, new in zip(before, pools, strict=True):
        changed = (old != new).any(3).any(1).flatten().nonzero().flatten()
        assert changed.tolist() == [PAGE_SIZE, PAGE_SIZE + 1, PAGE_SIZE + 2]
    assert len(logits) == 1


@pytest.mark.parametrize("family", ["qwen3", "gemma4", "gemma4_moe", "gpt2", "qwen3_5_moe"])
def test_the_code_that_is_captured_never_reads_a_tensor_on_the_host(family):
    """Tensors on the meta device have no data, so any such read raises. Only the kernels are stood in for."""
    meta = torch.device("meta")
    network = network_of(families.saved(family), meta, "int4")
    kernels = network.builder.loader.kernels
    kernels.attend = lambda batch, layer, queries, *rest: queries
    kernels.multiply = lambda w, x, starts=(0, 1): x.new_empty(len(x), w.num_rows // (len(starts) - 1))
    kernels.recurrence = lambda layer, inputs, batch: inputs.new_empty(len(inputs), 4, 16)
    cache = {index: KvLayer(shape, "float32", 1, meta) for shape in network.kv_shapes for index in shape.layers}
    assert network.body(StaticBatch(64, 2, meta).view(8), cache)[0].shape == (8, 64)


@pytest.mark.skipif(HAS_GPU, reason="torch can use this machine's GPU")
def test_a_model_that_was_given_a_gpu_and_cannot_use_it_fails_with_the_reason(tiny_target):
    with pytest.raises(ConfigError, match=r"given a GPU, but torch sees no GPU that it can use: .*(driver|CUDA)"):
        load.load_runner(ModelSettings(model=tiny_target, device="cuda"))


def test_the_cost_curve_can_step_at_each_narrow_bucket_and_a_wide_batch_gets_little_padding():
    assert {size + side for size in BUCKETS if size <= 256 for side in (0, 1)} <= set(KNOTS.tolist())
    assert all(padding.bucket_for(width) < 1.17 * width for width in range(256, BUCKETS[-1] + 1))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_loads_in_bfloat16_and_passes_its_self_test(family, tmp_path):
    folder = tiny.save(families.build(family), tmp_path)
    runner = load.load_runner(ModelSettings(model=folder, device="cuda", kv_budget_mb=16))
    assert runner.info.kernel == "triton+graphs" and not any(" off" in note for note in runner.info.notes)
    assert self_test(runner) is None


@pytest.mark.gpu
@needs_gpu
def test_a_batch_wider_than_every_bucket_fits_beside_a_budget_from_free_memory(tiny_target):
    runner = load.load_runner(ModelSettings(model=tiny_target, device="cuda", dtype="float32", gpu_memory_share=0.3))
    assert torch.cuda.memory_allocated() < 0.3 * torch.cuda.mem_get_info()[1]
    runner.open("a")
    logits = runner.forward([ForwardInput("a", TEXT * 4)]).logits.cpu()
    expected = tiny.reference_model(tiny_target)(torch.tensor([TEXT * 4])).logits[0, -1:].detach()
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("options", [SamplingOptions(), SamplingOptions(temperature=1, top_k=9, frequency_penalty=1)])
def test_a_step_has_no_synchronisation_besides_its_download(tiny_target, options):
    """torch warns of every wait but one for an event, which is how a `Download` waits."""
    runner = load.load_runner(ModelSettings(model=tiny_target, device="cuda", kv_budget_mb=16))
    query = Query(SamplingState(options, TEXT[:1], tiny.VOCAB_SIZE), TEXT[1:3], 3)
    assert fused.fault(runner.device) is None  # as at load
    runner.open("a")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pick(runner.forward([ForwardInput("a", TEXT[:3], num_logits=3, num_guesses=2)]).logits, [query])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not [warning for warning in caught if "synchronizing" in str(warning.message)]


@pytest.mark.gpu
@needs_gpu
def test_a_stopwatch_waits_for_queued_work():
    x = torch.ones(8192, 8192, device="cuda")
    stopwatch = Stopwatch()
    x @ x
    assert stopwatch.elapsed_s() > 0 and torch.cuda.current_stream().query()
