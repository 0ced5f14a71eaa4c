"""Speculation never changes what a request returns."""

import asyncio
import collections
import json

import pytest
import pytest_asyncio
import torch
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from scipy import stats

from specdec_core.settings import BatchSettings
from tests import pair, tiny
from tests.pair import again, request, run, run_all

pytestmark = pytest.mark.asyncio(loop_scope="module")

DEPTHS = [0, 1, 4, 8, None]
PROMPTS = ["a", "Once upon a time", "def f(x):\n    return x + 1\n" * 3, "hello hello hello hello"]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["small", "large", 7]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})
END = frozenset({tiny.EOS})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def worker(tiny_target, tiny_draft):
    async with pair.linked(tiny_target, tiny_draft, batch=BatchSettings(prefill_chunk=32, max_queued=2000)) as (
        worker,
        _,
    ):
        yield worker


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def own_draft(tiny_target):
    """Nearly every guess is accepted, which shows faults inside a run of accepted tokens."""
    async with pair.linked(tiny_target, tiny_target) as (worker, server):
        server._batcher._grammars.compile(GRAMMAR)  # or the draft's first guesses might come before it is ready
        yield worker


@pytest.fixture(scope="module")
def references(tiny_target):
    return {prompt: tiny.reference_greedy(tiny_target, pair.encode(prompt), 40) for prompt in PROMPTS}


def reference_logits(name, token_ids):
    with torch.no_grad():
        return tiny.reference_model(name)(torch.tensor([list(token_ids)])).logits[0]


@pytest.mark.parametrize("depth", DEPTHS)
async def test_greedy_equals_transformers(worker, references, depth):
    results = [await run(worker, request(prompt, 40, depth, None)) for prompt in PROMPTS]
    assert [result.token_ids for result in results] == list(references.values())
    assert {result.finish_reason for result in results} == {"length"}
    if depth:
        assert 0 < sum(result.num_accepted for result in results) < sum(result.num_drafted for result in results)


async def test_greedy_equals_transformers_in_a_mixed_batch(worker, references):
    cases = [(p, depth, drafters) for p in PROMPTS for depth in DEPTHS for drafters in [("model",), ("ngram",), None]]
    requests = [
        request(prompt, 40 - index % 7, depth, drafters) for index, (prompt, depth, drafters) in enumerate(cases)
    ]
    results = await run_all(worker, requests)
    for (prompt, *_), asked, result in zip(cases, requests, results, strict=True):
        assert result.token_ids == references[prompt][: asked.max_tokens]
    assert {record.drafter for result in results for record in result.rounds} == {None, "model", "ngram"}


@pytest.mark.parametrize("depth", [1, 4, 8])
async def test_a_fixed_depth_is_drafted_in_full(worker, depth):
    result = await run(worker, request(max_tokens=40, depth=depth))
    num_remaining = 39
    for record in result.rounds:
        assert record.num_drafted == min(depth, num_remaining - 1)
        num_remaining -= record.num_accepted + 1
    assert num_remaining == 0


async def test_one_seed_gives_one_text_and_others_differ(worker):
    base = request(temperature=1.0, top_p=0.9, seed=2**64 - 1)
    alone = await run(worker, base)
    together = await run_all(worker, [again(base, depth=depth, drafters=None) for depth in DEPTHS])
    assert all(result.token_ids == alone.token_ids for result in together)
    others = [request(temperature=1.0, seed=seed, choice_index=index) for seed in range(5) for index in range(2)]
    assert len({tuple(result.token_ids) for result in await run_all(worker, others)}) == 10


@pytest.mark.slow
async def test_drafted_samples_follow_the_targets_distribution(worker, tiny_target):
    """The joint distribution of the first two tokens, of which the second is drafted."""
    prompt, temperature, top_k = pair.encode("ab"), 0.5, 5

    def probabilities(token_ids):
        best = (reference_logits(tiny_target, token_ids)[-1].double() / temperature).topk(top_k)
        return dict(zip(best.indices.tolist(), best.values.softmax(0).tolist(), strict=True))

    expected = {
        (first, second): p * q
        for first, p in probabilities(prompt).items()
        for second, q in probabilities([*prompt, first]).items()
    }
    requests = [request(prompt, 3, 1, temperature=temperature, top_k=top_k, seed=seed) for seed in range(1000)]
    results = await run_all(worker, requests)
    counts = collections.Counter(tuple(result.token_ids[:2]) for result in results)
    assert set(counts) <= set(expected)
    assert stats.chisquare([counts[key] for key in expected], [1000 * p for p in expected.values()]).pvalue > 0.001
    assert 0 < sum(result.num_accepted for result in results) < sum(result.num_drafted for result in results)


token_ids = st.integers(0, tiny.VOCAB_SIZE - 1)
options = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1), "stop_token_ids": st.frozensets(token_ids, max_size=12).map(END.union)},
    optional={
        "temperature": st.sampled_from([0.3, 1.0, 2.0]),
        "top_k": st.integers(1, 300),
        "top_p": st.floats(0.1, 1),
        "min_p": st.floats(0, 0.5),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "repetition_penalty": st.floats(0.5, 2),
        "logit_bias": st.dictionaries(token_ids, st.sampled_from([-100, -1, 2, 3.5]), max_size=4),
        "min_tokens": st.integers(0, 12),
        "grammar": st.just(GRAMMAR),
    },
)
requests = st.builds(
    lambda sampling, **fields: request(**fields, **sampling, extra={"num_logprobs": 2}),
    options,
    prompt=st.lists(token_ids, min_size=1, max_size=40),
    max_tokens=st.integers(1, 30),
    depth=st.none() | st.integers(1, 9),
    drafters=st.sampled_from([None, ("model",), ("ngram",)]),
)


async def test_any_options_depth_and_resumption_equal_plain_decoding(worker, own_draft):
    async def compare(speculating, asked, num_kept):
        plain = await run(speculating, again(asked, depth=0))
        kept = tuple(plain.token_ids[:num_kept])
        whole, resumed = await run_all(speculating, [again(asked), again(asked, output_ids=kept)])
        assert (whole.token_ids, whole.finish_reason) == (plain.token_ids, plain.finish_reason)
        assert ([*kept, *resumed.token_ids], resumed.finish_reason) == (plain.token_ids, plain.finish_reason)
        assert len(whole.token_ids) == 1 + len(whole.rounds) + whole.num_accepted
        for ours, theirs in zip(whole.logprobs, plain.logprobs, strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
            assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-4)

    loop = asyncio.get_running_loop()

    @given(st.lists(requests, min_size=1, max_size=4), st.booleans(), st.integers(0, 12))
    def check(batch, is_own_draft, num_kept):
        speculating = own_draft if is_own_draft else worker
        for future in [asyncio.run_coroutine_threadsafe(compare(speculating, r, num_kept), loop) for r in batch]:
            future.result()

    await asyncio.to_thread(check)


async def test_output_is_cut_at_the_first_stop_token_in_any_slot(own_draft):
    base = request(max_tokens=20, temperature=1.0, seed=3)
    plain = (await run(own_draft, base)).token_ids
    cases = [(depth, token) for depth in range(1, 9) for token in plain[:10]]
    asked = [
        request(max_tokens=20, depth=depth, temperature=1.0, seed=3, stop_token_ids=frozenset({token, plain[12]}))
        for depth, token in cases
    ]
    for (_, token), result in zip(cases, await run_all(own_draft, asked), strict=True):
        assert result.token_ids == plain[: min(plain.index(token), plain.index(plain[12])) + 1]
        assert result.finish_reason == "stop"
        assert result.num_accepted == result.num_drafted  # guesses past the end are not rejections


async def test_a_rejected_stop_token_ends_nothing(worker, references):
    """The n-gram drafter keeps guessing the end token, which the bias bans."""
    prompt = [5, 6, tiny.EOS, 5]
    bias = {tiny.EOS: -100.0, 6: 100.0}
    result = await run(worker, request(prompt, 8, 3, ("ngram",), logit_bias=bias, stop_token_ids=END))
    assert (result.token_ids, result.finish_reason) == ([6] * 8, "length")
    assert (result.rounds[0].num_drafted, result.rounds[0].num_accepted) == (3, 0)


@pytest.mark.parametrize(
    "sampling",
    [
        {"frequency_penalty": 2.0},
        {"frequency_penalty": -2.0},
        {"presence_penalty": 1.5, "repetition_penalty": 1.3},
        {"min_tokens": 11, "stop_token_ids": END, "logit_bias": {tiny.EOS: 100.0}},
        {"temperature": 1.0, "min_p": 0.2, "top_k": 20, "top_p": 0.8},
        {"temperature": 1.0, "grammar": GRAMMAR, "stop_token_ids": END},
    ],
    ids=lambda sampling: "+".join(sampling),
)
async def test_every_position_of_an_accepted_run_sees_its_own_prefix(own_draft, sampling):
    plain, deep = [await run(own_draft, request("hello hello hello", 40, depth, **sampling)) for depth in (0, 8)]
    assert deep.token_ids == plain.token_ids
    assert deep.num_accepted == deep.num_drafted > 8  # so the draft applied the same options and noise


async def test_repetition_penalty_equals_transformers(worker, tiny_target):
    prompt = torch.tensor([pair.encode("hello hello hello")])
    expected = tiny.reference_model(tiny_target).generate(
        prompt, max_new_tokens=30, do_sample=False, repetition_penalty=1.4, eos_token_id=None
    )
    result = await run(worker, request("hello hello hello", 30, 4, repetition_penalty=1.4))
    assert result.token_ids == expected[0, prompt.shape[1] :].tolist()


async def test_a_banned_token_never_appears(own_draft, references):
    likeliest = collections.Counter(references["a"]).most_common(1)[0][0]
    assert likeliest not in (await run(own_draft, request("a", 40, 8, logit_bias={likeliest: -100.0}))).token_ids


async def test_no_guess_escapes_a_grammar(worker):
    prompt = 'Use a code fence: ```json {"ok": maybe, "size": huge}```'
    asked = [
        request(
            prompt,
            60,
            1 + seed,
            [("model",), ("ngram",)][seed % 2],
            temperature=1.0,
            seed=seed,
            grammar=GRAMMAR,
            stop_token_ids=END,
        )
        for seed in range(8)
    ]
    for result in await run_all(worker, asked):
        value = json.loads(tiny.byte_tokenizer().decode(result.token_ids, skip_special_tokens=True))
        assert value["ok"] in (True, False) and value["size"] in ("small", "large", 7)
        assert result.finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [0, 1, 12])
async def test_logprobs_are_the_targets_own_for_prompt_and_output(worker, tiny_target, max_tokens):
    extra = {"num_logprobs": 3, "prompt_logprobs": True}
    asked = request(PROMPTS[2], max_tokens, 4, temperature=0.7, frequency_penalty=1.0, extra=extra)
    result = await run(worker, asked)
    assert (len(result.token_ids), result.finish_reason) == (max_tokens, "length")
    token_ids = [*asked.prompt_ids, *result.token_ids]
    expected = reference_logits(tiny_target, token_ids).log_softmax(1)[:-1]
    entries = [*result.updates[0].prompt_logprobs, *result.logprobs]
    for entry, token, row in zip(entries, token_ids[1:], expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [token for token, _ in entry.top] == row.topk(3).indices.tolist()
