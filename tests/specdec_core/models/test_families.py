"""Speculative output equals transformers' own, for every family and for pairs that differ in shape."""

import asyncio

import pytest
import torch

from specdec_core.errors import ModelError
from specdec_core.models.families import FAMILIES
from specdec_core.request import SamplingOptions
from specdec_core.settings import SpeculationSettings
from tests import families, tiny
from tests.families import ask, prompt, running

BY_MODEL = {"drafters": ("model",)}


def save_pair(model, folder, noise=0.004):
    return tiny.save(model, folder / "target"), tiny.save(tiny.disturbed(model, noise), folder / "draft")


def padded(model):
    """With 128 more rows, which win about a third of the time."""
    torch.manual_seed(0)
    model.resize_token_embeddings(tiny.VOCAB_SIZE + 128, mean_resizing=False)
    return model


def test_every_known_family_is_tested_here():
    assert {model_type for model_type, _ in families.TEXT_FAMILIES.values()} == set(FAMILIES)


@pytest.mark.parametrize("family", families.FAMILIES)
async def test_a_family_equals_transformers_as_target_and_as_draft(tmp_path, family):
    target, draft = save_pair(families.build(family), tmp_path)
    # (prompt length, depth): prompts end short of the window's edge, on it and past it, and take several chunks.
    batch = [(3, 4), (families.WINDOW - 2, 8), (families.WINDOW, 1), (37, 3), (9, 0)]

    async with running(target, draft, prefill_chunk=24) as worker:
        answers = await asyncio.gather(*(ask(worker, prompt(n, n), 24, depth=depth, **BY_MODEL) for n, depth in batch))
        assert not any("without speculation" in note for note in worker.info.notes)

    for (length, _), answer in zip(batch, answers, strict=True):
        assert answer.token_ids == tiny.reference_greedy(target, prompt(length, length), 24)
    assert len({token for answer in answers for token in answer.token_ids}) > 20, "too dull a model to show a fault"
    assert 10 < sum(answer.num_accepted for answer in answers) < sum(answer.num_drafted for answer in answers)


async def test_an_untested_family_is_served_only_as_far_as_it_is_right(tmp_path):
    """Phi MoE's window never reaches the attention function, and Doge brings a mask of its own."""
    windowed = tiny.save(tiny.build("phimoe", sliding_window=24, num_local_experts=4), tmp_path / "phimoe")
    async with running(windowed) as worker:
        assert worker.info.context_length == 24
        assert (await ask(worker, prompt(8), 16)).token_ids == tiny.reference_greedy(windowed, prompt(8), 16)
    with pytest.raises(ModelError, match="DogeAttention is not supported"):
        async with running(tiny.save(tiny.build("doge"), tmp_path / "doge")):
            pass


@pytest.mark.parametrize("family", ["mistral", "gemma3"])
async def test_a_sliding_window_survives_a_poor_drafts_rollbacks(tmp_path, family):
    target, draft = save_pair(families.build(family), tmp_path, noise=0.05)
    async with running(target, draft) as worker:
        answer = await ask(worker, prompt(5), 100, depth=3, **BY_MODEL)
    assert answer.token_ids == tiny.reference_greedy(target, prompt(5), 100)
    assert answer.num_accepted < answer.num_drafted / 2


async def test_recurrent_state_is_rolled_back_when_drafted_and_plain_rounds_alternate(tmp_path):
    """The draft is a Llama that knows nothing of the target, so nearly every guess is rejected."""
    target = tiny.save(families.build("qwen3_5"), tmp_path / "target")
    async with running(target, tiny.save(tiny.build(), tmp_path / "draft")) as worker:

        def alternate(engine):
            step = engine.step

            def step_at_the_other_depth(deliver):
                depth = 0 if engine.speculation.fixed_depth else 5
                engine.configure(SpeculationSettings(policy="fixed", fixed_depth=depth))
                return step(deliver)

            engine.step = step_at_the_other_depth

        await worker.call(alternate)
        answer = await ask(worker, prompt(12), 24, num_logprobs=0, **BY_MODEL)

    with torch.no_grad():
        fresh = tiny.reference_model(target)(torch.tensor([prompt(12) + answer.token_ids])).logits[0, 11:-1]
    logprobs = [entry.logprob for update in answer.updates for entry in update.logprobs]
    assert logprobs == pytest.approx(fresh.log_softmax(-1).amax(-1).tolist(), abs=1e-4)
    assert {(0, 0), (5, 0)} <= {(each.num_drafted, each.num_accepted) for each in answer.rounds}


@pytest.mark.parametrize("which", ["target", "draft"])
async def test_a_padded_head_works_on_either_side(tmp_path, which):
    folders = {
        role: tiny.save(padded(tiny.build()) if role == which else tiny.build(), tmp_path / role)
        for role in ("target", "draft")
    }
    hot = SamplingOptions(temperature=1.5, seed=7)
    async with running(folders["target"], folders["draft"]) as worker:
        plain = await ask(worker, prompt(8), 60, sampling=hot, depth=0)
        drafted = await ask(worker, prompt(8), 60, sampling=hot, depth=4, **BY_MODEL)

    assert drafted.token_ids == plain.token_ids
    assert (max(plain.token_ids) >= tiny.VOCAB_SIZE) == (which == "target")
    assert all(each.num_drafted for each in drafted.rounds[:-1])
    assert drafted.num_accepted > 10


async def test_past_a_shorter_draft_context_decoding_goes_on_plain(tiny_target):
    limit = 48
    async with running(tiny_target, tiny_target, draft_context=limit, context_length=64) as worker:
        for length in (limit - 8, limit - 1, limit + 1):
            answer = await ask(worker, prompt(length), 64 - length, depth=6, **BY_MODEL)
            assert answer.token_ids == tiny.reference_greedy(tiny_target, prompt(length), 64 - length)
            assert (answer.num_accepted > 0) == (length < limit)
            assert answer.num_accepted <= max(limit - length, 0)
