"""Which back end a model gets, and what that is said to cost."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch

from specdec_core.backends import hardware
from specdec_core.backends.cpu.loader import NativeBuilder
from specdec_core.backends.eager.builder import EagerBuilder
from specdec_core.backends.eager.matrices import DeviceMatrix
from specdec_core.errors import ConfigError, ModelError
from specdec_core.loading import fit
from specdec_core.loading.load import load_runner
from specdec_core.loading.plan import WORKING_BYTES, make_plan, peak_bytes
from specdec_core.loading.selftest import self_test
from specdec_core.loading.target import load_target
from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings
from specdec_core.weights.load import open_weights
from tests import families, gguf_files, tiny
from tests.networks import logits_of
from tests.reference import relative_error

ROOT = Path(__file__).parents[3]
# Loads a model in a new process, and prints its info, what it imported, and how far its memory rose.
LOAD = """
import dataclasses, json, psutil, sys
from specdec_core.loading.load import load_runner
from specdec_core.loading.selftest import self_test
from specdec_core.settings import ModelSettings
before = psutil.Process().memory_info().rss
runner = load_runner(ModelSettings(**json.loads(sys.argv[1])))
assert self_test(runner) is None
status = open("/proc/self/status").read().split() if sys.platform == "linux" else ["VmHWM:", 0]
grown = 1024 * int(status[status.index("VmHWM:") + 1]) - before
print(json.dumps(dataclasses.asdict(runner.info) | {"modules": list(sys.modules), "grown_bytes": grown}))
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tiny.save(tiny.build(head_dim=32).bfloat16(), tmp_path_factory.mktemp("llama"))
    return ModelSettings(model=folder, device="cpu", num_threads=1)


def load_apart(settings, **environment):
    command = [sys.executable, "-c", LOAD, json.dumps(dataclasses.asdict(settings))]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("changes", "is_draft", "network", "kernel", "quantization", "kv_dtype"),
    [
        ({}, False, NativeBuilder, "native", "none", "float32"),
        ({}, True, NativeBuilder, "native", "int4", "float16"),
        ({"quantization": "none"}, True, NativeBuilder, "native", "none", "float32"),
        ({"quantization": "int4", "kv_dtype": "int8"}, False, NativeBuilder, "native", "int4", "int8"),
        ({"dtype": "bfloat16"}, False, NativeBuilder, "native", "none", "bfloat16"),
        ({"dtype": "float16"}, True, EagerBuilder, "torch", "none", "float16"),
        ({"kernel": "torch"}, True, EagerBuilder, "torch", "none", "float32"),
    ],
    ids=str,
)
def test_the_settings_choose_the_back_end(llama, changes, is_draft, network, kernel, quantization, kv_dtype):
    runner = load_runner(dataclasses.replace(llama, **changes), is_draft=is_draft)
    info = runner.info
    assert type(runner.network.builder) is network
    assert (info.kernel, info.quantization, info.kv_dtype, info.notes) == (kernel, quantization, kv_dtype, ())
    assert info.is_batch_invariant == (network is NativeBuilder)
    assert self_test(runner) is None


@pytest.mark.parametrize("family", ["gemma3", "granitemoe"])
def test_a_forward_in_one_call_gives_the_bits_of_its_steps(family):
    runner = load_runner(ModelSettings(model=families.saved(family), device="cpu", quantization="int8"))
    in_one_call = logits_of(runner)
    assert runner.network._is_one_call
    runner.network._is_one_call = False
    assert torch.equal(logits_of(runner), in_one_call)


def test_torch_leaves_the_cores_to_the_native_network(llama):
    assert load_runner(dataclasses.replace(llama, num_threads=2)).info.num_threads == 2
    assert torch.get_num_threads() == 1


def test_torch_expands_quantised_weights_and_says_so(llama):
    native, expanded = (
        load_runner(dataclasses.replace(llama, quantization="int4", kernel=kernel)) for kernel in ("native", "torch")
    )
    assert "expanded to float32" in expanded.info.notes[0]
    exact = logits_of(load_runner(llama))
    assert relative_error(logits_of(native), logits_of(expanded)) < relative_error(logits_of(expanded), exact) / 4


def test_a_shape_that_the_native_network_refuses_keeps_its_weights_quantised(tmp_path):
    folder = tiny.save(tiny.build(head_dim=6), tmp_path)
    runner = load_runner(ModelSettings(model=folder, device="cpu", quantization="int8", num_threads=1))
    assert (type(runner.network.builder), runner.info.kernel, runner.info.notes) == (EagerBuilder, "native", ())
    assert self_test(runner) is None


def test_a_kernel_that_cannot_hold_the_weights_is_refused(tiny_target):
    with pytest.raises(ConfigError, match="kernel: fbgemm does not work"):
        load_runner(ModelSettings(model=tiny_target, device="cpu", kernel="fbgemm"))


def test_the_check_for_fit_counts_the_weights_as_the_back_end_holds_them(llama, monkeypatch):
    checkpoint = fetch(llama)
    monkeypatch.setattr(hardware, "free_host_bytes", lambda: peak_bytes(checkpoint, make_plan(checkpoint, llama)))
    load_runner(llama)
    with pytest.raises(ModelError, match="needs"):
        load_runner(dataclasses.replace(llama, kernel="torch", quantization="int4"))


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    """Its rows are whole blocks of 256."""
    model = tiny.build(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    return tiny.save(model, tmp_path_factory.mktemp("wide"))


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ2_XS", "IQ3_S", "MXFP4"])
def test_the_fit_counts_each_gguf_type_as_a_gpu_holds_it(wide_llama, tmp_path, kind):
    contents = gguf_files.convert(wide_llama)
    for name, tensor in contents.tensors.items():
        if gguf_files.is_quantisable(name, tensor, gguf.GGMLQuantizationType[kind]):
            contents.tensors[name] = gguf_files.random_blocks(kind, tensor.shape)
    settings = ModelSettings(model=str(contents.write(tmp_path / "model.gguf")[0]), device="cpu", dtype="float16")
    checkpoint = fetch(settings)
    weights, held = open_weights(checkpoint), 0
    for name in (name for name, shape in checkpoint.spec.shapes() if len(shape) == 2):
        matrix = DeviceMatrix(weights, [name], torch.float16, torch.device("meta"))
        held += sum(part.nbytes for part in (matrix.codes, matrix.scales, matrix.offsets) if part is not None)
    plan = dataclasses.replace(make_plan(checkpoint, settings), device=torch.device("cuda"))
    assert held <= peak_bytes(checkpoint, plan) - WORKING_BYTES <= 1.01 * held


def test_a_gpus_workspace_holds_the_logits_of_a_large_vocabulary(llama):
    checkpoint = dataclasses.replace(fetch(llama), vocab_size=262144)
    assert fit.workspace_bytes(checkpoint) > 2 * 512 * 262144 * torch.float32.itemsize


def test_a_context_that_does_not_fit_is_noted(llama):
    runner = load_runner(dataclasses.replace(llama, kv_budget_mb=0.25))
    assert runner.info.notes[0].startswith("The KV cache holds 256 of the model's 1024 tokens of context.")


@pytest.mark.slow
def test_with_no_compiler_a_quantised_model_runs_with_a_note_and_without_transformers(llama, tmp_path):
    settings = dataclasses.replace(llama, quantization="int8")
    loaded = load_apart(settings, CC="no-such-compiler", XDG_CACHE_HOME=str(tmp_path))
    assert loaded["kernel"] != "native" and "C compiler" in loaded["notes"][0]
    assert "transformers" not in loaded["modules"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("changes", [{}, {"quantization": "int8"}, {"kernel": "torch"}], ids=str)
def test_the_check_for_fit_predicts_the_peak_of_a_real_load(changes):
    settings = ModelSettings(model="HuggingFaceTB/SmolLM2-360M-Instruct", device="cpu", **changes)
    checkpoint, loaded = fetch(settings), load_apart(settings)
    assert loaded["grown_bytes"] == pytest.approx(peak_bytes(checkpoint, make_plan(checkpoint, settings)), rel=0.15)
    assert "transformers" not in loaded["modules"]


def test_a_head_that_cannot_be_found_stops_the_load_only_if_it_is_required(tmp_path, caplog):
    target = tiny.save(families.build("llama"), tmp_path / "target")
    settings = ModelSettings(model=target, head=tmp_path / "gone.gguf", num_threads=1)
    with pytest.raises(ModelError, match="There is no file"):
        load_target(settings)
    assert load_target(dataclasses.replace(settings, head_required=False)).heads == {}
    assert "Going on without the head" in caplog.text
