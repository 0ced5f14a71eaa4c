import dataclasses
import os
import random
import shutil
from unittest.mock import Mock

import pytest
import torch

from specdec_core.backends import attention
from specdec_core.backends.interface import Paging
from specdec_core.errors import ModelError
from specdec_core.loading.load import load_runner
from specdec_core.loading.selftest import self_test
from specdec_core.settings import ModelSettings
from tests import families, tiny

PRECISIONS = [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"kv_dtype": "int8"}, {"kv_dtype": "int4"}]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.save(families.build("qwen3_5"), tmp_path_factory.mktemp("hybrid"))


def load(folder, **settings):
    return load_runner(ModelSettings(model=folder, device="cpu", kernel="torch", num_threads=1, **settings))


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_a_sound_runner_passes_and_keeps_nothing(tiny_target, hybrid, precision):
    for folder in (tiny_target, hybrid):
        runner = load(folder, **precision)
        before = runner.usage()
        assert self_test(runner) is None
        assert runner.usage() == before


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_recurrent_state_that_keeps_rejected_guesses_costs_speculation_only(hybrid, precision):
    runner = load(hybrid, **precision)
    forward = runner.network.forward

    def fold_in_guesses(batch, cache):
        ends = (batch.positions[batch.starts[1:] - 1] + 1).tolist()
        steps = [dataclasses.replace(step, final_length=end) for step, end in zip(batch.recurrent, ends, strict=True)]
        for step, position in zip(steps, batch.positions[batch.starts[:-1]].tolist(), strict=True):
            step.before.update({i: dataclasses.replace(state, length=position) for i, state in step.before.items()})
        return forward(dataclasses.replace(batch, recurrent=steps), cache)

    runner.network.forward = fold_in_guesses
    assert "the forward after a rollback moved the logits" in self_test(runner)
    assert runner.usage().num_sequences == 0


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_attention_that_crosses_sequences_is_refused(tiny_target, precision):
    runner = load(tiny_target, **precision)

    def attend_in_one_sequences_pages(batch, *arguments):
        pagings = [Paging(slots, table[:1].expand_as(table)) for slots, table in batch.pagings]
        return attention.attend(dataclasses.replace(batch, pagings=pagings), *arguments)

    runner.network.builder.loader.kernels.attend = attend_in_one_sequences_pages
    with pytest.raises(ModelError, match="cannot be served: a batched forward moved the logits"):
        self_test(runner)
    assert runner.usage().num_sequences == 0


def test_a_model_that_overflows_its_dtype_is_refused(tmp_path):
    model = tiny.build()
    torch.nn.init.constant_(model.model.norm.weight, 1e6)
    folder = tiny.save(model, tmp_path)
    assert self_test(load(folder)) is None
    with pytest.raises(ModelError, match="not finite in float16"):
        self_test(load(folder, dtype="float16"))


def test_settings_too_small_to_test_are_named(tiny_target):
    with pytest.raises(ModelError, match="KV budget"):
        self_test(load(tiny_target, kv_budget_mb=0.001))
    with pytest.raises(ModelError, match="context of 4 tokens is too short"):
        self_test(load(tiny_target, context_length=4))


def test_a_token_that_rounding_sends_to_another_expert_is_no_fault(tiny_target):
    runner, rng = load(tiny_target, dtype="bfloat16"), random.Random(0)
    forward = runner.network.forward

    def with_some_rows_moved(batch, cache):
        output = forward(batch, cache)
        for row in output.logits:
            if rng.random() < 0.05:
                row += row.flip(0)
        return output

    runner.network.forward = with_some_rows_moved
    assert [self_test(runner) for _ in range(5)] == [None] * 5


def test_a_pass_is_remembered_until_the_weights_or_the_settings_change(tiny_target, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_target, tmp_path / "model")
    monkeypatch.setattr("specdec_core.loading.selftest.cache_folder", lambda: tmp_path)
    monkeypatch.setattr("specdec_core.loading.load.MIN_REMEMBERED_PARAMETERS", 0)

    def is_tested(**settings):
        runner = load_runner(ModelSettings(model=str(folder), device="cpu", num_threads=1, **settings))
        runner.forward = Mock(wraps=runner.forward)
        assert self_test(runner) is None
        return runner.forward.called

    assert [is_tested(), is_tested(), is_tested(kv_dtype="int8")] == [True, False, True]
    os.utime(folder / "model.safetensors", ns=(0, 0))
    assert is_tested()
    assert [is_tested(kernel="torch"), is_tested(kernel="torch")] == [True, True]
