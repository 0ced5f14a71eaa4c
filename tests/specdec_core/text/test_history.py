"""What agents send back reaches the prompt, whatever the template would refuse or drop."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdec_core.errors import InvalidRequest
from tests import templates, tiny
from tests.templates import Chat, calling, says, tool

HI = says("user", "Hi")


def message(kind, i):
    word = f"word{i:02}"
    if kind == "call":
        return calling(f'{{"port": "{word}"}}')
    if kind == "text and calls":
        return calling(f'{{"port": "{word}b"}}', f'{{"port": "{word}c', content=f"{word}a")
    return says(kind, word, tool_call_id="call_0")


KINDS = ["system", "developer", "user", "assistant", "tool", "call", "text and calls"]


@pytest.mark.parametrize("family", templates.FAMILIES)
@given(kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=7), has_tools=st.booleans())
def test_turns_in_any_order_are_all_shown(family, kinds, has_tools):
    messages = [message(kind, i) for i, kind in enumerate(kinds)]
    prompt = Chat(family, messages, tools=[tool()] * has_tools).prompt
    assert sorted(re.findall(r"word\d+[abc]?", prompt)) == sorted(re.findall(r"word\d+[abc]?", repr(messages)))
    assert ("About tide." in prompt) == has_tools


@pytest.mark.parametrize("family", sorted(set(templates.FAMILIES) - {"mistral-7b", "smolvlm"}))
def test_an_ordinary_conversation_is_rendered_as_transformers_does(family):
    messages = [says("system", "Be brief."), HI, says("assistant", "Hello."), says("user", "Bye")]
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = templates.source(family), "<|endoftext|>"
    assert Chat(family, messages).prompt == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize("family", templates.FAMILIES)
def test_a_later_system_turn_stays_in_its_place(family):
    messages = [
        says("system", "word0"),
        says("user", "word1"),
        says("assistant", "word2"),
        says("system", "word3"),
        says("user", "word4"),
    ]
    assert re.findall(r"word(\d)", Chat(family, messages, tools=[tool()]).prompt) == list("01234")


@pytest.mark.parametrize(
    "reply",
    [
        says("assistant", "Yes.", reasoning="Hmm."),
        says("assistant", "Yes.", reasoning_content="Hmm."),
        says(
            "assistant", [{"type": "thinking", "thinking": "Hmm.", "signature": "x"}, {"type": "text", "text": "Yes."}]
        ),
        says(
            "assistant",
            [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]},
                {"type": "output_text", "text": "Yes."},
            ],
        ),
        says(
            "assistant",
            [{"type": "redacted_thinking", "data": "x"}, {"type": "refusal", "refusal": "Yes."}],
            reasoning="Hmm.",
        ),
        says("assistant", "<think>\nHmm.\n</think>\n\nYes.", reasoning="Hmm."),
    ],
)
def test_reasoning_is_taken_in_every_shape(reply):
    assert "assistant\n<think>\nHmm.\n</think>\n\nYes.<|im_end|>" in Chat("smollm3", [HI, reply, HI]).prompt


def test_a_reply_sent_in_pieces_is_one_turn():
    pieces = [says("assistant", "", reasoning="Hmm."), says("assistant", "Wait."), calling("{}"), calling("{}")]
    whole = calling("{}", "{}", content="Wait.", reasoning="Hmm.")
    assert Chat("qwen3", [HI, *pieces], tools=[tool()]).prompt == Chat("qwen3", [HI, whole], tools=[tool()]).prompt


def test_results_follow_the_order_of_their_calls():
    results = [says("tool", f"result{i}", tool_call_id=f"call_{i}") for i in (1, 0)]
    assert re.findall(r"result(\d)", Chat("qwen3", [HI, calling("{}", "{}"), *results]).prompt) == ["0", "1"]


@pytest.mark.parametrize("arguments", ['{"port": "Os', "[1]", "[" * 5000, '{"a":' * 500 + "1" + "}" * 500], ids=len)
def test_arguments_that_are_no_object_are_kept_as_they_came(arguments):
    assert f"\n{arguments}\n</parameter>" in Chat("qwen3.5", [HI, calling(arguments)], tools=[tool()]).prompt


@pytest.mark.parametrize(
    ("bad", "field"), [(says("king", "x"), "role"), (says("user", [{"type": "image_url"}]), "content")]
)
def test_what_cannot_be_shown_is_refused(bad, field):
    with pytest.raises(InvalidRequest, match=rf"messages\[1\].{field}"):
        Chat("qwen3", [HI, bad])
