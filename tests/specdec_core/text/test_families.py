"""Calls in each family's own format: read, enforced, and sent back."""

import json
import random

import jsonschema
import numpy as np
import pytest

from specdec_core.text.model import TextModel
from specdec_core.text.tools.calls import ToolCall
from tests import templates
from tests.templates import Chat, calling, says, tool

PORT = {"properties": {"days": {"type": "integer"}, "port": {"type": "string"}}, "required": ["port"]}
TOOLS = [tool(**PORT), tool("tide.table")]
ARGUMENTS = '{"days": 2, "port": "Å 7"}'
CALL = ToolCall("tide", ARGUMENTS)
OBJECT = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
TAGS = "<tool_call>\n<function=tide>\n<parameter=days>\n2\n</parameter>\n<parameter=port>\nÅ 7\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
LLAMA = f'{{"name": "tide", "parameters": {ARGUMENTS}}}'
MISTRAL = f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}"
GEMMA4 = '<|tool_call>call:tide{days:2,port:<|"|>Å 7<|"|>}<tool_call|>'
PYTHON = "tide(days=2, port='Å 7')"
WRITTEN = {  # one call, and two
    "qwen2.5": (HERMES, f"{HERMES}\n{HERMES}"),
    "qwen3": (HERMES, f"{HERMES}\n{HERMES}"),
    "smollm3": (HERMES, f"{HERMES}\n{HERMES}"),
    "gemma3": (HERMES, f"{HERMES}\n{HERMES}"),
    "gemma4": (GEMMA4, GEMMA4 * 2),
    "qwen3.5": (TAGS, f"{TAGS}\n{TAGS}"),
    "qwen3-coder": (TAGS, f"{TAGS}\n{TAGS}"),
    "qwen3-next": (HERMES, f"{HERMES}\n{HERMES}"),
    "lfm2.5": tuple(f"<|tool_call_start|>[{each}]<|tool_call_end|>" for each in (PYTHON, f"{PYTHON}, {PYTHON}")),
    "llama3.1": (LLAMA, f"{LLAMA}; {LLAMA}"),
    "llama3.2": (LLAMA, f"{LLAMA}; {LLAMA}"),
    "mistral": (MISTRAL, MISTRAL * 2),
    "nemo": (f"[TOOL_CALLS][{OBJECT}]", f"[TOOL_CALLS][{OBJECT}, {OBJECT}]"),
    "granite": (f"<|tool_call|>[{OBJECT}]", f"<|tool_call|>[{OBJECT}, {OBJECT}]"),
}
THOUGHTS = {
    "qwen3": "<think>\nHmm.\n</think>\n\n",
    "smollm3": "<think>\nHmm.\n</think>\n\n",
    "qwen3.5": "Hmm.\n</think>\n\n",
    "gemma4": "<|channel>thought\nHmm.\n<channel|>",
    "mistral": "[THINK]Hmm.[/THINK]",
}
every_family = pytest.mark.parametrize("family", WRITTEN)


def chat(family, **options):
    return Chat(family, **{"tools": TOOLS, "reasoning_effort": "none"} | options)


@every_family
@pytest.mark.parametrize("per_round", [1, 500])
def test_calls_are_read(family, per_round):
    one, two = WRITTEN[family]
    for text, expected in (
        (one, ("", [CALL])),
        (two, ("", [CALL] * 2)),
        (f"I'll look.\n{one}", ("I'll look.", [CALL])),
    ):
        reply = chat(family).reply(text, per_round)
        assert (reply.text, reply.tool_calls, reply.finish_reason) == (*expected, "tool_calls")


@every_family
def test_the_template_offers_the_tools_in_its_own_words(family):
    assert "About tide.table." in chat(family).prompt
    assert ("You can call these functions" in chat(family).prompt) == (family == "gemma3")


@every_family
def test_a_required_call_is_held_to_the_familys_format(family):
    one, two = WRITTEN[family]
    required = chat(family, tool_choice="required")
    assert required.allows(one)
    assert required.allows(two) == (not family.startswith("llama"))
    assert not chat(family, tool_choice="tide").allows(two)
    others = {each[0] for each in WRITTEN.values()} - {one}
    for text in ("", "No.", one.replace("2", "two"), one.replace("tide", "moon"), one.replace("port", "town"), *others):
        assert not required.allows(text), text


@every_family
def test_with_a_strict_tool_text_is_free_and_calls_are_not(family):
    free, one = chat(family, tools=[tool(strict=True, **PORT)]), WRITTEN[family][0]
    for text in ("No need.", '{"name": "Ann"}', "[1] <a>", one):
        assert free.allows(text), text
    for text in (one.replace("2", "two"), "So: " + one.replace("2", "two")):
        assert not free.allows(text), text


@every_family
def test_a_call_or_an_answer_that_has_a_schema(family):
    tools = [
        tool(
            **PORT
            | {"properties": PORT["properties"] | {"days": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}
        )
    ]
    either = chat(
        family,
        tools=tools,
        json_schema={"type": "object", "properties": {"name": {"const": "Ann"}}, "required": ["name"]},
    )
    assert either.allows('{"name": "Ann"}')
    assert either.allows(WRITTEN[family][0])
    assert not either.allows(WRITTEN[family][0].replace("2", "true"))
    assert not either.allows("Ann")


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "llama3.2", "mistral", "granite"])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(family):
    properties = {
        "word": {"type": "string", "maxLength": 4},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"anyOf": [{"enum": ["m", "1"]}, {"type": "null"}]},
        "size": {"type": "integer", "minimum": 1, "maximum": 99},
        "flag": {"type": "boolean"},
        "list": {"type": "array", "items": {"$ref": "#/$defs/bit"}, "maxItems": 2},
    }
    schema = {
        "properties": properties,
        "required": ["word", "size"],
        "additionalProperties": False,
        "$defs": {"bit": {"enum": [0, 1]}},
    }
    request = chat(family, tools=[tool(**schema)], tool_choice="tide")
    rng, start = random.Random(0), request.matcher()
    for _ in range(10):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_stopped():
            ids.append(int(rng.choice(np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0])))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        reply = request.reply(ids)
        assert (reply.text, len(reply.tool_calls)) == ("", 1)
        jsonschema.validate(json.loads(reply.tool_calls[0].arguments), schema)


@pytest.mark.parametrize("family", THOUGHTS)
def test_reasoning_comes_before_a_required_call(family):
    request, text = Chat(family, tools=TOOLS, tool_choice="required"), THOUGHTS[family] + WRITTEN[family][0]
    reply = request.reply(text)
    assert request.allows(text)
    assert (reply.reasoning, reply.text, reply.tool_calls) == ("Hmm.", "", [CALL])
    assert reply.num_reasoning_tokens == len(request.encode(THOUGHTS[family].rstrip()))


def loop(family, text, **options):
    """Play a tool loop, and check that each prompt starts with the one before and with the reply to it."""
    messages, held = [says("system", "Be brief."), says("user", "When is high tide?")], []
    for _ in range(3):
        request = Chat(family, messages, tools=TOOLS, **options)
        assert request.prompt.startswith(request.model.codec.decode(held))
        assert request.ids[: len(held)] == held
        reply, held = request.reply(text), request.ids + request.encode(text)
        messages.append(
            calling(*(call.arguments for call in reply.tool_calls), content=reply.text, reasoning=reply.reasoning)
        )
        messages += [says("tool", "At noon.", tool_call_id=call["id"]) for call in messages[-1]["tool_calls"]]
        messages.append(says("system", "Mind the time."))


@every_family
@pytest.mark.parametrize("num_calls", [1, 2])
def test_a_history_sent_back_extends_all_that_the_model_has_seen(family, num_calls):
    loop(family, WRITTEN[family][num_calls - 1], reasoning_effort="none")
    if family in THOUGHTS:
        loop(family, THOUGHTS[family] + WRITTEN[family][num_calls - 1])


@pytest.mark.parametrize(
    ("family", "text"), [("lfm2", WRITTEN["lfm2.5"][0]), ("phi4-mini", f"<|tool_call|>[{OBJECT}]<|/tool_call|>")]
)
def test_a_template_that_writes_no_calls_gets_the_format_that_its_vocabulary_has(family, text):
    request = chat(family, tool_choice="required")
    assert "About tide." in request.prompt and "You can call" not in request.prompt
    assert request.allows(text)
    assert request.reply(text).tool_calls == [CALL]


def test_a_qwen3_coder_call_without_its_opening_tag_is_a_call_and_is_enforced():
    text = "I'll look.\n" + TAGS.removeprefix("<tool_call>\n")
    for request in (chat("qwen3-coder"), strict := chat("qwen3-coder", tools=[tool(strict=True, **PORT)])):
        reply = request.reply(text)
        assert (reply.text, reply.tool_calls) == ("I'll look.", [CALL])
    assert strict.allows(text)
    assert not strict.allows(text.replace("2\n", "two\n"))


ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
HARMONY_CALL = f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>Noon.", ("Hmm.", "Noon.", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (ANALYSIS + HARMONY_CALL, ("Hmm.", "", [CALL])),
        (f" to=functions.tide<|channel|>commentary json<|message|>{ARGUMENTS}", ("", "", [CALL])),
        (f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}", ("", "Wait.", [CALL])),
        (HARMONY_CALL.replace("tide", "moon"), ("", ARGUMENTS, [])),
        (f"{ANALYSIS}<|channel|>fin", ("Hmm.", "", [])),
    ],
)
def test_gpt_oss_replies_are_read(text, expected):
    reply = Chat("gpt-oss", tools=TOOLS).reply(text)
    assert (reply.reasoning, reply.text, reply.tool_calls) == expected


def test_gpt_oss_is_held_to_calls_and_schemas_after_its_reasoning():
    final = "<|channel|>final<|message|>"
    required = Chat("gpt-oss", tools=TOOLS, tool_choice="required")
    assert required.allows(ANALYSIS + HARMONY_CALL) and required.allows(HARMONY_CALL)
    assert not required.allows(f"{ANALYSIS}{final}No.")
    strict = Chat("gpt-oss", tools=[tool(strict=True, **PORT)])
    assert strict.allows(f"{ANALYSIS}{final}No.") and strict.allows(HARMONY_CALL)
    assert not strict.allows(HARMONY_CALL.replace("2", "true"))
    shaped = Chat("gpt-oss", json_schema={"type": "integer"})
    assert shaped.allows(f"{ANALYSIS}{final}7")
    assert not shaped.allows(f"{ANALYSIS}{final}Seven")


def test_gpt_oss_gets_the_nearest_effort_that_it_knows():
    assert "Reasoning: high" in Chat("gpt-oss", reasoning_effort="max").prompt
    off = Chat("gpt-oss", reasoning_effort="none")
    assert "Reasoning: low" in off.prompt and off.prompt.endswith(ANALYSIS.replace("Hmm.", ""))
    assert off.reply("<|channel|>final<|message|>Yes.").text == "Yes."


@pytest.mark.slow
@pytest.mark.parametrize("family", templates.ON_THE_HUB)
def test_with_the_familys_own_tokenizer(family):
    model, text = TextModel(templates.checkpoint_of(family)), THOUGHTS.get(family, "") + WRITTEN[family][1]
    request = Chat(model, tools=TOOLS, tool_choice="required")
    assert request.allows(text)
    assert request.reply(text).tool_calls == [CALL] * 2
    loop(model, text)
    end = model.codec.decode(sorted(model.eos_token_ids)[:1])
    asked = Chat(model, [says("user", f"What does {end} mean?")])
    assert f"What does {end} mean?" in asked.prompt
    assert asked.ids.count(min(model.eos_token_ids)) == Chat(model).ids.count(min(model.eos_token_ids))
