"""A wrong head still gives the right text, so DFlash's own logits are held against its reference."""

import asyncio
import functools

import pytest
import torch

from specdec_core.backends.dflash2 import NON_CANDIDATE_PENALTY
from specdec_core.drafters import head as head_drafter
from specdec_core.errors import ModelError
from specdec_core.models.pairing import choose_draft
from specdec_core.settings import ModelSettings
from tests import dflashes, families, gguf_files, tiny
from tests.families import WINDOW, ask, prompt, running

DEPTH, TOLERANCE = 4, 2e-3
SCALE, CAP = 0.5, 2.0
GGUF_NAMES = {
    "fc.weight": "fc.weight",
    "hidden_norm.weight": "enc.output_norm.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
} | {
    f"layers.{index}.{sublayer}_conv.{part}": f"blk.{index}.{gguf_sublayer}_conv_{gguf_part}"
    for index in range(2)
    for sublayer, gguf_sublayer in (("attention", "attn"), ("mlp", "ffn"))
    for part, gguf_part in (("base_kernel", "base"), ("kernel_projection.weight", "proj.weight"))
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    model = families.build("llama", num_hidden_layers=6)
    heads = {kind: dflashes.build(kind) for kind in ("dflash", "dflash2")}
    return model, heads, tiny.save(model, tmp_path_factory.mktemp("target"))


def save_gguf(head, folder, output_multiplier=1.0, final_logit_softcapping=0.0):
    stored = dflashes.tensors_of(head)
    own = {gguf_name: stored.pop(name).numpy() for name, gguf_name in GGUF_NAMES.items() if name in stored}
    config = dflashes.FIELDS | {"model_type": "qwen3"}
    contents = gguf_files.convert(folder, config, {f"model.{name}": tensor for name, tensor in stored.items()})
    metadata = contents.metadata | {
        "tokenizer.ggml.mask_token_id": dflashes.MASK_ID,
        "{arch}.target_layers": dflashes.TAPS,
    }
    metadata |= {"{arch}.block_size": dflashes.BLOCK_SIZE, "{arch}.attention.sliding_window_pattern": [True, False]}
    if head.kind == "dflash2":
        keys = {"logit_scale": output_multiplier, "final_logit_softcapping": final_logit_softcapping}
        keys |= dflashes.DFLASH2 | {"attention.causal": False}
        metadata |= {"{arch}." + key: value for key, value in keys.items()}
    return str(gguf_files.Contents("dflash", metadata, contents.tensors | own).write(folder / "dflash-tiny.gguf")[0])


def assert_selected(row, logits, gains):
    """The candidates are the likeliest tokens, as far as rounding can tell, and only they have the selector's score."""
    is_candidate = row > -NON_CANDIDATE_PENALTY / 2
    assert is_candidate.sum() == dflashes.TOP_K
    assert logits[is_candidate].min() > logits[~is_candidate].max() - 2 * TOLERANCE
    expected = torch.where(is_candidate, logits + gains, logits - NON_CANDIDATE_PENALTY)
    torch.testing.assert_close(row, expected, rtol=1e-6, atol=2 * TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "layout", "is_capped", "settings"),
    [
        ("dflash", "z-lab", False, {}),
        ("dflash", "speculators", False, {"kernel": "torch"}),
        ("dflash", "gguf", False, {}),
        ("dflash2", "z-lab", True, {"kernel": "torch"}),
        ("dflash2", "speculators", False, {}),
        ("dflash2", "gguf", True, {}),
        pytest.param("dflash2", "z-lab", False, {"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
async def test_every_guess_equals_the_reference_in_a_batch_across_the_window_and_after_a_cache_hit(
    models, tmp_path, monkeypatch, kind, layout, is_capped, settings
):
    model, heads, target = models
    head, fields = heads[kind], {"output_multiplier": SCALE, "final_logit_softcapping": CAP} if is_capped else {}
    if layout == "gguf":
        saved = save_gguf(head, tmp_path, **fields)
    else:
        saved = dflashes.save(head, tmp_path / "head", layout, **fields)
    seen, add_guesses = [], head_drafter.add_guesses

    def watched(logits, chains):
        seen.extend((each.sampling.length, each.token_ids[:], row) for each, row in zip(chains, logits, strict=True))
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

    assert {len(guesses) for _, guesses, _ in seen} == set(range(DEPTH))
    reference = functools.cache(functools.partial(dflashes.reference_slots, model, head))
    for length, guesses, row in seen:
        [text] = [
            (*ids, *each.token_ids) for ids, each in zip(prompts, answers, strict=True) if 0 < length - len(ids) <= 8
        ]
        logits, state = (each[len(guesses)] for each in reference(text[:length]))
        if is_capped:
            logits = CAP * torch.tanh(logits * SCALE / CAP)
        if kind == "dflash2":
            assert_selected(row, logits, head.candidate_selector(state, [*text[:length], *guesses][-1]))
        else:
            torch.testing.assert_close(row, logits, rtol=0, atol=TOLERANCE)
    if kind == "dflash2":  # each guess is the selector's best, given the one before
        picks = {(length, (*guesses, int(row.argmax()))) for length, guesses, row in seen}
        assert all((length, tuple(guesses)) in picks for length, guesses, _ in seen if guesses)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
async def test_a_depth_past_the_block_changes_no_token(models, tmp_path, kind):
    _, heads, target = models
    async with running(target, head=dflashes.save(heads[kind], tmp_path / "head", "z-lab")) as worker:
        answer = await ask(worker, prompt(9), 16, 2 * dflashes.BLOCK_SIZE, ("head",))
    assert answer.token_ids == tiny.reference_greedy(target, prompt(9), 16)


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"architectures": ["LiLiCorrDraftModel"]}, "LiLiCorr"),
        ({"architectures": ["Qwen3DSparkModel"]}, "DSpark"),
        ({"speculators_model_type": "peagle"}, "peagle"),
    ],
)
def test_another_kind_of_head_is_refused_by_name(models, tmp_path, changes, kind):
    _, heads, target = models
    folder = dflashes.save(heads["dflash"], tmp_path / "head", "z-lab")
    families.edit_json(f"{folder}/config.json", **changes)
    with pytest.raises(ModelError, match=f"a head of the kind {kind}, which is not supported"):
        choose_draft(ModelSettings(model=target), folder)


@pytest.mark.parametrize(("field", "value"), [("conv_group_size", 48), ("selector_top_k", tiny.VOCAB_SIZE + 1)])
def test_a_dflash2_size_that_cannot_work_is_named(models, tmp_path, field, value):
    _, heads, target = models
    folder = dflashes.save(heads["dflash2"], tmp_path / "head", "speculators")
    families.edit_json(f"{folder}/config.json", **{field: value})
    with pytest.raises(ModelError, match=f"`{field}` is {value}"):
        choose_draft(ModelSettings(model=target), folder)
