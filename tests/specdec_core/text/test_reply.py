import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec_core.text.reply import ReplyParser, ReplyParts
from specdec_core.text.tools.calls import CallReader, ToolCall, ToolCallDelta
from specdec_core.text.tools.formats import (
    CALL_FORMATS,
    DEEPSEEK_R1,
    GRANITE,
    HERMES,
    LFM2,
    LLAMA3,
    MINICPM5,
    MISTRAL,
    QWEN3_5,
    TAGS,
)

WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
NOTE = '<tool_call>{"name": "note", "arguments": {"text": "a \\" and </tool_call>"}}</tool_call>'
CALLS = [ToolCall("weather", '{"city": "Zürich"}'), ToolCall("note", '{"text": "a \\" and </tool_call>"}')]
TYPES = {"text": "string", "n": "number", "maybe": ["string", "null"], "flag": "boolean", "list": "array"}
PARAMETERS = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}


def parse(pieces, tools=("weather", "note"), call_format=HERMES, is_cut=False, **options):
    parser = ReplyParser(CallReader(dict.fromkeys(tools, PARAMETERS), call_format) if tools else None, **options)
    whole = ReplyParts()
    for parts in [*map(parser.push, pieces), parser.push("", is_last=True, is_cut=is_cut)]:
        whole.reasoning += parts.reasoning
        whole.text += parts.text
        whole.tool_calls += parts.tool_calls
    return whole


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{WEATHER}\n{NOTE}\n", ReplyParts("", "", CALLS)),
        (f"Let me look.\n{WEATHER}", ReplyParts("", "Let me look.", CALLS[:1])),
        (f"\n<think>\nNot {WEATHER} yet.\n</think>\n\n{NOTE}", ReplyParts(f"Not {WEATHER} yet.", "", CALLS[1:])),
        ("<think>a < b</think>\n\nYes. ", ReplyParts("a < b", "Yes. ")),
        ("<think>cut short </thi", ReplyParts("cut short </thi")),
        ('<tool_call>[{"name": "note", "arguments": {}}]</tool_call>', ReplyParts("", "", [ToolCall("note", "{}")])),
        (WEATHER.removesuffix("</tool_call>"), ReplyParts("", "", CALLS[:1])),
        (f"<tool_call>{{oops}}</tool_call>\n{WEATHER}", ReplyParts("", "<tool_call>{oops}</tool_call>", CALLS[:1])),
        ("[THINK]Hmm.[/THINK]Yes.", ReplyParts("Hmm.", "Yes.")),
        (f"<think>Look.\n{WEATHER}\n{NOTE}", ReplyParts("Look.", "", CALLS)),
        (f"<think>{WEATHER}\n</think>\n\nWait.", ReplyParts("", "Wait.", CALLS[:1])),
        (f"<think>Look.{WEATHER}</think>{WEATHER}{NOTE}", ReplyParts("Look.", "", CALLS)),
        (f"<think>Use <tool_call> tags.</think>{NOTE}", ReplyParts("Use <tool_call> tags.", "", CALLS[1:])),
    ],
)
def test_every_split_gives_the_same_parts(text, expected):
    assert parse(text) == expected  # a character at a time
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize(
    "text",
    [
        "  plain \n",
        "<thin",
        'Mistral would write [TOOL_CALLS]note[ARGS]{"n": 1}',
        "Use <think> tags</think>",
        'So \n<tool_call>{"name": "unknown"}</tool_call> there',
        '<tool_call>{"name": "note", "arguments": {"text": "cut sh',
        '<tool_call>{"name": "note", "arguments": {"n": NaN}}</tool_call>',
        '<tool_call>{"name": []}</tool_call><tool_call>[]</tool_call><tool_call>3</tool_call>',
    ],
)
def test_all_else_stays_text_unchanged(text):
    assert parse(text) == parse([text]) == ReplyParts(text=text)


def test_a_call_is_text_when_there_are_no_tools():
    assert parse(WEATHER, tools=()) == ReplyParts(text=WEATHER)


def test_reasoning_that_the_template_opened():
    assert parse("Hmm.\n</think>\n\nYes.", reply_start="<think>") == ReplyParts("Hmm.", "Yes.")


def tags(**values):
    return QWEN3_5.write([{"name": "note", "arguments": values}])


@pytest.mark.parametrize(
    ("call_format", "text", "arguments"),
    [
        (HERMES, '<tool_call>{"name": "note", "arguments": {"text": "a\nb"}}</tool_call>', {"text": "a\nb"}),
        (HERMES, '<tool_call>{"name": "note", "parameters": {"n": 1}}</tool_call>', {"n": 1}),
        (HERMES, '<tool_call>{"name": "note", "arguments": "{\\"n\\": 1}"}</tool_call>', {"n": 1}),
        (HERMES, '<tool_call>{"name": "note", "n": 1}</tool_call>', {"n": 1}),
        (HERMES, '<tool_call>{"function": {"name": "note", "arguments": null}}</tool_call>', {}),
        (
            QWEN3_5,
            tags(text="42", n="42", maybe="None", flag="True", list="[1]"),
            {"text": "42", "n": 42, "maybe": None, "flag": True, "list": [1]},
        ),
        (
            QWEN3_5,
            tags(text="null", maybe="7", n="NaN", other="7"),
            {"text": "null", "maybe": "7", "n": "NaN", "other": 7},
        ),
        (QWEN3_5, tags(text='\n  "a </tool_call>\n', n="1"), {"text": '\n  "a </tool_call>\n', "n": 1}),
        (
            QWEN3_5,
            tags(text="a</parameter>b</function>c</tool_call>d"),
            {"text": "a</parameter>b</function>c</tool_call>d"},
        ),
        (QWEN3_5, tags(text=""), {"text": ""}),
        (QWEN3_5, "<tool_call><function=note><parameter=n>1</parameter></tool_call>", {"n": 1}),
        (QWEN3_5, "<tool_call><function=note><parameter=n>\n1\n</function></tool_call>", {"n": 1}),
        (QWEN3_5, tags(n=1).removeprefix("<tool_call>\n"), {"n": 1}),
        (QWEN3_5, "<function=note>\n<parameter=n>\n1\n</parameter>\n</function>", {"n": 1}),
        (QWEN3_5, tags(list="[True, 'a', {'b': None}]"), {"list": [True, "a", {"b": None}]}),
        (
            MINICPM5,
            '<function name="note"><param name="text"><![CDATA[</param>]]></param></function>',
            {"text": "</param>"},
        ),
        (
            LFM2,
            "<|tool_call_start|>[note(text='it's \\d', flag=False)]<|tool_call_end|>",
            {"text": "it's \\d", "flag": False},
        ),
        (
            HERMES,
            '<tool_call>{"name": "note", "arguments": {"text": "\\ud83e\\udd8a\\ud83e"}</tool_call>',
            {"text": "🦊\ufffd"},
        ),
        (HERMES, DEEPSEEK_R1.write([{"name": "note", "arguments": {"n": 1}}]), {"n": 1}),
        (LLAMA3, '{\n  "type": "function",\n  "name":"note", "parameters": {"n": 1}\n}', {"n": 1}),
        (MISTRAL, '[TOOL_CALLS]note[CALL_ID]abcdefghi[ARGS]{"text": "[TOOL_CALLS]"}', {"text": "[TOOL_CALLS]"}),
        (MISTRAL, '[TOOL_CALLS] [{"name": "note", "arguments": {}, "id": "abcdefghi"}]', {}),
        (GRANITE, '<|tool_call|>[{"arguments": {"n": 1}, "name": "note"}]', {"n": 1}),
        (GRANITE, '<tool_call>[{"name": "note", "arguments": {}}]', {}),
        (GRANITE, '[{"name": "note", "arguments": {}}]', {}),
    ],
)
def test_calls_as_models_really_write_them(call_format, text, arguments):
    expected = ReplyParts(tool_calls=[ToolCall("note", json.dumps(arguments, ensure_ascii=False))])
    assert parse(text, call_format=call_format) == parse([text], call_format=call_format) == expected


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_a_call_that_the_model_breaks_off_stays_text(call_format):
    text = call_format.write([{"name": "note", "arguments": {"n": 1, "text": "cut here"}}]).partition(" here")[0]
    assert parse(text, call_format=call_format) == ReplyParts(text=text)


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_a_call_that_a_limit_cuts_leaves_no_markup_wherever_the_cut_is(call_format):
    call = {"name": "note", "arguments": {"n": 1, "text": "cut here"}}
    text = call_format.write([call, call])
    for end in range(2, len(text) + 1):
        reply = parse(["Wait.\n", text[:end]], call_format=call_format, is_cut=True)
        assert reply.text.rstrip("\n<[") == "Wait.", text[:end]
        assert all(json.loads(each.arguments) == call["arguments"] for each in reply.tool_calls)
    assert len(reply.tool_calls) == 2


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_a_long_argument_is_passed_on_while_it_is_written(call_format):
    for key in ("text", "maybe", "list"):
        value = ["a long way to go"] if key == "list" else "a long way to go"
        text = call_format.write([{"name": "note", "arguments": {key: value}}])
        parser = ReplyParser(CallReader({"note": PARAMETERS}, call_format))
        (delta,) = parser.push(text.partition(" to go")[0]).call_deltas
        assert (delta.index, delta.name) == (0, "note")
        assert delta.arguments == json.dumps({key: value}).partition(" to go")[0]


def test_a_call_that_the_caller_began_is_streamed_whole():
    reply_start, _, rest = WEATHER.partition("rich")
    parts = ReplyParser(CallReader({"weather": {}}), reply_start).push(f"rich{rest}", is_last=True)
    assert parts.call_deltas == [ToolCallDelta(0, CALLS[0].arguments, name="weather")]
    assert parts.tool_calls == CALLS[:1]


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_text_that_only_looks_like_a_call_is_not_held_back(call_format):
    text = 'Use <tool_call> or {"name": "Ann"} or [1].'
    assert ReplyParser(CallReader({"note": {}}, call_format)).push(text).text == text


FRAGMENTS = [*sorted(TAGS), " ", "\n", "\n" * 21, "a", "<", "[", "{", "}", '"', ";", "<function=note>", "</parameter>"]
WHOLE_CALLS = [each.write([{"name": "note", "arguments": {"text": "a"}}]) for each in CALL_FORMATS]
PIECES = (
    st.sampled_from(FRAGMENTS)
    | st.sampled_from(WHOLE_CALLS)
    | st.builds(lambda call, cut: call[:cut], st.sampled_from(WHOLE_CALLS), st.integers(1, 70))
)


@settings(max_examples=250)
@given(
    st.lists(PIECES, max_size=8).map("".join),
    st.sampled_from(CALL_FORMATS),
    st.sampled_from(["", "<think>", "[THINK]", "So"]),
    st.data(),
)
def test_a_reply_parses_the_same_however_it_is_split(text, call_format, reply_start, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    whole = parse([text], call_format=call_format, reply_start=reply_start)
    assert parse(pieces, call_format=call_format, reply_start=reply_start) == whole
    assert parse(text, call_format=call_format, reply_start=reply_start) == whole
    if not whole.tool_calls and not any(word in (text + reply_start).lower() for word in ("think", "thought")):
        assert whole.text == text
