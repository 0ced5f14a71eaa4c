import dataclasses
import functools
import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from specdec_core.backends.cpu.loader import NativeBuilder
from specdec_core.backends.kv_cache import STORAGE
from specdec_core.backends.network import Transformer
from specdec_core.request import SamplingOptions
from specdec_core.runner.interface import ForwardInput, Leaf, RunnerInfo
from specdec_core.runner.paged import PagedRunner
from specdec_core.sampling import native
from specdec_core.sampling.sampler import Query, pick
from specdec_core.sampling.state import SamplingState
from specdec_core.weights.quantise import QuantisedWeights
from tests import families, tiny

IDS = families.prompt(70)
UNLIKE_FAMILIES = ["llama", "gemma4", "gemma4_moe", "gpt2", "granitemoe", "qwen3_5_moe"]


def load(family, bits=None, kv_dtype="float32", num_threads=2):
    weights = families.open_folder(families.saved(family))
    network = Transformer(
        NativeBuilder(weights.spec, QuantisedWeights(weights, bits) if bits else weights, torch.float32, num_threads)
    )
    sizes = {"vocab_size": tiny.VOCAB_SIZE, "context_length": 256, "num_threads": num_threads}
    info = RunnerInfo(model=family, revision="", device="", dtype="float32", kv_dtype=kv_dtype, kernel="", **sizes)
    info = dataclasses.replace(info, is_batch_invariant=True)
    return PagedRunner(network, info, torch.device("cpu"), 1 << 19, prefix_cache=False)


def logits_of(runner, chunk=1000):
    runner.open("alone")
    chunks = [IDS[start : start + chunk] for start in range(0, len(IDS), chunk)]
    logits = torch.cat([runner.forward([ForwardInput("alone", ids, len(ids))]).logits for ids in chunks])
    runner.close("alone")
    return logits


@functools.cache
def reference(family):
    with torch.no_grad():
        return tiny.reference_model(families.saved(family))(torch.tensor([IDS])).logits[0]


@pytest.mark.parametrize("family", families.TEXT_FAMILIES)
def test_each_family_gives_transformers_logits(own_kernels, family):
    torch.testing.assert_close(logits_of(load(family)), reference(family), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", UNLIKE_FAMILIES)
def test_each_instruction_set_gives_transformers_logits_and_the_same_bits_at_another_width(kernels, family):
    torch.testing.assert_close(logits_of(load(family)), reference(family), atol=2e-4, rtol=0)
    quantised = load(family, 8, "float16")
    whole = logits_of(quantised)
    assert (whole - reference(family)).abs().median() < 0.1 * reference(family).std()
    assert torch.equal(logits_of(quantised, 9), whole)


Step = st.tuples(st.integers(1, 40), st.integers(0, 5), st.lists(st.integers(1, 14), max_size=3), st.integers(0, 3))


@pytest.mark.parametrize("family", UNLIKE_FAMILIES)
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    bits=st.sampled_from([None, 8, 4]),
    kv_dtype=st.sampled_from(list(STORAGE)),
    num_threads=st.integers(1, 5),
    steps=st.lists(Step, min_size=1, max_size=5),
)
def test_a_rows_logits_are_the_same_bits_however_it_is_batched(own_kernels, family, bits, kv_dtype, num_threads, steps):
    """Each step feeds a chunk of the text and some wrong guesses, at some place among neighbours."""
    expected = logits_of(load(family, bits, kv_dtype, num_threads=1), chunk=1)
    runner = load(family, bits, kv_dtype, num_threads)
    runner.open("text")
    for size, num_wrong, neighbour_sizes, place in itertools.cycle(steps):
        if (start := runner.length("text")) == len(IDS):
            break
        chunk = IDS[start : start + size]
        feeds = [ForwardInput(f"other {i}", families.prompt(n, seed=i + 1)) for i, n in enumerate(neighbour_sizes)]
        for feed in feeds:
            runner.open(feed.sequence_id)
        others, place = list(feeds), min(place, len(feeds))
        feeds.insert(place, ForwardInput("text", chunk + [7] * num_wrong, len(chunk) + num_wrong, num_wrong))
        logits = runner.forward(feeds).logits
        assert torch.equal(logits[place : place + len(chunk)], expected[start : start + len(chunk)])
        runner.truncate("text", start + len(chunk))
        for feed in others:
            runner.close(feed.sequence_id)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "granitemoe"])
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kv_dtype=st.sampled_from(list(STORAGE)),
    rounds=st.lists(st.tuples(st.integers(0, 9), st.integers(1, 20), st.sets(st.integers(0, 9))), min_size=1),
)
def test_a_leaf_has_the_bits_that_it_would_have_in_the_text(own_kernels, family, kv_dtype, rounds):
    """Each round has right guesses, then wrong ones, and the text's own token as a leaf beside the first of those."""
    runner = load(family, 8, kv_dtype)
    expected = logits_of(runner)
    runner.open("text")
    for num_right, num_wrong, decoys in itertools.cycle(rounds):
        start = runner.length("text")
        if (end := start + 1 + num_right) >= len(IDS):
            break
        leaf = Leaf(num_right, IDS[end])
        leaves = sorted({leaf, *(Leaf(index, 1) for index in decoys if index < num_right + num_wrong)})
        ids = IDS[start:end] + [1] * num_wrong
        logits = runner.forward([ForwardInput("text", ids, len(ids), len(ids) - 1, leaves=leaves)]).logits
        assert torch.equal(logits[: end - start], expected[start:end])
        assert torch.equal(logits[len(ids) + leaves.index(leaf)], expected[end])
        runner.truncate("text", end + 1, leaf)


def test_a_recurrent_model_takes_no_leaves(own_kernels):
    assert load("llama").takes_leaves and not load("qwen3_5_moe").takes_leaves


def test_each_instruction_set_picks_what_torch_does(kernels, monkeypatch):
    logits = 3 * torch.randn(12, 301, generator=torch.Generator().manual_seed(0))
    options = [SamplingOptions(), SamplingOptions(temperature=0.9, top_k=50, top_p=0.9, min_p=0.001)]
    queries = [Query(SamplingState(each, [1], 301), [0] * 5, 6) for each in options]
    picked = pick(logits, queries)
    monkeypatch.setattr(native, "can_choose", lambda scores: False)
    assert picked == pick(logits, queries)


@pytest.mark.parametrize("token_id", [-1, tiny.VOCAB_SIZE])
def test_an_id_outside_the_embedding_is_an_error(own_kernels, token_id):
    runner = load("llama")
    runner.open("text")
    with pytest.raises(IndexError):
        runner.forward([ForwardInput("text", [token_id])])
