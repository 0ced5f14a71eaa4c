import dataclasses
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specdec_core.backends.kv_cache import PAGE_SIZE
from specdec_core.errors import Overloaded
from specdec_core.loading.load import load_runner
from specdec_core.runner.interface import ForwardInput
from specdec_core.runner.paged import PagedRunner
from specdec_core.runner.snapshots import STATES_PER_SEQUENCE, budget_for_context
from specdec_core.settings import ModelSettings
from tests import families, tiny

IDS = torch.randint(3, tiny.VOCAB_SIZE, (150,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def loaded(request, tmp_path_factory):
    folder = tiny.save(families.build(request.param), tmp_path_factory.mktemp(request.param))
    with torch.no_grad():
        expected = tiny.reference_model(folder)(torch.tensor([IDS])).logits[0]
    return load_runner(ModelSettings(model=folder, num_threads=1)), expected


@pytest.fixture(scope="module")
def llama(tiny_target):
    return load_runner(ModelSettings(model=tiny_target, num_threads=1))


def empty(runner, num_pages=1000, **options):
    """Another runner on the same weights, with nothing cached."""
    return PagedRunner(runner.network, runner.info, runner.device, num_pages * runner.usage().page_bytes, **options)


def read(runner, name, ids, cache_salt=""):
    num_cached = runner.open(name, ids[:-1], cache_salt)
    return num_cached, runner.forward([ForwardInput(name, ids[num_cached:])]).logits[0]


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 5), st.integers(0, 3)), min_size=2, max_size=5))
def test_any_mix_of_chunks_guesses_and_rollbacks_gives_the_logits_of_one_whole_forward(loaded, rounds):
    runner, expected = empty(loaded[0]), loaded[1]
    runner.open("a")
    for index, (num_certain, num_right, num_wrong) in enumerate(rounds):
        start = runner.length("a")
        end = start + num_certain + num_right
        ids = IDS[start:end] + [1] * num_wrong
        runner.open(f"neighbour {index}")
        feeds = [
            ForwardInput(f"neighbour {index}", IDS[50 : 51 + num_wrong], 0),
            ForwardInput("a", ids, len(ids), num_right + num_wrong),
        ]
        assert_close(runner.forward(feeds).logits[: end - start], expected[start:end])
        runner.truncate("a", end)


def test_guesses_fed_one_at_a_time_can_all_be_cut_back(loaded):
    runner, expected = empty(loaded[0]), loaded[1]
    read(runner, "a", IDS[:14])
    for guess in [*IDS[14:17], 1, 1, 1]:
        runner.forward([ForwardInput("a", [guess], num_guesses=1)])
    runner.truncate("a", 17)
    assert_close(runner.forward([ForwardInput("a", IDS[17:19])]).logits[0], expected[18])


def test_steps_give_the_logits_of_one_whole_forward_across_a_page_and_can_be_cut_back(loaded):
    runner, expected = empty(loaded[0]), loaded[1]
    read(runner, "a", IDS[:14])
    read(runner, "b", IDS[:30])
    assert runner.fork("a", "fork")
    steps = runner.begin_steps(["b", "a"], 6)
    for step in range(4):
        logits = steps.forward(torch.tensor([IDS[30 + step], IDS[14 + step]]))
        assert_close(logits, expected[[30 + step, 14 + step]])
    steps.forward(torch.tensor([1, 1]))
    steps.end([[*IDS[30:34], 1], IDS[14:17]])
    runner.truncate("b", 33)
    feeds = [ForwardInput(name, [IDS[at]]) for name, at in (("a", 17), ("b", 33), ("fork", 14))]
    assert_close(runner.forward(feeds).logits, expected[[17, 33, 14]])


Move = st.tuples(
    st.sampled_from(["fork", "guess", "wrong", "finalise", "truncate", "close"]), *[st.integers(0, 99)] * 2
)


@given(st.lists(Move, min_size=5, max_size=25))
def test_branches_never_disturb_each_other_or_the_prefix_cache(loaded, moves):
    runner, expected = empty(loaded[0]), loaded[1]
    read(runner, "trunk", IDS[:12])
    held = {"trunk": (12, 12)}  # the final tokens, and the right ones
    for index, (move, which, amount) in enumerate(moves):
        name = sorted(held)[which % len(held)]
        (num_final, num_right), length = held[name], runner.length(name)
        cut = num_final + amount % (num_right - num_final + 1)
        if move == "fork":
            branch_length = num_final + amount % (length - num_final + 1)
            assert runner.fork(name, f"branch {index}", branch_length)
            held[f"branch {index}"] = num_final, min(num_right, branch_length)
        elif move == "guess" and num_right == length:
            ids = IDS[length : length + 1 + amount % 5]
            logits = runner.forward([ForwardInput(name, ids, len(ids), len(ids))]).logits
            assert_close(logits, expected[length : length + len(ids)])
            held[name] = num_final, length + len(ids)
        elif move == "wrong":
            runner.forward([ForwardInput(name, [1] * 7, num_guesses=7)])
        elif move in ("finalise", "truncate"):
            getattr(runner, move)(name, cut)
            held[name] = cut, cut if move == "truncate" else num_right
        elif move == "close" and len(held) > 1:
            runner.close(name)
            del held[name]
    for name, (_, num_right) in held.items():
        runner.truncate(name, num_right)
        assert_close(runner.forward([ForwardInput(name, [IDS[num_right]])]).logits[0], expected[num_right])
        runner.close(name)
    assert runner.usage().num_live_pages == 0
    assert_close(read(runner, "later", IDS)[1], expected[-1])


def test_a_branch_takes_a_page_only_when_it_writes(llama):
    runner = empty(llama, num_pages=4)
    read(runner, "a", IDS[:40])
    assert runner.fork("a", "b") and runner.fork("a", "c")
    assert runner.usage().num_live_pages == 3
    assert [runner.reserve(name, 41) for name in "bca"] == [True, False, False]
    runner.close("c")
    assert runner.reserve("a", 41)


def test_a_final_token_cannot_be_cut(loaded):
    runner = empty(loaded[0])
    read(runner, "a", IDS[:5])
    with pytest.raises(ValueError, match="final"):
        runner.truncate("a", 4)


def test_the_next_turn_reuses_the_prompt_and_the_answer(loaded):
    runner, expected = empty(loaded[0]), loaded[1]
    read(runner, "first", IDS[:40])
    for token in IDS[40:70]:
        runner.forward([ForwardInput("first", [token])])
    runner.close("first")
    for name, length, num_reused in [("next turn", 100, 64), ("same prompt", 40, 32)]:
        num_cached, logits = read(runner, name, IDS[:length])
        assert num_cached == num_reused
        assert_close(logits, expected[length - 1])


def test_a_prefix_is_shared_only_under_the_same_salt_and_only_if_the_cache_is_on(loaded):
    runner, uncached = empty(loaded[0]), empty(loaded[0], prefix_cache=False)
    assert [read(runner, name, IDS[:40], salt)[0] for name, salt in zip("abc", "xyx", strict=True)] == [0, 0, 32]
    assert [read(uncached, name, IDS[:40])[0] for name in "ab"] == [0, 0]


def test_rejected_guesses_never_reach_the_prefix_cache(llama):
    runner = empty(llama)
    runner.open("a")
    runner.forward([ForwardInput("a", IDS[:20], num_guesses=8)])
    runner.truncate("a", 12)
    runner.forward([ForwardInput("a", [1] * 8)])
    assert runner.open("b", IDS[:20]) == 0


def test_shared_pages_are_counted_once_and_outlive_their_first_holder(llama):
    runner = empty(llama, num_pages=5)
    _, first = read(runner, "a", IDS[:40])
    read(runner, "b", IDS[:39])
    assert runner.usage().num_live_pages == 4
    runner.close("a")
    read(runner, "stranger", IDS[100:130])
    assert torch.equal(runner.forward([ForwardInput("b", IDS[39:40])]).logits[0], first)


def test_a_full_budget_refuses_without_changing_any_sequence_and_closing_frees_it(llama):
    runner = empty(llama, num_pages=4)
    read(runner, "a", IDS[:40])
    runner.open("b")
    assert not runner.reserve("b", 2 * PAGE_SIZE)
    with pytest.raises(Overloaded):
        runner.forward([ForwardInput("a", [5]), ForwardInput("b", IDS[50:90])])
    assert (runner.length("a"), runner.length("b")) == (40, 0)
    runner.close("a")
    assert runner.reserve("b", 4 * PAGE_SIZE)
    runner.close("b")
    assert dataclasses.astuple(runner.usage())[:4] == (0, 4, 0, 0)


def test_cached_pages_are_evicted_from_the_end_before_the_pool_grows(llama):
    runner = empty(llama, num_pages=12)
    read(runner, "a", IDS[:64])
    runner.close("a")
    read(runner, "b", IDS[100:130])
    assert runner.open("again", IDS[:64]) == 32


def test_recurrent_states_count_against_the_budget(tmp_path):
    hybrid = load_runner(ModelSettings(model=tiny.save(families.build("qwen3_5"), tmp_path), num_threads=1))
    runner = PagedRunner(hybrid.network, hybrid.info, hybrid.device, 12 * hybrid.network.state_bytes)
    for name in "abc":
        runner.open(name)
    assert [runner.reserve(name, 1) for name in "abc"] == [True, True, False]
    runner.close("a")
    assert runner.reserve("c", 1)


@pytest.fixture(scope="module")
def hybrid():
    return load_runner(ModelSettings(model=families.saved("qwen3_5"), num_threads=1))


def test_a_hybrids_states_come_on_top_of_a_whole_context(hybrid):
    for context_length in (1024, 2**17):
        info = dataclasses.replace(hybrid.info, context_length=context_length)
        kv_bytes = context_length // PAGE_SIZE * hybrid.usage().page_bytes
        budget_bytes = budget_for_context(kv_bytes, hybrid.network.state_bytes)
        assert PagedRunner(hybrid.network, info, hybrid.device, budget_bytes).usage().max_length >= context_length


def test_a_conversation_stays_cached_through_a_long_side_request(hybrid):
    runner = empty(hybrid)
    runner._snapshots.capacity = 8
    for name, ids in (("conversation", IDS), ("side request", families.prompt(400))):
        runner.open(name)
        for start in range(0, len(ids), 20):
            runner.forward([ForwardInput(name, ids[start : start + 20])])
        runner.close(name)
    assert runner.open("next turn", [*IDS, 5]) == 144


def test_no_more_states_are_alive_in_a_forward_than_are_budgeted(hybrid, monkeypatch):
    runner, states, counts, forward = empty(hybrid), weakref.WeakValueDictionary(), [], hybrid.network.forward

    def counting(batch, cache):
        output, [step] = forward(batch, cache), batch.recurrent
        states.update({id(state[0].inputs): state[0].inputs for state in (step.after, step.snapshot) if state})
        counts.append(len(states))
        return output

    monkeypatch.setattr(hybrid.network, "forward", counting)
    runner.open("a")
    for token in IDS[:50]:
        runner.forward([ForwardInput("a", [token])])
    assert max(counts) == STATES_PER_SEQUENCE
