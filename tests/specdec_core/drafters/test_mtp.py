import asyncio
import logging
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from specdec_core.drafters import head as head_drafter
from specdec_core.models.pairing import choose_draft
from specdec_core.request import SamplingOptions
from specdec_core.settings import ModelSettings, SpeculationSettings
from tests import families, heads, tiny
from tests.families import ask, prompt, running

BY_HEAD = {"depth": 3, "drafters": ("mtp",)}
CYCLE = 32


def counting(starts, length):
    """Texts in which each token tells the next, and which repeat only after `CYCLE` tokens."""
    return 10 + (starts[:, None] + 7 * torch.arange(length)) % CYCLE


COUNT = counting(torch.tensor([0]), 80)[0].tolist()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model and its head, trained together for a moment, the head also on its own output."""
    model, head = heads.build("qwen3_5")
    torch.set_num_threads(1)  # on tensors this small, more only wait for each other
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=1e-2)
    ids = counting(torch.arange(0, CYCLE, 4), 8)
    for _ in range(25):
        hidden = heads.hidden_states(model, ids)
        first = head(model, ids[:, 1:], hidden[:, :-1])
        second = head(model, ids[:, 2:], first[:, :-1])
        losses = [
            F.cross_entropy(model.lm_head(states[:, :-1]).transpose(1, 2), ids[:, ahead:])
            for ahead, states in enumerate([hidden, first, second], 1)
        ]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    return heads.save(model, head, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """A random head's guesses depend on all its context, so they show a fault that a trained one would shrug off."""
    model, head = heads.build("qwen3_5")
    return heads.save(model, head, tmp_path_factory.mktemp("untrained")), model, head


async def watch(worker):
    """The drafter, and a list that will gain (committed tokens, draft) for each draft it makes."""
    drafter = await worker.call(lambda engine: engine.drafting.drafters["mtp"])
    draft, seen = drafter.draft, []

    def watched(orders, deadline_s):
        drafted = draft(orders, deadline_s)
        seen.extend((list(drafter._sequences[key].sequence.token_ids), made) for key, made in drafted.drafts.items())
        return drafted

    drafter.draft = watched
    return drafter, seen


def assert_as_reference(seen, model, head):
    assert seen
    for token_ids, made in seen[:2] + seen[-2:]:
        best = heads.reference_logits(model, head, token_ids, len(made.token_ids)).softmax(-1).max(-1)
        assert made.token_ids == best.indices.tolist()
        assert made.confidences == pytest.approx(best.values.tolist(), rel=1e-3)


async def test_a_trained_heads_drafts_are_accepted_and_save_rounds(trained):
    async with running(trained) as worker:
        answer = await ask(worker, COUNT[:4], 24, **BY_HEAD)
        automatic = await ask(worker, COUNT[:4], 24, drafters=("mtp",))
    assert answer.token_ids == automatic.token_ids == tiny.reference_greedy(trained, COUNT[:4], 24)
    assert answer.num_accepted > 0.8 * answer.num_drafted
    assert len(answer.rounds) <= 8


async def test_the_head_samples_with_the_targets_noise(trained):
    """So hot that noise picks the token: with noise of its own, the head would be right about once in 259."""
    hot = SamplingOptions(temperature=30, seed=5)
    async with running(trained) as worker:
        plain = await ask(worker, COUNT[:4], 40, sampling=hot, depth=0)
        drafted = await ask(worker, COUNT[:4], 40, sampling=hot, **BY_HEAD)
    assert drafted.token_ids == plain.token_ids
    assert drafted.num_accepted > drafted.num_drafted / 2


async def test_drafts_in_a_batch_equal_the_reference_across_chunks_and_a_full_backlog(untrained, monkeypatch):
    folder, model, head = untrained
    monkeypatch.setattr(head_drafter, "MAX_BACKLOG", 20)
    async with running(folder, prefill_chunk=16) as worker:
        drafter, seen = await watch(worker)
        await asyncio.gather(*(ask(worker, prompt(length, length), 10, **BY_HEAD) for length in (1, 50, 7)))
        assert (await worker.call(lambda _: drafter.layers[0].usage())).num_live_pages == 0
    assert_as_reference(seen, model, head)


async def test_a_pause_costs_no_forward_of_the_head_and_loses_no_context(untrained):
    folder, model, head = untrained
    async with running(folder) as worker:
        drafter, seen = await watch(worker)
        pages_held = []

        def pause_for_20_rounds(engine):
            step = engine.step

            def counted_step(deliver):
                pages_held.append(drafter.layers[0].usage().num_live_pages)
                engine.configure(SpeculationSettings(policy="fixed", fixed_depth=2 * (len(pages_held) > 20)))
                return step(deliver)

            engine.step = counted_step

        await worker.call(pause_for_20_rounds)
        await ask(worker, prompt(6), 28, drafters=("mtp",))
    assert not any(pages_held[:21])
    assert len(seen[0][0]) == 6 + 20
    assert_as_reference(seen, model, head)


async def test_after_a_prefix_cache_hit_the_head_reuses_its_own_prefix(untrained):
    folder, model, head = untrained
    async with running(folder) as worker:
        first = await ask(worker, prompt(60), 10, **BY_HEAD)
        _, seen = await watch(worker)
        second = await ask(worker, prompt(60) + first.token_ids + prompt(5, 1), 8, **BY_HEAD)
    assert second.updates[0].num_cached_tokens == 64
    assert_as_reference(seen, model, head)


@pytest.mark.parametrize("length", [20, 70], ids=["short gap", "long gap"])
async def test_the_head_drafts_after_a_cached_prefix_that_it_never_saw(trained, length):
    async with running(trained) as worker:
        plain = await ask(worker, COUNT[:length], 16, depth=0)
        drafted = await ask(worker, COUNT[:length], 16, **BY_HEAD)
    assert drafted.updates[0].num_cached_tokens == (length // 16 * 16 if length > head_drafter.MAX_GAP else 0)
    assert drafted.token_ids == plain.token_ids
    assert drafted.num_accepted > drafted.num_drafted / 2


async def test_preempted_sequences_resume_with_their_head(trained):
    async with running(trained) as worker:

        def preempt_once(engine):
            step = engine.step

            def preempting_step(deliver):
                if engine.num_forwards == 8:
                    engine.scheduler.requeue(engine.scheduler.running[1:])
                return step(deliver)

            engine.step = preempting_step

        await worker.call(preempt_once)
        answers = await asyncio.gather(*(ask(worker, COUNT[start : start + 30], 60, **BY_HEAD) for start in range(3)))
        assert worker.snapshot().num_forwards > 9
    for start, answer in enumerate(answers):
        assert answer.token_ids == tiny.reference_greedy(trained, COUNT[start : start + 30], 60)
        assert sum(each.num_accepted for each in answer.rounds[-4:]) > 0


async def test_a_head_out_of_room_skips_a_round_and_begins_again(trained):
    async with running(trained) as worker:
        drafter, _ = await watch(worker)
        reserve = drafter.layers[0].reserve
        drafter.layers[0].reserve = lambda sequence_id, length: length <= 40 and reserve(sequence_id, length)
        answer = await ask(worker, COUNT[:30], 60, **BY_HEAD)
    assert answer.token_ids == tiny.reference_greedy(trained, COUNT[:30], 60)
    assert any(each.num_drafted == 0 for each in answer.rounds[:-4])
    assert sum(each.num_accepted for each in answer.rounds[-4:]) > 0


def test_auto_falls_back_to_the_head(trained):
    assert "MTP head and n-gram" in choose_draft(ModelSettings(model=trained), "auto").reason


async def test_asking_for_a_head_that_is_not_there_warns_once(tiny_target, caplog):
    async with running(tiny_target) as worker:
        answers = [await ask(worker, prompt(5), 6, **BY_HEAD) for _ in range(2)]
    assert [answer.token_ids for answer in answers] == 2 * [tiny.reference_greedy(tiny_target, prompt(5), 6)]
    assert sum("MTP" in record.message for record in caplog.records if record.levelno == logging.WARNING) == 1


async def test_a_head_with_weights_missing_is_left_out_with_a_warning(tmp_path, caplog):
    folder = tiny.save(families.build("qwen3_5", mtp_num_hidden_layers=1), tmp_path)
    families.add_tensors(Path(folder), {"mtp.fc.weight": torch.zeros(64, 128)})
    async with running(folder) as worker:
        assert worker.drafters == ("ngram",)
    assert "Going on without MTP" in caplog.text
