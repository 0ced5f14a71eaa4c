"""Schemas as pydantic and zod write them: all that can be enforced is, and the rest is named."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, TypeAdapter

from specdec_core.errors import InvalidRequest
from specdec_core.text import grammar
from specdec_core.text.tools import schemas
from tests.templates import Chat, tool


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    age: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    age: int


def schema_of(kind):
    return kind if isinstance(kind, dict) else TypeAdapter(kind).json_schema()


UUID = "123e4567-e89b-42d3-a456-426614174000"
SET = schema_of(set[int])
EMAIL = {"type": "string", "pattern": r"^(?!\.)(?!.*(\.\.|[)]))[a-z.]+@[a-z]+$"}
CASES = [  # a type, a valid value, an invalid one, and what is not enforced
    (set[int], [1, 2], ["a"], "uniqueItems at /"),
    (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}, None),
    (dict[Annotated[str, Field(pattern="^x")], int], {"xy": 1}, {"xy": "1"}, None),
    (
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        {"a": None},
        {"a": 1},
        None,
    ),
    (UUID4, UUID, UUID.replace("-4", "-1"), None),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "age": 1}, {"age": 1}, None),
    (EMAIL, "a.b@c", "a b", "the look-around of the pattern at /"),
    ({"type": "string", "pattern": r"(a)\1", "maxLength": 2}, "aa", "aaa", "pattern at /"),
    ({"type": "array", "items": {"type": "STRING", "format": "path"}}, ["a"], [1], "format path at /items"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a", "oneOf"),
    (
        {"type": "object", "properties": {"not": {"type": "integer", "not": {"const": 1}}}},
        {"not": 2},
        {"not": "a"},
        "not at /properties/not",
    ),
]


@pytest.mark.parametrize(("kind", "valid", "invalid", "unenforced"), CASES)
def test_an_answers_schema(kind, valid, invalid, unenforced):
    request = Chat("tiny", json_schema=schema_of(kind))
    assert request.allows(json.dumps(valid))
    assert not request.allows(json.dumps(invalid))
    if unenforced:
        (warning,) = request.reply("").warnings
        assert warning.startswith(f"response_format: not enforced: {unenforced}")
        with pytest.raises(InvalidRequest, match=f"response_format: .*{unenforced}"):
            Chat("tiny", json_schema=schema_of(kind), strict=True)
    else:
        assert not Chat("tiny", json_schema=schema_of(kind), strict=True).reply("").warnings


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_only_a_strict_tool_is_refused_and_only_for_its_own_schema(family):
    loose, sound = tool("loose", properties={"ids": SET}), tool("sound", strict=True)
    (warning,) = Chat(family, tools=[loose, sound], tool_choice="required").job.warnings
    assert warning == "tools.loose.parameters: not enforced: uniqueItems at /properties/ids"
    strict = tool("loose", strict=True, properties={"ids": SET})
    assert not Chat(family, tools=[strict, sound], tool_choice="sound").job.warnings
    with pytest.raises(InvalidRequest, match=r"^tools\.loose\.parameters: .*uniqueItems"):
        Chat(family, tools=[strict, sound])


@pytest.mark.parametrize("faulty", [{"$ref": "#/$defs/lost"}, {"type": "int"}])
def test_one_faulty_parameter_of_a_tool_is_left_open(faulty):
    request = Chat("qwen3", tools=[tool(properties={"a": faulty, "b": {"type": "null"}})], tool_choice="required")
    call = '<tool_call>{"name": "tide", "arguments": {"a": [], "b": null}}</tool_call>'
    assert request.allows(call)
    assert not request.allows(call.replace("null", "1"))
    assert "not enforced: /properties/a" in request.job.warnings[0]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string"}, 'any "text"\n<parameter=b>', None),
        ({"type": "string", "format": "date"}, "2026-01-31", "2026-13-01"),
        ({"type": "string", "pattern": "b+"}, "abc", "ac"),
        ({"type": "string", "minLength": 2}, "ab", "a"),
        ({"type": ["boolean", "null"]}, "None", "1"),
        ({"type": "object", "required": ["x"]}, '{"x": 1}', "{}"),
    ],
)
def test_a_value_between_tags_is_held_to_its_schema(schema, valid, invalid):
    request = Chat(
        "qwen3.5", tools=[tool(strict=True, properties={"a": schema})], tool_choice="tide", reasoning_effort="none"
    )
    call = "<tool_call>\n<function=tide>\n<parameter=a>\n%s\n</parameter>\n</function>\n</tool_call>"
    assert request.allows(call % valid)
    assert invalid is None or not request.allows(call % invalid)


def test_too_many_optional_properties_are_refused_before_any_compiling(monkeypatch):
    monkeypatch.delattr(schemas, "check_rule")
    with pytest.raises(InvalidRequest, match="5000 optional properties, over the limit of 1200"):
        Chat("tiny", json_schema={"properties": {f"p{i}": {} for i in range(5000)}})


def test_a_schema_is_checked_once_for_all_choices_and_no_request_learns_from_another(monkeypatch):
    checked, check = [], schemas.check_rule
    monkeypatch.setattr(schemas, "check_rule", lambda rule: checked.append(rule) or check(rule))
    for num_requests in (1, 2):
        assert len(Chat("tiny", json_schema={"const": "a secret"}, n=12).job.sequences) == 12
        assert len(checked) == num_requests


def chain(length):
    definitions = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": definitions | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


RULES = "".join(f"a{i}: a{i + 1}\n" for i in range(10_000))


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"json_schema": chain(5000)}, "response_format"),
        ({"tools": [tool(required=[f"{i:x}" for i in range(30_000)])], "tool_choice": "tide"}, "tools.tide.parameters"),
        ({"grammar": f'start: a0\n{RULES}a10000: "a"'}, "structured_outputs.grammar"),
    ],
)
def test_what_would_overflow_llguidances_stack_is_refused(options, field):
    with pytest.raises(InvalidRequest, match=f"^{field}: cannot be enforced: compiling it passes a limit: .* of stack"):
        Chat("tiny", **options)


def test_a_large_schema_that_is_harmless_is_enforced():
    request = Chat("tiny", json_schema={"enum": [f"word{i}" for i in range(2000)]})
    assert request.allows('"word1999"')
    assert not request.allows('"word2000"')


def test_the_time_to_check_schemas_is_bounded(monkeypatch):
    monkeypatch.setattr(grammar, "MAX_CHECK_SECONDS", 0.01)
    properties = {f"p{i}": {"type": "array", "uniqueItems": True, "minItems": i} for i in range(1000)}
    with pytest.raises(InvalidRequest, match=r"^tools: .*limit of 0\.01 s"):
        Chat("tiny", tools=[tool(properties=properties)], tool_choice="required")


@pytest.mark.parametrize(
    ("options", "valid", "invalid"),
    [
        ({"choices": ["yes", 'n"ø/🦊']}, 'n"ø/🦊', "maybe"),
        ({"regex": r"\d{2}/[a-z]+"}, "12/ab", "1/a"),
        ({"grammar": 'root ::= "a" item+\nitem ::= [0-9]'}, "a12", "a"),
        ({"grammar": 'start: "a" answer+\nanswer: /[0-9]/'}, "a12", "a"),
        ({"json_schema": {"type": "array"}, "whitespace_pattern": " "}, "[1, 2]", "[1,\n2]"),
    ],
)
def test_other_forms_of_answer_follow_the_reasoning(options, valid, invalid):
    request = Chat("qwen3", **options)
    assert request.allows(valid)
    assert request.allows(f"<think>Hmm.</think>\n\n{valid}")
    assert not request.allows(invalid)
