import functools
import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from specdec_core.backends.cpu.network import NativeNetwork
from specdec_core.backends.kv_cache import STORAGE
from specdec_core.runner.interface import Feed, RunnerInfo
from specdec_core.runner.paged import PagedRunner
from specdec_core.weights.quantise import QuantisedWeights
from tests import families, tiny

IDS = families.prompt(70)
UNLIKE_FAMILIES = ["llama", "gemma3", "gpt2", "granitemoe", "qwen3_5_moe"]


def load(family, bits=None, kv_dtype="float32", num_threads=2):
    weights = families.open_folder(families.saved(family))
    network = NativeNetwork(
        weights.spec, QuantisedWeights(weights, bits) if bits else weights, torch.float32, num_threads
    )
    sizes = {"vocab_size": tiny.VOCAB_SIZE, "context_length": 256, "num_threads": num_threads}
    info = RunnerInfo(model=family, revision="", device="", dtype="float32", kv_dtype=kv_dtype, kernel="", **sizes)
    return PagedRunner(network, info, torch.device("cpu"), 1 << 19, prefix_cache=False)


def logits_of(runner, chunk=len(IDS)):
    runner.open("alone")
    chunks = [IDS[start : start + chunk] for start in range(0, len(IDS), chunk)]
    logits = torch.cat([runner.forward([Feed("alone", ids, len(ids))]).logits for ids in chunks])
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
        feeds = [Feed(f"other {i}", families.prompt(n, seed=i + 1)) for i, n in enumerate(neighbour_sizes)]
        for feed in feeds:
            runner.open(feed.sequence_id)
        others, place = list(feeds), min(place, len(feeds))
        feeds.insert(place, Feed("text", chunk + [7] * num_wrong, len(chunk) + num_wrong, num_wrong))
        logits = runner.forward(feeds).logits
        assert torch.equal(logits[place : place + len(chunk)], expected[start : start + len(chunk)])
        runner.truncate("text", start + len(chunk))
        for feed in others:
            runner.close(feed.sequence_id)


@pytest.mark.parametrize("token_id", [-1, tiny.VOCAB_SIZE])
def test_an_id_outside_the_embedding_is_an_error(own_kernels, token_id):
    runner = load("llama")
    runner.open("text")
    with pytest.raises(IndexError):
        runner.forward([Feed("text", [token_id])])
