"""For every call format: the grammar allows valid arguments in any order and no invalid ones, and they stream whole."""

import functools
import itertools
import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from specdec_core.errors import InvalidRequest
from specdec_core.text.codec import Codec
from specdec_core.text.grammar import GrammarBuilder, Tool
from specdec_core.text.reply import ReplyParser
from specdec_core.text.tools import formats, harmony
from specdec_core.text.tools.calls import CallReader
from specdec_core.text.tools.parameter_tags import ParameterTags

FORMATS = {name: each for name, each in vars(formats).items() if isinstance(each, formats.CallFormat)}
FORMATS["HARMONY"] = harmony.CALLS
ONE_OF_EACH_NOTATION = ["HERMES", "QWEN3_5", "MINICPM5", "GEMMA4", "LFM2"]

TEXTS = [
    "",
    "a",
    "m",
    "12",
    "null",
    "True",
    "Å 7",
    'say "hi"\\',
    "it's",
    "a\nb\n",
    "<b>",
    "2026-02-28",
    '["a"]',
    "x y z",
]
SCALARS = [*TEXTS, 0, 1, -3, 12, 99, 2.5, True, False, None]
LEAVES = [
    *({"type": kind} for kind in ("string", "integer", "number", "boolean", "null")),
    *({"type": "string", **demand} for demand in ({"minLength": 5}, {"maxLength": 2}, {"format": "date"})),
    {"type": "string", "pattern": "^[0-9]+$|y", "maxLength": 6},
    {"type": "integer", "minimum": 1, "maximum": 12},
    {"type": ["string", "null"], "minLength": 3},
    {"enum": ["m", "12", 1, None, [1], {"a": True}]},
    {"const": "a"},
    {"allOf": [{"type": "number", "minimum": 1}, {"type": "integer", "minimum": -5}]},
    {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]},
    {"$ref": "#/$defs/tree"},
    {},
]
TREE = {"type": "object", "properties": {"a": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
KEYS = ["a", "ab", "b", "x1", "é"]


def random_schema(rng, depth):
    kind = rng.choice(["leaf"] * 4 + ["array", "tuple", "object", "anyOf", "allOf"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(LEAVES)
    if kind == "object":
        return random_object(rng, depth - 1)
    one, two = random_schema(rng, depth - 1), random_schema(rng, depth - 1)
    if kind == "array":
        return {"type": "array", "items": one, "minItems": rng.randint(0, 2), "maxItems": rng.randint(2, 3)}
    if kind == "tuple":
        return {"type": "array", "prefixItems": [one, two], "items": rng.choice([False, {"type": "null"}])}
    return {kind: [one, two]}


def random_object(rng, depth):
    names = rng.sample(KEYS, rng.randint(1, 4))
    schema = {"type": "object", "properties": {name: random_schema(rng, depth) for name in names}}
    schema["required"] = [name for name in names if rng.random() < 0.3]
    schema["additionalProperties"] = rng.choice([False, False, {"type": "integer"}])
    return schema | rng.choice([{}, {}, {"patternProperties": {"^x": {"type": ["null", "integer"]}}}])


def random_value(rng, schema):
    """Often valid, and otherwise nearly so."""
    if not isinstance(schema, dict) or rng.random() < 0.05:
        return rng.choice([*SCALARS, [], ["a"], {}, {"b": 1}])
    if options := schema.get("anyOf") or schema.get("allOf"):
        return random_value(rng, rng.choice(options))
    if "properties" in schema:
        names = [name for name in schema["properties"] if rng.random() < 0.8] + rng.sample(KEYS, rng.random() < 0.2)
        return {name: random_value(rng, schema["properties"].get(name)) for name in rng.sample(names, len(names))}
    if "prefixItems" in schema:
        return [random_value(rng, each) for each in [*schema["prefixItems"], {"type": "null"}][: rng.randint(0, 3)]]
    if "items" in schema:
        return [random_value(rng, schema["items"]) for _ in range(rng.randint(0, 3))]
    candidates = [*SCALARS, [1], {"a": True}, {"a": {}}]
    return rng.choice([each for each in candidates if is_valid(each, schema | {"$defs": {"tree": TREE}})] or candidates)


def is_valid(value, schema):
    validator = jsonschema.Draft202012Validator
    return validator(schema, format_checker=jsonschema.FormatChecker(["date"])).is_valid(value)


@functools.cache
def vocabulary(tags_are_tokens):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", *(sorted(formats.TAGS | harmony.TAGS) if tags_are_tokens else [])])
    return Codec(tokenizer), LLTokenizer(tokenizer.to_str(), eos_token=len(letters))


class RequiredCall:
    """The grammar and the parser for one call to one strict tool."""

    def __init__(self, name, schema, tags_are_tokens=True):
        self.format, self.schema = FORMATS[name], schema
        self.codec, self._vocabulary = vocabulary(tags_are_tokens)
        builder = GrammarBuilder(self.codec.tag_ids)
        builder.add_calls([Tool("f", schema, is_strict=True)], self.format, allows_many=False)
        self._start = LLMatcher(self._vocabulary, builder.build(), log_level=0)
        assert not self._start.is_error(), self._start.get_error()

    def write(self, arguments):
        return self.format.write([{"name": "f", "arguments": arguments}])

    def allows(self, text):
        matcher, ids = self._start.deep_copy(), self.codec.encode(text, add_special_tokens=False)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def random_text(self, rng):
        """A walk through the grammar that favours punctuation and tags, so that it ends. None if it does not."""
        matcher, ids = self._start.deep_copy(), []
        favoured = set(self.codec.encode("\"'}])>,\n<1n", add_special_tokens=False)) | set(self.codec.tag_ids.values())
        closings = [self.codec.encode(each, add_special_tokens=False) for each in ENDS_OF_STRINGS]
        while not matcher.is_stopped() and len(ids) < 300:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
            steps = [[rng.choice([each for each in allowed if each in favoured or rng.random() < 0.03] or allowed)]]
            if len(allowed) > 100:
                steps += [each for each in closings if matcher.validate_tokens(each) == len(each)][:1]
            step = rng.choice(steps)
            assert matcher.consume_tokens(step), matcher.get_error()
            ids += step
        assert not matcher.is_error(), matcher.get_error()
        return self.codec.decode(ids).removesuffix("<eos>") if matcher.is_stopped() else None

    def read(self, text, rng, is_constrained=True):
        """The arguments, from text that comes in random pieces. The deltas have to join to them."""
        reader = CallReader({"f": self.schema}, self.format, is_constrained=is_constrained)
        parser = ReplyParser(reader, harmony.START if self.format is harmony.CALLS else "")
        cuts = sorted(rng.choices(range(len(text)), k=rng.choice([0, 5, len(text)])))
        parts = [parser.push(text[start:end]) for start, end in itertools.pairwise([0, *cuts, len(text)])]
        parts.append(parser.push("", is_last=True))
        assert "".join(each.text for each in parts) == "", text
        (call,) = (call for each in parts for call in each.tool_calls)
        first, *later = (delta for each in parts for delta in each.call_deltas)
        assert (first.id, first.name) == (call.id, "f")
        assert all((each.index, each.id, each.name) == (0, None, None) for each in later)
        assert "".join(each.arguments for each in [first, *later]) == call.arguments
        return json.loads(call.arguments)


ENDS_OF_STRINGS = ["\n</parameter>", "]]>", "</param>", "</arg_value>", '<|"|>']


@pytest.mark.parametrize("name", FORMATS)
def test_valid_arguments_pass_in_any_order_and_no_invalid_ones_do(name):
    rng, num_valid, num_walks = random.Random(name), 0, 0
    has_untyped_text = isinstance(FORMATS[name].notation, ParameterTags)
    num_schemas = 12 if name in ONE_OF_EACH_NOTATION else 4  # the others differ only in what surrounds the arguments
    for number in range(num_schemas):
        schema = random_object(rng, 2) | {"$defs": {"tree": TREE}}
        try:
            call = RequiredCall(name, schema, tags_are_tokens=number % 3 > 0)
        except InvalidRequest as error:
            assert "nsatisfiable" in str(error) or "satisfy" in str(error), schema
            continue
        for arguments in (random_value(rng, schema) for _ in range(8)):
            if not isinstance(arguments, dict):
                continue
            text = call.write(arguments)
            if is_valid(arguments, schema):
                num_valid += 1
                assert call.allows(text) or starts_like_a_container(arguments, has_untyped_text), (text, schema)
            if call.allows(text):
                read = call.read(text, rng)
                assert is_valid(read, schema), (text, schema)
                assert read == call.read(text, rng, is_constrained=False)
                assert read.keys() == arguments.keys() if has_untyped_text else read == arguments
        if text := call.random_text(rng):
            num_walks += 1
            assert is_valid(call.read(text, rng), schema), (text, schema)
    assert num_valid >= num_schemas and num_walks >= num_schemas // 4


def starts_like_a_container(arguments, has_untyped_text):
    """Between tags, a constrained string that could also be a list may not start like one."""
    return has_untyped_text and '["a"]' in arguments.values()


@pytest.mark.parametrize("name", FORMATS)
def test_every_order_of_every_choice_of_arguments(name):
    values = {"path": "a.py", "start": 10, "count": 5}
    properties = {"path": {"type": "string"}, "start": {"type": "integer"}, "count": {"type": "integer"}}
    call = RequiredCall(name, {"properties": properties, "required": ["path"]})
    for names in itertools.chain.from_iterable(itertools.permutations(values, size) for size in range(4)):
        arguments = {name: values[name] for name in names}
        assert call.allows(call.write(arguments)) == ("path" in names)
        assert call.read(call.write(arguments), random.Random(0)) == arguments
    assert not call.allows(call.write(values | {"twice": 1}).replace("twice", "count"))


@pytest.mark.parametrize("name", ["QWEN3_5", "MINICPM5", "GLM4"])
@pytest.mark.parametrize(("text", "value"), [('["a"]', '["a"]'), ("[1]", [1]), ("1", "1")])
def test_text_between_tags_is_another_type_only_where_that_is_valid(name, text, value):
    either = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}
    call = RequiredCall(name, {"properties": {"a": either}})
    assert call.read(call.write({"a": text}), random.Random(0)) == {"a": value}


@pytest.mark.parametrize("name", ONE_OF_EACH_NOTATION)
def test_more_properties_than_a_rule_has_bits(name):
    names = [f"p{i}" for i in range(70)]
    schema = {"properties": {each: {"type": "null"} for each in names}, "additionalProperties": False}
    optional, required = RequiredCall(name, schema), RequiredCall(name, schema | {"required": names})
    assert optional.allows(optional.write(dict.fromkeys(reversed(names))))
    assert required.allows(required.write(dict.fromkeys(names)))
    assert not any(required.allows(required.write(dict.fromkeys(names[:i] + names[i + 1 :]))) for i in (0, 30, 69))


@pytest.mark.parametrize("name", ONE_OF_EACH_NOTATION)
def test_the_size_of_a_map(name):
    call = RequiredCall(name, {"additionalProperties": {"type": "null"}, "minProperties": 1, "maxProperties": 2})
    assert [call.allows(call.write(dict.fromkeys("abc"[:size]))) for size in range(4)] == [False, True, True, False]


def test_a_gemma4_string_cannot_be_ended_by_spelling_its_quote():
    call = RequiredCall("GEMMA4", {"properties": {"a": {"type": "string", "minLength": 1}}})
    matcher = call._start.deep_copy()
    assert matcher.consume_tokens(call.codec.encode('<|tool_call>call:f{a:<|"|>x<|"|', add_special_tokens=False))
    assert not matcher.try_consume_tokens(call.codec.encode(">", add_special_tokens=False))


@pytest.mark.parametrize(
    ("name", "schema", "named"),
    [
        ("GEMMA4", {"properties": {"a": {"type": "string", "format": "ipv4"}}}, "format ipv4 at /properties/a"),
        ("GEMMA4", {"properties": {"a:b": {}}}, "the name 'a:b'"),
        ("HERMES", {"minProperties": 2}, "minProperties at /"),
        (
            "HERMES",
            {"properties": {"a": {"$ref": "#n"}}, "$defs": {"n": {"$anchor": "n", "type": "null"}}},
            r"\$ref #n",
        ),
        (
            "QWEN3_5",
            {"anyOf": [{"properties": {"a": {"type": kind}}} for kind in ("string", "integer")]},
            "a type that depends on the other arguments at /properties/a",
        ),
    ],
)
def test_what_a_format_cannot_enforce_is_refused_by_name(name, schema, named):
    with pytest.raises(InvalidRequest, match=rf"^tools\.f\.parameters: .*{named}"):
        RequiredCall(name, schema)
