import pytest

from specdec_core.text.calls import CallReader, ToolCall
from specdec_core.text.reply import Parts, ReplyParser

WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
NOTE = '<tool_call>{"name": "note", "arguments": {"text": "a \\" and </tool_call>"}}</tool_call>'
CALLS = [ToolCall("weather", '{"city": "Zürich"}'), ToolCall("note", '{"text": "a \\" and </tool_call>"}')]


def parse(pieces, tools=("weather", "note"), **options):
    parser, whole = ReplyParser(CallReader({name: {} for name in tools}) if tools else None, **options), Parts()
    for parts in [*map(parser.push, pieces), parser.push("", is_last=True)]:
        whole = Parts(whole.reasoning + parts.reasoning, whole.text + parts.text, whole.tool_calls + parts.tool_calls)
    return whole


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{WEATHER}\n{NOTE}\n", Parts("", "", CALLS)),
        (f"Let me look.\n{WEATHER}", Parts("", "Let me look.", CALLS[:1])),
        (f"\n<think>\nNot {WEATHER} yet.\n</think>\n\n{NOTE}", Parts(f"Not {WEATHER} yet.", "", CALLS[1:])),
        ("<think>a < b</think>\n\nYes. ", Parts("a < b", "Yes. ")),
        ("<think>cut short </thi", Parts("cut short </thi")),
        ('<tool_call>[{"name": "note", "arguments": {}}]</tool_call>', Parts("", "", [ToolCall("note", "{}")])),
        (WEATHER.removesuffix("</tool_call>"), Parts("", "", CALLS[:1])),
        (f"<tool_call>{{oops}}</tool_call>\n{WEATHER}", Parts("", "<tool_call>{oops}</tool_call>", CALLS[:1])),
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
        "Use <think> tags</think>",
        'So \n<tool_call>{"name": "unknown"}</tool_call> there',
        '<tool_call>{"name": "note", "arguments": {"text": "cut sh',
        '<tool_call>{"name": "note", "arguments": {"n": NaN}}</tool_call>',
        '<tool_call>{"name": []}</tool_call><tool_call>[]</tool_call><tool_call>3</tool_call>',
    ],
)
def test_all_else_stays_text_unchanged(text):
    assert parse(text) == parse([text]) == Parts(text=text)


def test_a_call_is_text_when_there_are_no_tools():
    assert parse(WEATHER, tools=()) == Parts(text=WEATHER)


def test_reasoning_that_the_template_opened():
    assert parse("Hmm.\n</think>\n\nYes.", begun="<think>") == Parts("Hmm.", "Yes.")
