"""The whole round over real gRPC, on the GPU if there is one."""

import asyncio

import pytest

from specdec_core.settings import BatchSettings
from tests import families, pair, tiny
from tests.devices import DEVICE, HAS_GPU, needs_gpu


@pytest.mark.parametrize(
    ("family", "quantization"), [("llama", "none"), ("llama", "int4"), ("gemma4_moe", "none"), ("qwen3_5_moe", "none")]
)
def test_the_whole_round_gives_the_targets_own_tokens(tmp_path, family, quantization):
    model, prompts = families.build(family), [families.prompt(length, length) for length in (3, 20, 70)]
    folders = [tiny.save(each, tmp_path / name) for name, each in (("target", model), ("draft", tiny.disturbed(model)))]
    settings = {"device": DEVICE.type, "dtype": "float32", "kv_budget_mb": 16, "quantization": quantization}
    target, draft = (pair.settings(folder, **settings) for folder in folders)

    async def answers():
        async with pair.linked(target, draft, batch=BatchSettings(prefill_chunk=32)) as (worker, _):
            assert worker.info.kernel == ("triton+graphs" if HAS_GPU else "native"), worker.info.notes
            return [
                await pair.run_all(worker, [pair.request(ids, 24, depth, **sampling) for ids in prompts])
                for sampling in ({}, {"temperature": 0.8, "top_p": 0.9, "seed": 5})
                for depth in (0, 4)
            ]

    plain, drafted, sampled, sampled_and_drafted = asyncio.run(answers())
    for without, with_draft in zip(plain + sampled, drafted + sampled_and_drafted, strict=True):
        assert with_draft.token_ids == without.token_ids
    assert any(each.num_accepted for each in drafted)
    if quantization == "none":
        assert [each.token_ids for each in plain] == [tiny.reference_greedy(folders[0], ids, 24) for ids in prompts]


REAL_LAYERS = {  # one layer of each, with a small vocabulary and few experts
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
    "qwen3_moe": {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, "num_experts": 16},
}


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("quantization", ["none", "int4"])
@pytest.mark.parametrize("model_type", REAL_LAYERS)
def test_real_layers_in_bfloat16_keep_every_fast_path_and_answer_a_long_prompt(tmp_path, model_type, quantization):
    fields = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 8192, "initializer_range": 0.02}
    folder = tiny.save(
        tiny.build(model_type, num_hidden_layers=1, **fields, **REAL_LAYERS[model_type]).bfloat16(), tmp_path
    )
    settings = pair.settings(folder, device="cuda", kv_budget_mb=256, quantization=quantization)

    async def answer():
        async with pair.linked(settings, settings) as (worker, _):
            assert worker.info.kernel == "triton+graphs" and not any(" off" in note for note in worker.info.notes)
            return await pair.run(worker, pair.request(families.prompt(5000, 0), 40, depth=4))

    result = asyncio.run(answer())
    assert len(result.token_ids) == 40 and result.num_accepted > result.num_drafted / 2  # the draft is the target
