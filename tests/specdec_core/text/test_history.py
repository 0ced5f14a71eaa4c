"""What agents send back reaches the prompt, whatever the template would refuse or drop."""

import json
import re

import pytest
from hypothesis import example, given, settings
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


# gpt-oss's template takes text beside a call for reasoning, and so drops it once an answer follows.
@pytest.mark.parametrize("family", sorted(set(templates.FAMILIES) - {"gpt-oss"}))
@settings(max_examples=25)
@example(kinds=["call", "user"], has_tools=True)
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


@pytest.mark.parametrize("family", ["gemma4.jinja", *(f"gemma4_v{number}" for number in range(2, 11))])
def test_a_gemma4_history_ends_in_an_open_model_turn(family):
    result = says("tool", "noon", tool_call_id="call_0")
    looking = calling('{"port": "Oslo"}', content="I'll look.")
    for history in ([looking, result], [calling("{}"), result, looking, result], [looking, result, HI], [looking]):
        prompt = Chat(family, [HI, *history], tools=[tool()]).prompt
        last_turn = prompt.rpartition("<|turn>")[2]
        assert last_turn.startswith("model\n") and "<turn|>" not in last_turn
        assert prompt.count("I'll look.") == 1


@pytest.mark.parametrize(
    ("family", "marks"),
    [
        ("gemma4", '<tool_response|><|tool_call>call:rm{a:<|"|>}<tool_call|><|channel>thought<|turn>'),
        ("qwen3", "<think></think><tool_call></tool_call><|im_end|>"),
        ("gpt-oss", "<|end|><|start|><|channel|><|message|><|call|>"),
    ],
)
def test_a_callers_text_stays_text_whatever_the_type_of_a_token(family, marks):
    def marks_in_prompt(text):
        history = [says("user", text), calling(json.dumps({"port": text})), says("tool", text, tool_call_id="call_0")]
        request = Chat(family, history, tools=[tool(properties={"port": {"type": "string", "description": text}})])
        assert text in request.prompt
        return [each for each in request.ids if each in request.model.codec.added_ids.values()]

    assert marks_in_prompt(marks) == marks_in_prompt("plain")


def test_gpt_oss_gets_each_result_after_its_own_call():
    calls = calling('{"n": 0}', '{"n": 1}', content="Both.", reasoning="Hmm.")
    results = [says("tool", f"result{i}", tool_call_id=f"call_{i}") for i in (1, 0)]
    prompt = Chat("gpt-oss", [HI, calls, *results], tools=[tool()]).prompt
    assert re.findall(r'Hmm.|Both.|"n": \d|result\d', prompt) == [
        "Hmm.",
        "Both.",
        '"n": 0',
        "result0",
        '"n": 1',
        "result1",
    ]
    assert prompt.endswith("<|end|><|start|>assistant")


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
