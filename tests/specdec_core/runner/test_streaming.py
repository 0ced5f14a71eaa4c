"""Experts that are read from the checkpoint when routed to, and the check for fit that suggests it."""

import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from specdec_core.backends.expert_cache import ExpertCache
from specdec_core.errors import ConfigError, ModelError, SpecdecError
from specdec_core.loading import fit
from specdec_core.loading.load import load_runner
from specdec_core.loading.plan import make_plan
from specdec_core.models.checkpoint import fetch
from specdec_core.runner.interface import ForwardInput
from specdec_core.settings import ModelSettings
from tests import families, gguf_files, pair, tiny
from tests.families import ask, prompt, running
from tests.networks import TEXT, logits_of

EXPERT_BYTES = 3 * 32 * 64 * 4  # of the tiny families, in float32
GIB = 1 << 30


def load(model, **settings):
    return load_runner(pair.settings(model, device="cpu", **settings))


@pytest.mark.parametrize(
    ("family", "form", "settings"),
    [
        ("granitemoe", torch.bfloat16, {}),
        ("qwen3_5_moe", torch.float32, {}),
        ("gemma4_moe", "F16", {}),
        ("qwen3_moe", "Q4_0", {}),
        ("granitemoe", torch.float32, {"quantization": "int4"}),
        ("qwen3_moe", torch.float32, {"kernel": "torch"}),
    ],
    ids=str,
)
def test_the_logits_are_those_of_the_loaded_model_at_any_size_of_cache(tmp_path, family, form, settings):
    if isinstance(form, str):
        model = gguf_files.save(gguf_files.original(family), tmp_path / "model.gguf", form)
    else:
        model = tiny.save(families.build(family).to(form), tmp_path)
    loaded = load(model, **settings)
    for num_experts in (1, 4, 100):
        runner = load(model, expert_cache_mb=num_experts * 1.01 * EXPERT_BYTES / 2**20, **settings)
        for length in (120, 1, 3):
            assert torch.equal(logits_of(runner, length), logits_of(loaded, length))
        usage = runner.experts.usage()
        assert usage.bytes_read > 0 and usage.bytes_held <= usage.budget_bytes
    assert usage.num_hits > 0 and usage.num_misses <= 4 * len(runner.network.spec.layers)


def test_an_expert_is_read_once_for_all_tokens_of_a_forward():
    runner = load(families.saved("qwen3_moe"), expert_cache_mb=1.01 * EXPERT_BYTES / 2**20)
    logits_of(runner, len(TEXT))
    assert runner.experts.usage().bytes_read == 2 * 4 * EXPERT_BYTES


def test_the_cache_keeps_the_most_used_though_a_token_cycles_through_more_than_fit():
    class Expert:
        num_bytes, is_lazy = 1, True

        def read(self, *, keeps):
            return self

    cache, hot, rare = ExpertCache(5), [Expert() for _ in range(4)], [Expert() for _ in range(60)]
    for turn in range(30):
        for wanted in (rare[2 * turn : 2 * turn + 2], hot, rare[:1] * (turn == 0)):
            assert not wanted or cache.fetch(wanted) == wanted
    before = cache.usage().num_hits
    cache.fetch(hot)
    assert cache.usage().num_hits == before + 4


def test_no_read_outlives_a_fetch_that_failed():
    has_begun, has_raised, has_ended = (threading.Event() for _ in range(3))

    class Broken:
        num_bytes, is_lazy = 1, False

        def read(self, *, keeps):
            has_begun.wait()
            raise ModelError("cut short")

    class Slow(Broken):
        def read(self, *, keeps):
            has_begun.set()
            has_raised.wait(0.2)  # which runs out, unless the fetch leaves without it
            has_ended.set()

    with pytest.raises(ModelError):
        ExpertCache(100).fetch([Broken(), Slow()])
    had_ended = has_ended.is_set()
    has_raised.set()
    assert had_ended


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}, {"kernel": "torch"}], ids=str)
async def test_a_failed_read_is_an_error_that_names_the_file_and_never_a_token(tmp_path, settings):
    folder = shutil.copytree(families.saved("granitemoe"), tmp_path / "model")
    file = Path(folder, "model.safetensors")
    whole, runner = file.read_bytes(), load(str(folder), expert_cache_mb=1, **settings)
    async with running(
        str(folder), expert_cache_mb=1.01 * EXPERT_BYTES / 2**20 / (3 if "quantization" in settings else 1), **settings
    ) as worker:
        await ask(worker, prompt(9), 4, 0)
        assert worker.snapshot().experts.bytes_read
        os.truncate(file, 5000)
        with pytest.raises(SpecdecError, match=r"model\.safetensors.*cut short"):
            await ask(worker, prompt(9), 4, 0)
    runner.open("a")
    with pytest.raises(ModelError):
        runner.forward([ForwardInput("a", TEXT)])
    file.write_bytes(whole)
    assert torch.equal(logits_of(runner), logits_of(load(str(folder), **settings)))


@pytest.fixture
def planned(tmp_path):
    """For a family's default config, which is that of a large model."""

    def planned(model_type, device, **settings):
        transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
        (tmp_path / "model.safetensors").write_bytes(b"\x02" + bytes(7) + b"{}")
        settings = ModelSettings(model=str(tmp_path), device="cpu", dtype="float16", **settings)
        checkpoint = fetch(settings, weights=False)
        return checkpoint, replace(make_plan(checkpoint, settings), device=torch.device(device))

    return planned


def test_the_check_for_fit_says_which_of_the_two_would_help(planned):
    assert fit.fit_plan(*planned("llama", "cuda"), 16 * GIB, "a card").expert_cache_bytes is None
    with pytest.raises(ModelError, match=r"needs 12\.\d GiB on a card.* fit with --tensor-parallel 4, on as many"):
        fit.fit_plan(*planned("llama", "cuda"), 5 * GIB, "a card")
    with pytest.raises(ModelError, match="No way to split it helps"):
        fit.fit_plan(*planned("llama", "cpu"), 5 * GIB, "a processor")
    with pytest.raises(ModelError, match=r"fit with `expert_cache_mb: \d+` or --tensor-parallel 4"):
        fit.fit_plan(*planned("qwen3_5_moe", "cuda", expert_cache_mb=50_000), 24 * GIB, "a card")
    with pytest.raises(ConfigError, match=r"expert_cache_mb: one expert .* takes 6\.0 MiB"):
        fit.fit_plan(*planned("qwen3_5_moe", "cpu", expert_cache_mb=1), 24 * GIB, "a processor")

    streamed = fit.fit_plan(*planned("qwen3_5_moe", "cpu"), 24 * GIB, "a processor")
    assert 5 * GIB < streamed.expert_cache_bytes < 12 * GIB and "read from the checkpoint" in streamed.notes[-1]


def test_one_card_is_shared_by_what_each_model_needs(tmp_path):
    def model(name, **sizes):
        transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **sizes).save_pretrained(tmp_path / name)
        (tmp_path / name / "model.safetensors").write_bytes(b"\x02" + bytes(7) + b"{}")
        return ModelSettings(model=str(tmp_path / name), device="cpu", dtype="float16")

    large = model("8B", intermediate_size=14336)
    small = model("1B", hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True)
    for_target, for_draft = (share * 24 for share in fit.share_card(large, small, 24 * GIB))
    assert for_target + for_draft == pytest.approx(0.9 * 24) and for_target > 15 + 2 and for_draft > 2.3 + 1
