"""The whole round over real gRPC, on the GPU if there is one."""

import asyncio

import pytest

from specdec_core.settings import BatchSettings
from tests import families, pair, tiny
from tests.devices import DEVICE, HAS_GPU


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
