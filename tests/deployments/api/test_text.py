"""Chosen text through the HTTP API: what comes out must not depend on how rounds grouped the tokens."""

import json

import openai
import pytest

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
TWO_CALLS = "".join(f'<tool_call>\n{{"name": "{name}", "arguments": {{"x": 1}}}}\n</tool_call>\n' for name in "fg")


def complete(served, **body):
    """Text, reason and token count, having checked that streaming gives the same."""
    body = {"prompt": "1, 2, 3,", "max_tokens": 200} | body
    whole = served.post(COMPLETIONS, **body)
    *chunks, last = served.chunks(COMPLETIONS, **body, stream_options={"include_usage": True})
    choice = whole["choices"][0]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [
        choice["finish_reason"]
    ]
    assert last["usage"] == whole["usage"]
    return choice["text"], choice["finish_reason"], whole["usage"]["completion_tokens"]


@pytest.fixture
def sdk(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("per_round", range(1, 10))
def test_the_end_token_is_counted_and_not_shown_in_any_slot(scripted, per_round):
    scripted.backend.say("the end!", per_round=per_round)
    assert complete(scripted) == ("the end!", "stop", 9)


@pytest.mark.parametrize("per_round", [1, 3, 5, 16])
def test_the_earlier_of_stop_string_and_length_limit_wins(scripted, per_round):
    text = " 4, 5, 6, 7, 8, 9,"
    scripted.backend.say(text, per_round=per_round)
    for max_tokens in range(1, 17):
        expected = (text[:max_tokens], "length", max_tokens) if max_tokens < 8 else (" 4, 5,", "stop", 8)
        assert complete(scripted, stop=[" 6"], max_tokens=max_tokens) == expected


def test_a_stop_string_waits_for_min_tokens(scripted):
    scripted.backend.say("a.b.c.d")
    assert complete(scripted, stop=".", min_tokens=2) == ("a.b", "stop", 4)


def test_guesses_past_a_stop_string_are_not_counted(scripted):
    scripted.backend.say("ab.cdefgh", per_round=8)
    counts = scripted.post(COMPLETIONS, prompt="x", stop=".")["metrics"]["speculative_decoding"]
    assert (counts["num_draft_tokens"], counts["num_accepted_draft_tokens"]) == (3, 3)


@pytest.mark.parametrize("per_round", [1, 2, 5])
def test_characters_survive_any_split_and_a_cut_through_one(scripted, per_round):
    text = "김치 🦊 𝄞" * 3
    scripted.backend.say(text, per_round=per_round)
    assert complete(scripted)[0] == text
    assert complete(scripted, stop="𝄞")[0] == "김치 🦊 "
    for max_tokens in range(1, 17):
        assert complete(scripted, max_tokens=max_tokens)[0] == text.encode()[:max_tokens].decode(errors="replace")


def test_the_first_chunk_of_a_completion_is_never_empty(scripted):
    scripted.backend.say("🦊!", per_round=1)
    first = scripted.chunks(COMPLETIONS, prompt="x", return_token_ids=True)[0]["choices"][0]
    assert (first["text"], len(first["token_ids"])) == ("🦊", 4)


def test_each_token_has_its_origin(scripted):
    scripted.backend.say("abcde", per_round=3)
    choice = scripted.post(COMPLETIONS, prompt="x", return_token_origins=True)["choices"][0]
    origins = [(token["text"], token["origin"][0]) for token in choice["token_origins"]]
    assert origins == list(zip([*"abcde", ""], "mmtmmt", strict=True))
    assert [record["num_accepted"] for record in choice["rounds"]] == [2, 2]


@pytest.mark.parametrize("per_round", [1, 7, 60, 500])
def test_reasoning_and_two_calls_reach_the_sdk_streamed_and_not(scripted, sdk, tiny_target, per_round):
    scripted.backend.say(f"<think>\nBoth.\n</think>\n\n{TWO_CALLS}", per_round=per_round)
    request = {"model": tiny_target, "messages": HELLO, "tools": TOOLS}
    with sdk.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (sdk.chat.completions.create(**request), streamed):
        (choice,) = reply.choices
        calls = choice.message.tool_calls
        assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [(n, {"x": 1}) for n in "fg"]
        assert len({call.id for call in calls}) == 2
        assert (choice.message.reasoning, choice.finish_reason) == ("Both.", "tool_calls")
        assert not choice.message.content


def test_with_tool_choice_none_tools_are_neither_offered_nor_parsed(scripted):
    scripted.backend.say(TWO_CALLS)
    reply = scripted.post(CHAT, messages=HELLO, tools=TOOLS, tool_choice="none")
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": TWO_CALLS}
    assert "<tools>" not in scripted.backend.prompt


def test_what_agents_send(scripted, sdk, tiny_target):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    reply = sdk.chat.completions.create(
        model=tiny_target,
        messages=[
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]},
            {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": "done"},
        ],
        max_completion_tokens=4,
        n=2,
        user="someone",
        metadata={"run": "1"},
        **dict.fromkeys(["stop", "temperature", "seed", "logprobs", "logit_bias", "stream_options", "audio"]),
    )
    assert [(choice.index, choice.message.content) for choice in reply.choices] == [(0, "Hell"), (1, "Hell")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(scripted.backend.requests[0].prompt_ids),
        8,
    )
    for piece in ("system\nBe brief.", "One\nTwo", '{"name": "f", "arguments": {"x": 1}}', "done"):
        assert piece in scripted.backend.prompt


@pytest.mark.parametrize(("prompt", "lengths"), [([5, 6], [2]), ([[5], [6, 7]], [1, 2]), (["abc", "d"], [3, 1])])
def test_prompts_as_ids_and_as_lists(scripted, prompt, lengths):
    reply = scripted.post(COMPLETIONS, prompt=prompt, n=2)
    assert [choice["index"] for choice in reply["choices"]] == list(range(2 * len(lengths)))
    sent = [(len(request.prompt_ids), request.sampling.choice_index) for request in scripted.backend.requests]
    assert sent == [(length, index) for length in lengths for index in (0, 1)]
    assert reply["usage"]["prompt_tokens"] == sum(lengths)


def test_what_guidellm_sends(scripted):
    assert scripted.http.get("/health").status_code == 200
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = scripted.chunks(CHAT, messages=HELLO, stream_options=options, stop=None, ignore_eos=True)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [3, 6, 6]
    assert not scripted.backend.requests[0].sampling.stop_token_ids


def test_what_vllm_bench_needs(scripted, tiny_target):
    (model,) = scripted.http.get("/v1/models").json()["data"]
    assert (model["id"], model["root"], model["max_model_len"]) == (tiny_target, tiny_target, 1024)
    last = scripted.chunks(COMPLETIONS, prompt="x", cache_salt="s", stream_options={"include_usage": True})[-1]
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 7)
    tokenized = scripted.post("/tokenize", model=tiny_target, prompt="né", add_special_tokens=False)
    assert (tokenized["count"], tokenized["max_model_len"]) == (3, 1024)
    assert scripted.post("/detokenize", tokens=tokenized["tokens"]) == {"prompt": "né"}
    scripted.post(CHAT, messages=HELLO)
    assert tuple(scripted.post("/tokenize", messages=HELLO)["tokens"]) == scripted.backend.requests[-1].prompt_ids


@pytest.mark.parametrize(
    ("path", "body", "objects"),
    [
        (COMPLETIONS, {"prompt": "x"}, ["text_completion", "text_completion"]),
        (CHAT, {"messages": HELLO}, ["chat.completion", "chat.completion.chunk"]),
    ],
)
def test_what_aiperf_needs(scripted, path, body, objects):
    replies = [scripted.post(path, **body), scripted.chunks(path, **body)[-1]]
    assert [reply["object"] for reply in replies] == objects
    for reply in replies:
        counts = reply["metrics"]["speculative_decoding"]
        histogram = counts["acceptance_histogram"]
        assert sum(histogram) == counts["num_spec_steps"] == 2
        assert sum(i * count for i, count in enumerate(histogram)) == counts["num_accepted_draft_tokens"] == 4
