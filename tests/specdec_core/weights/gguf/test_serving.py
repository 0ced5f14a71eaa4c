"""GGUF files through the engine, as targets and as drafts."""

import json

import pytest

from specdec_core.request import SamplingOptions
from specdec_core.text.lark import json_rule
from tests import families, gguf_files, heads, tiny
from tests.families import ask, prompt, running

BY_MODEL = {"depth": 4, "drafters": ("model",)}


@pytest.mark.parametrize("family", families.TEXT_FAMILIES)
async def test_a_family_gives_transformers_tokens_with_its_original_as_the_draft(tmp_path, family):
    original = gguf_files.original(family)
    async with running(gguf_files.save(original, tmp_path / "model.gguf"), original) as worker:
        answer = await ask(worker, prompt(21), 24, **BY_MODEL)
    assert answer.token_ids == tiny.reference_greedy(original, prompt(21), 24)
    assert answer.num_accepted > 10


async def test_a_split_file_serves_with_a_gguf_draft(tiny_target, tiny_draft, tmp_path):
    parts = gguf_files.convert(tiny_target).write(tmp_path / "target.gguf", split_max_tensors=8)
    async with running(str(parts[0]), gguf_files.save(tiny_draft, tmp_path / "draft.gguf", "Q8_0")) as worker:
        answer = await ask(worker, prompt(9), 32, **BY_MODEL)
    assert answer.token_ids == tiny.reference_greedy(tiny_target, prompt(9), 32)
    assert 0 < answer.num_accepted < answer.num_drafted


@pytest.mark.parametrize(("family", "kind"), [("llama", "Q4_0"), ("granitemoe", "Q8_0"), ("qwen3_5", "Q5_1")])
async def test_a_quantised_file_gives_the_same_tokens_with_and_without_drafts(tmp_path, family, kind):
    original = gguf_files.original(family)
    async with running(gguf_files.save(original, tmp_path / "model.gguf", kind), original) as worker:
        for sampling in (SamplingOptions(), SamplingOptions(temperature=1.0, seed=3)):
            plain = await ask(worker, prompt(9), 32, depth=0, sampling=sampling)
            drafted = await ask(worker, prompt(9), 32, sampling=sampling, **BY_MODEL)
            assert drafted.token_ids == plain.token_ids
            assert drafted.num_accepted > 0


@pytest.mark.parametrize(("family", "has_side_file"), [("qwen3_5", True), ("qwen3_5_moe", False)])
async def test_an_mtp_layer_drafts_as_its_original_does(tmp_path, family, has_side_file):
    model, head = heads.build(family)
    original = heads.save(model, head, tmp_path / "original")
    contents = gguf_files.convert(original)
    if has_side_file:
        contents, side_file = contents.split_mtp()
        side_file.write(tmp_path / "mtp-model-F32.gguf")
    async with running(str(contents.write(tmp_path / "model.gguf")[0])) as worker:
        drafter = await worker.call(lambda engine: engine.drafting.drafters["mtp"])
        draft, results = drafter.draft, []
        drafter.draft = lambda *args: results.append(draft(*args)) or results[-1]
        answer = await ask(worker, prompt(9), 12, depth=3, drafters=("mtp",))
    assert answer.token_ids == tiny.reference_greedy(original, prompt(9), 12)
    [first] = results[0].drafts.values()
    best = heads.reference_logits(model, head, prompt(9) + answer.token_ids[:1], 3).softmax(-1).max(-1)
    assert first.token_ids == best.indices.tolist()
    assert first.confidences == pytest.approx(best.values.tolist(), rel=1e-3)


async def test_a_grammar_works_on_the_files_vocabulary(tiny_target, tmp_path):
    grammar = "start: " + json_rule({"enum": ["café", "tea"]})
    async with running(gguf_files.save(tiny_target, tmp_path / "model.gguf")) as worker:
        answer = await ask(worker, prompt(9), 32, depth=0, sampling=SamplingOptions(grammar=grammar))
    assert json.loads(tiny.byte_tokenizer().decode(answer.token_ids, skip_special_tokens=True)) in ("café", "tea")
