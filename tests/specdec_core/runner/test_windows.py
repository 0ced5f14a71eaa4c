"""Sliding layers give back the pages behind their window."""

import pytest
import torch

from specdec_core.backends.kv_cache import PAGE_SIZE, KvShape
from specdec_core.loading.load import load_runner
from specdec_core.runner.interface import ForwardInput
from specdec_core.runner.page_group import divide_budget
from tests import families, pair, tiny
from tests.families import WINDOW, ask, running
from tests.networks import TEXT

SLIDING = ["mistral", "gemma3", "gemma4"]


def load(family, **settings):
    return load_runner(pair.settings(families.saved(family), device="cpu", **settings))


def fresh_logits(family):
    return tiny.reference_model(families.saved(family))(torch.tensor([TEXT])).logits[0].detach()


@pytest.mark.parametrize("family", SLIDING)
def test_memory_is_flat_from_one_window_to_ten_and_rollback_is_exact_at_every_edge(family):
    runner, expected, held = load(family), fresh_logits(family), []
    sliding = runner._groups[-1].pool
    runner.open("a")
    for length, token_id in enumerate(TEXT):
        logits = runner.forward([ForwardInput("a", [token_id, *[9] * (WINDOW + 2)], WINDOW + 3, WINDOW + 2)]).logits
        runner.truncate("a", length + 1)
        torch.testing.assert_close(logits[0], expected[length], rtol=0, atol=2e-4)
        held.append(sliding.num_live)
    assert len(TEXT) == 10 * WINDOW and 0 < max(held[2 * WINDOW :]) == max(held[WINDOW : 2 * WINDOW + 2])
    runner.close("a")
    assert sliding.num_live == runner.usage().num_live_pages == 0


@pytest.mark.parametrize("family", SLIDING)
def test_a_prefix_is_reused_wherever_its_window_is_still_cached_and_a_fork_keeps_its_own(family):
    runner, expected = load(family), fresh_logits(family)
    runner.open("first")
    runner.forward([ForwardInput("first", TEXT)])
    assert runner.open("second", TEXT[:70]) == 64
    assert runner.fork("second", "branch")
    for name, end in (("second", 150), ("branch", 66)):
        logits = runner.forward([ForwardInput(name, TEXT[64:end])]).logits
        torch.testing.assert_close(logits[0], expected[end - 1], rtol=0, atol=2e-4)


async def test_a_text_longer_than_the_whole_budget_is_served_and_its_evicted_start_is_not_reused():
    folder, long = families.saved("mistral"), (TEXT * 6)[:900]
    page_mb = load("mistral").usage().page_bytes / 2**20
    async with running(folder, kv_budget_mb=34 * page_mb) as worker:
        assert (await ask(worker, long, 4, 0)).token_ids == tiny.reference_greedy(folder, long, 4)
        again = await ask(worker, long[:100], 4, 0)
    assert again.updates[0].num_cached_tokens == 0 and again.token_ids == tiny.reference_greedy(folder, long[:100], 4)


def test_what_sliding_layers_do_not_need_goes_to_a_longer_context():
    shapes = [KvShape(tuple(range(10)), 16, 128), KvShape(tuple(range(52)), 16, 128, window=1024)]
    pages = divide_budget(shapes, "bfloat16", 20 << 30, 131072, 512)
    assert sum(count * shape.page_bytes("bfloat16") for count, shape in zip(pages, shapes, strict=True)) <= 20 << 30
    assert pages[0] * PAGE_SIZE >= 131072
