import math
from array import array
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from specdec_core.request import SamplingOptions
from specdec_core.sampling import native, noise, sampler
from specdec_core.sampling.acceptance import accept
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.sampling.sampler import Query, adjust, best_tokens, pick
from specdec_core.sampling.state import SamplingState
from tests import tiny

VOCAB_SIZE = 2000


def random_logits(num_rows, scale=1.0, vocab_size=VOCAB_SIZE, seed=0):
    return scale * torch.randn(num_rows, vocab_size, generator=torch.Generator().manual_seed(seed))


def state(prompt_ids=(1,), vocab_size=VOCAB_SIZE, **options):
    return SamplingState(SamplingOptions(**options), prompt_ids, vocab_size)


def plain_uniform(seed, choice_index, position, token):
    """The hash in Python's own integers."""

    def mix(bits):
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    offset, multiplier = noise.position_key(seed, choice_index, position)
    return ((mix((mix(token) ^ offset) * multiplier % 2**32) >> 9) + 0.5) / 2**23


def as_tensor(keys):
    return torch.tensor(keys, dtype=torch.int32)


def test_the_noise_is_a_fixed_integer_hash():
    assert noise.position_key(1, 2, 3) == (-434455945, -1258595699)  # or every seed's text has changed
    row = noise.uniform(as_tensor([noise.position_key(2**64 - 1, 2, 3)]), 150_000)[0]
    assert [row[token].item() for token in (0, 1, 149_999)] == [
        plain_uniform(2**64 - 1, 2, 3, t) for t in (0, 1, 149_999)
    ]


def test_the_noise_is_gumbel_and_independent_across_tokens_positions_and_seeds():
    keys = [noise.position_key(seed, 0, position) for seed in range(20) for position in range(20)]
    values = noise.gumbel(as_tensor(keys), 500).reshape(20, 20, 500).numpy()
    assert np.isfinite(values).all()
    assert stats.kstest(values.ravel(), "gumbel_r").pvalue > 0.001
    for axis in range(3):
        assert abs(np.corrcoef(values.ravel(), np.roll(values, 1, axis).ravel())[0, 1]) < 0.01


def test_picks_follow_the_softmax():
    logits, num_rows = random_logits(1, vocab_size=40), 20_000
    query = Query(state(vocab_size=40, temperature=0.8, seed=1), [0] * (num_rows - 1), num_rows)
    counts = np.bincount(pick(logits.expand(num_rows, -1), [query])[0].token_ids, minlength=40)
    assert stats.chisquare(counts, num_rows * (logits[0].double() / 0.8).softmax(0).numpy()).pvalue > 0.001


filter_options = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.0, 0.2, 1.0, 3.0]),
        "top_k": st.sampled_from([0, 1, 40, 700, 10**9]),
        "top_p": st.sampled_from([0.01, 0.5, 0.95, 1.0]),
        "min_p": st.sampled_from([0.0, 0.01, 0.3]),
        "seed": st.integers(0, 2**64 - 1),
    }
)


@given(st.lists(filter_options, min_size=1, max_size=5), st.sampled_from([0.5, 4.0]))
def test_filters_equal_those_of_transformers_in_any_batch(batch, scale):
    num_rows = 12
    logits = random_logits(num_rows * len(batch), scale)
    untouched = logits.clone()
    results = pick(logits, [Query(state(**options), [0] * (num_rows - 1), num_rows) for options in batch])
    assert torch.equal(logits, untouched)
    for options, scores, picks in zip(batch, logits.split(num_rows), results, strict=True):
        if options["temperature"]:
            scores = scores / options["temperature"]
            scores = transformers.TopKLogitsWarper(options["top_k"] or VOCAB_SIZE)(None, scores)
            scores = transformers.TopPLogitsWarper(options["top_p"])(None, scores)
            scores = transformers.MinPLogitsWarper(options["min_p"])(None, scores)
            keys = [noise.position_key(options["seed"], 0, 1 + row) for row in range(num_rows)]
            scores = scores + noise.gumbel(as_tensor(keys), VOCAB_SIZE)
        assert picks.token_ids == scores.argmax(1).tolist()


@given(st.lists(filter_options, min_size=1, max_size=4), st.sampled_from([0.5, 4.0]), st.sampled_from([37, VOCAB_SIZE]))
def test_the_native_kernel_and_torch_give_the_same_tokens_and_runners_up(batch, scale, vocab_size):
    logits = random_logits(30 * len(batch), scale, vocab_size)
    logits[:, 5:9] = -math.inf
    queries = [Query(state(**options), [0] * 29, 30) for options in batch]
    natives = best_tokens(logits, queries, 3)
    with mock.patch.object(native, "can_choose", return_value=False):
        references = best_tokens(logits, queries, 3)
    for index, (row, expected) in enumerate(zip(natives, references, strict=True)):
        assert row[0][0] == expected[0][0]
        if batch[index // 30]["top_p"] == 1:  # only the winner is held to the exact edge of the nucleus
            assert dict(row) == pytest.approx(dict(expected), abs=1e-4)


def test_scores_that_rounding_could_reorder_are_left_to_torch():
    logits = -noise.gumbel(as_tensor([noise.position_key(3, 0, 1)]), 100)  # with the noise, all tokens are level
    assert native.choose(logits, array("d", state(temperature=1.0, seed=3).draw(0)), 0)[0] == [native.UNSURE]
    with mock.patch.object(native, "can_choose", return_value=False):
        expected = pick(logits, [Query(state(temperature=1.0, seed=3))])
    assert pick(logits, [Query(state(temperature=1.0, seed=3))]) == expected


@pytest.mark.parametrize("row", [[1, 3, 3] * 20, [1, math.nan, 3], [-math.inf] * 3, [0, math.inf, math.inf]])
def test_ties_and_scores_that_are_not_finite_go_as_in_torch(row):
    logits = torch.tensor([row], dtype=torch.float32)
    assert pick(logits, [Query(state())])[0].token_ids == logits.max(1).indices.tolist()


def test_runners_up_come_best_first_and_leave_out_what_is_banned():
    logits = torch.tensor([[0.1, 0.6, 0, 0.3]]).log()
    (row,) = best_tokens(logits, [Query(state(vocab_size=4))], 5)
    assert row == [(1, pytest.approx(0.6)), (3, pytest.approx(0.3)), (0, pytest.approx(0.1))]


def test_a_mixed_batch_gives_each_query_what_it_asked_for(monkeypatch):
    monkeypatch.setattr(native, "can_choose", lambda scores: False)
    queries = [
        Query(state(), [4, 5], 3, num_logprobs=5),
        Query(state(temperature=0.7, top_p=0.9, frequency_penalty=1.0, logit_bias={3: 2.0}), [4], 2),
    ]
    logits = random_logits(5, 6.0)
    greedy, sampled = pick(logits, queries)
    assert [entry.top[0] for entry in greedy.logprobs] == [
        (token, entry.logprob) for token, entry in zip(greedy.token_ids, greedy.logprobs, strict=True)
    ]
    confidences = [row[0][1] for row in best_tokens(logits, queries, 2)[:3]]
    assert confidences == pytest.approx([math.exp(entry.logprob) for entry in greedy.logprobs], abs=1e-5)
    assert sampled.logprobs is None


def test_each_row_is_adjusted_for_its_own_prefix_and_guesses_leave_no_trace():
    options = {"repetition_penalty": 2.0, "frequency_penalty": 0.25, "presence_penalty": 1.0, "logit_bias": {2: 4.0}}
    sampling = state([0], 4, min_tokens=2, stop_token_ids=frozenset({3}), **options)
    sampling.commit([1])
    for _ in range(2):
        scores = torch.tensor([[-8.0, 8.0, 8.0, 8.0]] * 3)
        scores = adjust(scores, [Query(sampling, [1, 2], 3)])
        assert scores.tolist() == [[-16, 2.75, 12, -math.inf], [-16, 2.5, 12, 8], [-16, 2.5, 4.75, 8]]


def test_a_grammar_masks_each_position_rolls_back_and_outranks_min_tokens():
    tokenizer = tiny.byte_tokenizer()
    a, b, c = tokenizer.encode("abc")
    grammar = GrammarCompiler(tokenizer, tiny.VOCAB_SIZE, [tiny.EOS]).compile('start: "a" ("b" "c"?)?')
    options = SamplingOptions(min_tokens=5, stop_token_ids=frozenset({tiny.EOS}))
    sampling = SamplingState(options, [1], tiny.VOCAB_SIZE, grammar)

    def allowed(guesses):
        scores = torch.zeros(len(guesses) + 1, tiny.VOCAB_SIZE)
        scores = adjust(scores, [Query(sampling, guesses, len(scores))])
        return [row.isfinite().nonzero()[:, 0].tolist() for row in scores]

    assert allowed([a, b, c]) == [[a], [b], [c], [tiny.EOS]]
    assert allowed([a, c])[:2] == [[a], [b]]
    sampling.commit([a, b])
    assert allowed([c, tiny.EOS]) == [[c], [tiny.EOS], [tiny.EOS]]


@pytest.mark.parametrize(
    ("guesses", "picks", "committed"),
    [
        ([], [5], [5]),
        ([5, 6], [5, 6, 7], [5, 6, 7]),
        ([5, 9, 7], [5, 6, 7, 8], [5, 6]),
        ([5, 0, 7], [5, 0, 7, 8], [5, 0]),
    ],
)
def test_accept_keeps_picks_up_to_the_first_disagreement_or_stop(guesses, picks, committed):
    assert accept(guesses, picks, {0}) == committed


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_has_the_same_noise_and_picks_and_waits_only_for_the_download():
    keys = as_tensor([noise.position_key(7, 0, position) for position in range(8)])
    assert torch.equal(noise.uniform(keys.cuda(), 150_000).cpu(), noise.uniform(keys, 150_000))
    options = {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "logit_bias": {3: 2.0}, "min_tokens": 2}
    options |= {"frequency_penalty": 1.0, "repetition_penalty": 1.2, "stop_token_ids": frozenset({9})}
    queries = [Query(state(), [4, 5], 3, num_logprobs=5), Query(state(**options), [4] * 19, 20)]
    logits = random_logits(23, 4.0)
    expected = [picks.token_ids for picks in pick(logits, queries)]
    logits = logits.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        sampling = sampler.Sampling(logits, queries)
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert sampling.wait()[0] == [token for row in expected for token in row]
