from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer

from specdec_core.errors import InvalidRequest
from specdec_core.text.codec import Codec
from specdec_core.text.grammar import GrammarBuilder, Tool
from specdec_core.text.tools.formats import TAGS, THINK
from tests import tiny

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
BAD_CALL = CALL.replace("1", '"one"')


def build_grammar(answer, tools, tag_ids, allows_many_calls=True, starts_in_reasoning=False, may_open_reasoning=False):
    builder = GrammarBuilder(tag_ids)
    if isinstance(answer, dict):
        builder.add_answer(SimpleNamespace(json_schema=answer, strict=True, whitespace_pattern=None))
    if tools:
        builder.add_calls(
            [Tool(*each) for each in tools.items()], allows_many=allows_many_calls, allows_text=answer == "text"
        )
    return builder.build(
        THINK if starts_in_reasoning or may_open_reasoning else None, is_reasoning_open=starts_in_reasoning
    )


@pytest.fixture(scope="module", params=["tags as text", "tags as tokens", "tags as special tokens"])
def allows(request):
    tokenizer = tiny.byte_tokenizer()
    if "tokens" in request.param:
        tokenizer.add_tokens(list(TAGS), special_tokens="special" in request.param)
    codec = Codec(tokenizer.backend_tokenizer)
    vocabulary = LLTokenizer(codec.tokenizer.to_str(), eos_token=tiny.EOS)

    def allows(text, answer=None, tools=None, **options):
        grammar = build_grammar(answer=answer, tools=tools or {}, tag_ids=codec.tag_ids, **options)
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        ids = codec.encode(text, add_special_tokens=False)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    return allows


def test_an_answer_matches_its_schema_with_bounded_white_space(allows):
    assert allows('{\n  "a": 1\n}', SCHEMA)
    assert not allows('{"a": "1"}', SCHEMA)
    assert not allows('```json\n{"a": 1}', SCHEMA)
    assert not allows("{" + " " * 50 + '"a": 1}', SCHEMA | {"x-guidance": {"whitespace_pattern": " +"}})


def test_a_required_call(allows):
    assert allows(f"{CALL}\n{CALL}", tools={"f": SCHEMA, "g": {}})
    assert not allows(f"{CALL}\n{CALL}", tools={"f": SCHEMA}, allows_many_calls=False)
    for text in ("", f"Well. {CALL}", BAD_CALL, CALL.replace('"f"', '"g"')):
        assert not allows(text, tools={"f": SCHEMA})


def test_an_optional_call_is_held_to_its_schema_once_opened(allows):
    for text in ("No need < this.", CALL, f"Well.\n{CALL}"):
        assert allows(text, "text", {"f": SCHEMA})
    assert not allows(f"Well.\n{BAD_CALL}", "text", {"f": SCHEMA})
    assert not allows(f"{CALL}\n{CALL}", "text", {"f": SCHEMA}, allows_many_calls=False)


def test_a_call_or_a_structured_answer(allows):
    assert allows(CALL, SCHEMA, {"f": SCHEMA})
    assert allows('{"a": 1}', SCHEMA, {"f": SCHEMA})


def test_reasoning_is_free_and_the_answer_after_it_is_not(allows):
    assert allows('Hmm.\n</think>\n\n{"a": 1}', SCHEMA, starts_in_reasoning=True)
    assert not allows("Hmm.\n</think>\n\nOne.", SCHEMA, starts_in_reasoning=True)
    assert allows('<think>Hmm.</think>{"a": 1}', SCHEMA, may_open_reasoning=True)
    assert allows('{"a": 1}', SCHEMA, may_open_reasoning=True)
    assert allows(f"<think>Hmm.</think>\n\n{CALL}", "text", {"f": SCHEMA}, may_open_reasoning=True)
    assert not allows('<think>Hmm.</think>{"a": 1}', SCHEMA)


@pytest.mark.parametrize(
    "schema", [{"type": "nope"}, {"$ref": "#/missing"}, {"type": "array", "uniqueItems": True}, {"properties": 3}]
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(InvalidRequest, match="response_format: this JSON schema cannot be enforced"):
        build_grammar(answer=schema, tools={}, tag_ids={})
