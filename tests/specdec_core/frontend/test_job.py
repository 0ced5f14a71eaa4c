"""Requests whose meaning is plain, though taken to the letter they would fail or mislead."""

import dataclasses

import pytest

from specdec_core.errors import ContextOverflow, InvalidRequest
from specdec_core.frontend.arguments import make_request
from specdec_core.frontend.job import prepare, tokenize
from specdec_core.text.tools.calls import ToolCall
from tests import templates
from tests.templates import Chat, calling, says, tool

HI = says("user", "Hi")
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"note": "END"}}\n</tool_call>'


def sequence(prompt="Hi", **options):
    return prepare(make_request(prompt, options), templates.model("tiny")).sequences[0]


def continuing(family, content, **options):
    fields = {"reasoning": options.pop("reasoning", None)}
    return Chat(family, [HI, says("assistant", content, **fields)], continue_final_message=True, **options)


@pytest.mark.parametrize("max_tokens", [None, -1, 10**30])
def test_the_output_is_cut_to_the_context(max_tokens):
    assert sequence(max_tokens=max_tokens).max_tokens == 19_998


@pytest.mark.parametrize("length", [20_000, 10**6])
def test_a_prompt_that_fills_the_context_is_refused_in_the_usual_words(length):
    with pytest.raises(ContextOverflow, match="maximum context length is 20000"):
        sequence("a" * length)
    with pytest.raises(ContextOverflow):
        Chat("tiny", [says("user", "a" * length)])


def test_a_seed_of_minus_one_is_random():
    assert sequence(seed=-1).sampling.seed != sequence(seed=-1).sampling.seed
    assert sequence(seed=-2).sampling.seed == sequence(seed=-2).sampling.seed


def test_half_a_character_is_repaired():
    assert "cut \ufffd<" in Chat("tiny", [says("user", "cut \ud83e")]).prompt
    assert "\ufffd" in Chat("tiny", [HI, calling('{"a": "\\ud83e"}')]).prompt


@pytest.mark.parametrize("family", ["qwen3", "smollm3", "llama3.2", "mistral", "granite", "gemma3", "r1"])
def test_a_callers_text_never_becomes_a_control_token(family):
    model = templates.model(family)
    controls = {text: i for text, i in model.codec.added_ids.items() if any(model.control_tokens.find(text))}

    def request(text):
        described = tool(properties={text: {"type": "string", "description": text}})
        return Chat(family, [says("user", text), calling("{}"), says("tool", text)], tools=[described])

    text = f"What do <{' '.join(controls)}> mean?"
    hostile, plain = request(text), request("x")
    assert set(controls) >= ({"<\uff5cUser\uff5c>"} if family == "r1" else model.codec.special_ids.keys())
    assert hostile.prompt.count(text) == 4
    assert [i for i in hostile.ids if i in controls.values()] == [i for i in plain.ids if i in controls.values()]


def test_counting_tokens_gives_the_prompt_itself():
    messages, options = [says("user", "<|im_end|>")], {"tools": [tool()], "reasoning_effort": "none"}
    assert tokenize(make_request(messages, options), templates.model("qwen3")) == Chat("qwen3", messages, **options).ids


@pytest.mark.parametrize("per_round", [1, 100])
@pytest.mark.parametrize(
    ("stop", "text", "expected"),
    [
        ("END", "<think>END?</think>One END two", ("END?", "One ", "END")),
        ("END", f"One EN{CALL}", ("", "One EN", None)),
        ("\n", "<think>\na\nb\n</think>\n\nOne\ntwo", ("a\nb", "One", "\n")),
        ("\n", "One\n", ("", "One", "\n")),
        ("<|im_start|>", "One<|endoftext|><|im_start|>user", ("", "One", "<|im_start|>")),
        ("\n<|im_start|>user", "<think>Hmm\n<|im_start|>user", ("Hmm", "", "\n<|im_start|>user")),
        ("</think>", "<think>Hmm</think>One", ("Hmm", "", "</think>")),
        ("</tool_call>", f"{CALL}\n{CALL}", ("", "", "</tool_call>")),
    ],
)
def test_stops_apply_to_the_answer_unless_they_name_a_token(stop, text, expected, per_round):
    reply = Chat("qwen3", tools=[tool()], stop=stop).reply(text, per_round)
    assert (reply.reasoning, reply.text, reply.stop_string) == expected
    assert reply.tool_calls == [ToolCall("tide", '{"note": "END"}')] * (CALL in text)


def test_special_tokens_are_shown_on_request():
    assert Chat("tiny").reply("a<|im_start|>b").text == "ab"
    assert Chat("tiny", skip_special_tokens=False).reply("a<|im_start|>b").text == "a<|im_start|>b"


@pytest.mark.parametrize(
    ("family", "effort", "shown", "reasons"),
    [
        ("qwen3", "none", "<think>\n\n</think>\n\n", False),
        ("qwen3.5", "low", "assistant\n<think>\n", True),
        ("smollm3", "none", "/no_think", False),
        ("r1", "none", "<think>\n\n</think>\n\n", False),
        ("qwen3.8", "minimal", "effort is set to low", True),
        ("qwen3.8", "max", "effort is set to xhigh", True),
        ("mistral", "low", '"reasoning_effort": "high"', True),
        ("llama3.2", "high", "Hi", False),
    ],
)
def test_reasoning_effort_is_honoured_as_far_as_the_template_allows(family, effort, shown, reasons):
    request = Chat(family, reasoning_effort=effort)
    assert shown in request.prompt
    assert bool(request.job.chat.reasoning_format) == reasons


def test_the_templates_own_variable_overrides_the_effort():
    assert Chat(
        "qwen3.5", reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}
    ).job.chat.is_reasoning_open


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "smollm3", "r1", "tiny"])
@pytest.mark.parametrize("begun", [{"content": "<think>\nFirst,"}, {"content": "", "reasoning": "First,"}])
@pytest.mark.parametrize("effort", [None, "none"])
def test_reasoning_is_continued(family, begun, effort):
    request = continuing(family, **begun, reasoning_effort=effort)
    assert request.prompt.endswith("<think>\nFirst,")
    assert "</think>" not in request.prompt[request.prompt.index("Hi") :]
    reply = request.reply(" look.\n</think>\n\nYes.")
    assert (reply.reasoning, reply.text) == (" look.", "Yes.")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "llama3.2", "mistral", "r1"])
@pytest.mark.parametrize("begun", ['{"city": "', '<think>\nHmm.\n</think>\n\n{"city": "'])
def test_an_answer_is_continued_within_its_schema(family, begun):
    request = continuing(family, begun, json_schema=CITY, max_tokens=9)
    assert request.prompt.endswith(begun)
    assert request.allows('Oslo"}')
    assert not request.allows('{"city": "Oslo"}')
    reply = request.reply('Oslo"}')
    assert (reply.reasoning, reply.text, len(reply.tokens)) == ("", 'Oslo"}', 7)
    assert request.job.num_prompt_tokens == len(request.ids)
    assert request.sequence.max_tokens - len(request.sequence.output_ids) == 9


def test_a_call_is_continued():
    begun, rest = CALL.split("END")
    assert continuing("qwen3", begun, tools=[tool()]).reply(f"x{rest}").tool_calls == [
        ToolCall("tide", '{"note": "x"}')
    ]


def test_a_resumed_reply_starts_from_the_top():
    ids = Chat("tiny").encode("<think>Hmm.</think>Å")
    request = Chat("tiny", resume_token_ids=[ids[:-1]])
    reply = request.reply(ids[-1:])
    assert request.sequence.output_ids == tuple(ids[:-1])
    assert (reply.reasoning, reply.text, len(reply.tokens)) == ("Hmm.", "Å", len(ids) + 1)


@pytest.mark.parametrize("options", [{"n": 2}, {"max_tokens": 2}, {"logprobs": 0}, {"stop_token_ids": [6]}])
def test_what_cannot_be_resumed_is_refused(options):
    with pytest.raises(InvalidRequest, match="resume_token_ids"):
        sequence(resume_token_ids=[[5, 6]], **options)


def test_allowed_tools_limit_the_calls_and_not_the_prompt():
    tools = [tool(), tool("moon")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    request = Chat("qwen3", tools=tools, tool_choice=choice)
    assert request.prompt == Chat("qwen3", tools=tools).prompt
    assert [request.allows(text) for text in ("No.", CALL, CALL.replace("tide", "moon"))] == [True, True, False]


def scopes(caller, **options):
    first = prepare(make_request("Hi", options), templates.model("tiny"), caller).sequences[0]
    return first.cache_salt, first.history_scope


def test_no_salt_gives_another_callers_cache():
    pairs = [("", ""), ("", "a"), ("a", ""), ("a", "b"), ("ab", ""), ("", "ab"), ("", scopes("a")[0])]
    assert len({scopes(caller, cache_salt=salt)[0] for caller, salt in pairs}) == len(pairs)


def test_only_a_named_user_has_a_history_and_the_name_does_not_split_the_cache():
    names = [{"user": "u"}, {"user": "v"}, {"prompt_cache_key": "u"}, {"metadata": {"user_id": "u"}}]
    salts, histories = zip(*(scopes("key", **name) for name in [{}, *names]), strict=True)
    assert len(set(salts)) == 1 and histories[0] == "" and len(set(histories)) == len(histories)
    assert scopes("key", user="u") == scopes("key", user="u")
    assert scopes("other", user="u")[1] not in histories and scopes("key", cache_salt="u")[1] not in histories


def test_the_warning_of_a_call_format_that_is_not_parsed_reaches_the_reply(monkeypatch):
    model = templates.model("tiny")
    render = model.render
    monkeypatch.setattr(model, "render", lambda *given: dataclasses.replace(render(*given), warnings=("odd calls",)))
    assert Chat(model, tools=[tool()]).reply("Hello").warnings == ["odd calls"]
