"""A wrong head still gives the right text, so DFlash's own logits are held against its reference."""

import asyncio
import functools

import pytest
import torch

from specdec_core.drafters import head as head_drafter
from specdec_core.errors import ModelError
from specdec_core.models.pairing import choose_draft
from specdec_core.settings import ModelSettings
from tests import dflashes, families, gguf_files, tiny
from tests.families import WINDOW, ask, prompt, running

DEPTH = 4


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    model = families.build("llama", num_hidden_layers=6)
    return model, dflashes.build(), tiny.save(model, tmp_path_factory.mktemp("target"))


def save_gguf(head, folder):
    stored = dflashes.tensors_of(head)
    own = {
        "fc.weight": stored.pop("fc.weight").numpy(),
        "enc.output_norm.weight": stored.pop("hidden_norm.weight").numpy(),
    }
    config = dflashes.FIELDS | {"model_type": "qwen3"}
    contents = gguf_files.convert(folder, config, {f"model.{name}": tensor for name, tensor in stored.items()})
    metadata = contents.metadata | {
        "tokenizer.ggml.mask_token_id": dflashes.MASK_ID,
        "{arch}.target_layers": dflashes.TAPS,
    }
    metadata |= {"{arch}.block_size": dflashes.BLOCK_SIZE, "{arch}.attention.sliding_window_pattern": [True, False]}
    return str(gguf_files.Contents("dflash", metadata, contents.tensors | own).write(folder / "dflash-tiny.gguf")[0])


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("z-lab", {}),
        ("speculators", {"kernel": "torch"}),
        ("gguf", {}),
        pytest.param("z-lab", {"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
async def test_every_guess_equals_the_reference_in_a_batch_across_the_window_and_after_a_cache_hit(
    models, tmp_path, monkeypatch, layout, settings
):
    model, head, target = models
    saved = save_gguf(head, tmp_path) if layout == "gguf" else dflashes.save(head, tmp_path / "head", layout)
    seen, add_guesses = [], head_drafter.add_guesses

    def watched(logits, chains):
        seen.extend((each.sampling.length, len(each.token_ids), row) for each, row in zip(chains, logits, strict=True))
        return add_guesses(logits, chains)

    monkeypatch.setattr(head_drafter, "add_guesses", watched)
    monkeypatch.setattr(head_drafter, "MAX_BACKLOG", 20)
    prompts = [prompt(WINDOW - 3), prompt(2, seed=2), prompt(40, seed=1)]
    async with running(target, head=saved, prefill_chunk=16, **settings) as worker:
        answers = await asyncio.gather(*(ask(worker, each, 8, DEPTH, ("head",)) for each in prompts))
        prompts.append(prompts[-1] + answers[-1].token_ids + prompt(9))
        answers.append(await ask(worker, prompts[-1], 8, DEPTH, ("head",)))
    assert [each.token_ids for each in answers] == [tiny.reference_greedy(target, each, 8) for each in prompts]
    assert answers[-1].updates[0].num_cached_tokens >= 32

    assert {step for _, step, _ in seen} == set(range(DEPTH))
    reference = functools.cache(functools.partial(dflashes.reference_logits, model, head))
    for length, step, row in seen:
        [text] = [
            (*ids, *each.token_ids) for ids, each in zip(prompts, answers, strict=True) if 0 < length - len(ids) <= 8
        ]
        torch.testing.assert_close(row, reference(text[:length], DEPTH)[step], rtol=0, atol=2e-3)


async def test_a_depth_past_the_block_changes_no_token(models, tmp_path):
    _, head, target = models
    async with running(target, head=dflashes.save(head, tmp_path / "head", "z-lab")) as worker:
        answer = await ask(worker, prompt(9), 16, 2 * dflashes.BLOCK_SIZE, ("head",))
    assert answer.token_ids == tiny.reference_greedy(target, prompt(9), 16)


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"dflash_config": {"conv_kernel_size": 2, "selector_rank": 256}}, "DFlash2"),
        ({"architectures": ["Qwen3DSparkModel"]}, "DSpark"),
        ({"speculators_model_type": "peagle"}, "peagle"),
    ],
)
def test_another_kind_of_head_is_refused_by_name(models, tmp_path, changes, kind):
    _, head, target = models
    folder = dflashes.save(head, tmp_path / "head", "z-lab")
    families.edit_json(f"{folder}/config.json", **changes)
    with pytest.raises(ModelError, match=f"a head of the kind {kind}, which is not supported"):
        choose_draft(ModelSettings(model=target), folder)
