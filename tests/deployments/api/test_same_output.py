"""Real tiny models behind the API: with any options, speculation gives what plain decoding gives."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specdec_core.client import Client
from tests import tiny
from tests.deployments.api.harness import serving

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PLAIN = {"depth": 0}
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "large"]}, "ripe": {"type": "boolean"}},
    "required": ["size", "ripe"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}
token_ids = st.integers(0, tiny.VOCAB_SIZE - 1)

OPTIONS = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from(["hello hello hello", "1, 2, 3,", "김치 🦊"]),
        "max_tokens": st.integers(6, 24),
        "temperature": st.sampled_from([0, 0.7, 1.5]),
        "seed": st.integers(0, 2**32),
        "logprobs": st.integers(0, 3),
    },
    optional={
        "n": st.just(2),
        "top_k": st.integers(1, 20),
        "top_p": st.sampled_from([0.3, 0.9]),
        "min_p": st.just(0.2),
        "presence_penalty": st.sampled_from([-2, 1]),
        "frequency_penalty": st.sampled_from([-2, 2]),
        "repetition_penalty": st.sampled_from([0.7, 1.5]),
        "logit_bias": st.dictionaries((token_ids | st.just(tiny.EOS)).map(str), st.sampled_from([-100, 3]), max_size=3),
        "min_tokens": st.integers(1, 6),
        "ignore_eos": st.booleans(),
        "stop": st.lists(st.text('abcdeirsz" :', min_size=1, max_size=2), max_size=6),
        "stop_token_ids": st.lists(token_ids, max_size=8),
        "echo": st.booleans(),
        "response_format": st.just(FORMAT),
    },
)
SPECULATION = st.fixed_dictionaries(
    {"depth": st.integers(1, 8) | st.just("auto")}, optional={"drafters": st.sampled_from([["model"], ["ngram"]])}
)


def digest(replies):
    """What must be equal, and the log-probabilities, which must be close."""
    choices, numbers = {}, {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        text, ids, offsets, _ = choices.get(choice["index"], ("", [], [], None))
        logprobs = choice["logprobs"]
        offsets = offsets + list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))
        choices[choice["index"]] = text + choice["text"], ids + choice["token_ids"], offsets, choice["finish_reason"]
        for value, top in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
            numbers.setdefault(choice["index"], []).extend([value, *top.values()] if top else [])
    usage = replies[-1]["usage"]
    return (choices, usage["prompt_tokens"], usage["completion_tokens"]), [
        x for i in sorted(numbers) for x in numbers[i]
    ]


def test_any_mix_of_options_equals_plain_decoding_streamed_or_not(real):
    counts = []

    @given(OPTIONS, SPECULATION)
    def check(options, speculation):
        body = options | {"return_token_ids": True}
        expected, numbers = digest([real.post(COMPLETIONS, **body, speculation=PLAIN)])
        body["speculation"] = speculation
        whole = real.post(COMPLETIONS, **body)
        for replies in ([whole], real.chunks(COMPLETIONS, **body, stream_options={"include_usage": True})):
            assert digest(replies) == (expected, pytest.approx(numbers, abs=1e-3))
        counts.append(whole["metrics"]["speculative_decoding"])

    check()
    accepted, drafted = (sum(c[name] for c in counts) for name in ("num_accepted_draft_tokens", "num_draft_tokens"))
    assert 0 < accepted < drafted


def ids_of(served, depth=4, **body):
    body = {"prompt": "hello hello hello", "max_tokens": 20, "temperature": 0, "return_token_ids": True} | body
    return served.post(COMPLETIONS, **body, speculation={"depth": depth})["choices"][0]["token_ids"]


def test_greedy_output_is_transformers_on_both_apis(real, tiny_target):
    expected = tiny.reference_greedy(tiny_target, [10, 20, 30], 20, tiny.EOS)
    assert ids_of(real, prompt=[10, 20, 30]) == expected
    with Client(real.grpc_address) as client:
        assert client.generate([10, 20, 30], max_tokens=20, depth=4).token_ids == expected


def test_a_stop_token_cuts_a_run_of_accepted_tokens_in_every_slot(tiny_target):
    with serving(tiny_target, tiny_target) as own_draft:
        free = ids_of(own_draft, 0, repetition_penalty=5)
        for depth in range(1, 9):
            assert ids_of(own_draft, depth, repetition_penalty=5, stop_token_ids=[free[9]]) == free[:10]


@pytest.mark.parametrize(
    "option",
    [{"frequency_penalty": -2}, {"presence_penalty": -2}, {"repetition_penalty": 0.2}, {"temperature": 1, "seed": 1}],
)
def test_an_option_changes_the_output_alike_at_each_depth(real, option):
    assert ids_of(real, 4, **option) == ids_of(real, 0, **option) != ids_of(real, 0)


def test_bias_and_min_tokens_hold_at_every_position(real):
    likeliest = ids_of(real)[:5]
    assert not set(likeliest) & set(ids_of(real, logit_bias=dict.fromkeys(map(str, likeliest), -100)))
    assert ids_of(real, logit_bias={str(tiny.EOS): 100}, min_tokens=5).index(tiny.EOS) == 5
    assert ids_of(real, logit_bias={str(tiny.EOS): 100}, ignore_eos=True) == [tiny.EOS] * 20


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}])
def test_the_narrowest_filter_is_greedy(real, narrow):
    assert ids_of(real, temperature=2, **narrow) == ids_of(real)


def test_a_seed_gives_one_text_under_load_and_no_seed_gives_many(real):
    def run(seed, depth):
        return tuple(ids_of(real, depth, temperature=1, seed=seed, ignore_eos=True))

    with ThreadPoolExecutor(10) as pool:
        assert set(pool.map(run, [7] * 10, range(10))) == {run(7, "auto")}
        assert len(set(pool.map(run, [None] * 10, range(10)))) == 10
    choices = real.post(COMPLETIONS, prompt="x", seed=7, n=3, ignore_eos=True)["choices"]
    assert len({choice["text"] for choice in choices}) == 3


@pytest.fixture
def sdk(real):
    with openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_eight_structured_answers_at_once_all_match_their_schema(sdk, tiny_target):
    class Fruit(pydantic.BaseModel):
        ripe: bool
        is_sweet: bool | None

    def ask(seed):
        messages = [{"role": "user", "content": "Answer in a ```json fence"}]
        extra = {"speculation": {"depth": 4}}
        return sdk.chat.completions.parse(
            model=tiny_target, messages=messages, response_format=Fruit, seed=seed, extra_body=extra
        )

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(8)))
    assert all(isinstance(reply.choices[0].message.parsed, Fruit) for reply in replies)
    assert any(reply.metrics["speculative_decoding"]["num_accepted_draft_tokens"] for reply in replies)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "pick"}}])
def test_a_model_that_knows_no_tools_can_be_made_to_call_one(sdk, tiny_target, choice):
    reply = sdk.chat.completions.create(
        model=tiny_target,
        messages=[{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}],
        tool_choice=choice,
        parallel_tool_calls=False,
        seed=1,
        extra_body={"speculation": {"depth": 3}},
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, set(json.loads(call.function.arguments))) == ("pick", {"size", "ripe"})
    assert reply.choices[0].finish_reason == "tool_calls"


def reference_logprobs(model, ids):
    with torch.no_grad():
        return tiny.reference_model(model)(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_chat_logprobs_are_the_targets(real, tiny_target):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    prompt = real.post("/tokenize", **body)["tokens"]
    body |= {"logprobs": True, "top_logprobs": 3, "max_tokens": 12, "return_token_ids": True, "seed": 1}
    (choice,) = real.post(CHAT, **body, speculation={"depth": 4})["choices"]
    rows = reference_logprobs(tiny_target, prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    for entry, token_id, row in zip(choice["logprobs"]["content"], choice["token_ids"], rows, strict=True):
        assert entry["logprob"] == pytest.approx(row[token_id].item(), abs=1e-3)
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("bias", [0, 100], ids=["any token", "the end token"])
def test_what_lm_eval_needs(real, tiny_target, bias):
    prompt = [10, 20, 30, *tiny.reference_greedy(tiny_target, [10, 20, 30], 40)]
    body = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "logit_bias": {str(tiny.EOS): bias}}
    logprobs = real.post(COMPLETIONS, prompt=[prompt], **body, stop=list("abcdef"))["choices"][0]["logprobs"]
    values, tops = logprobs["token_logprobs"], logprobs["top_logprobs"]
    assert (len(values), values[0], tops[0]) == (len(prompt) + 1, None, None)
    expected = reference_logprobs(tiny_target, prompt)[range(len(prompt) - 1), prompt[1:]]
    assert values[1:-1] == pytest.approx(expected.tolist(), abs=1e-3)
    assert values[3:-1] == [max(top.values()) for top in tops[3:-1]]


def test_a_prompt_can_be_scored_alone(real):
    reply = real.post(COMPLETIONS, prompt="a<|im_end|>c", echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"], reply["usage"]["completion_tokens"]) == (
        "a<|im_end|>c",
        [0, 1, 11],
        0,
    )


def test_a_cached_prefix_is_reported_and_kept_apart_by_its_salt(real):
    def ask(salt):
        return real.post(COMPLETIONS, prompt="shared " * 40, max_tokens=4, ignore_eos=True, cache_salt=salt)

    replies = [ask(salt) for salt in "aab"]
    first, second, other = (reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert first == other == 0
    assert second > 200
    for name in ("time_to_first_token_ms", "prefill_tokens_per_second", "decode_tokens_per_second"):
        assert replies[0]["metrics"][name] > 0
