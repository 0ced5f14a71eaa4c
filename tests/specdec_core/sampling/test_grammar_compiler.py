import json
import threading

import pytest
from llguidance import LLMatcher

from specdec_core.errors import InvalidRequest
from specdec_core.sampling import grammar
from specdec_core.sampling.grammar import GrammarCompiler
from tests import tiny

TOKENIZER = tiny.byte_tokenizer()


@pytest.fixture
def compiler():
    return GrammarCompiler(TOKENIZER, tiny.VOCAB_SIZE, [tiny.EOS])


def optional_properties(count):
    properties = {f"p{index}": {"type": "integer"} for index in range(count)}
    return LLMatcher.grammar_from_json_schema(
        {"type": "object", "properties": properties, "additionalProperties": False}
    )


def allowed(constrained):
    return constrained.allowed([], 1)[0].nonzero()[0].tolist()


def test_a_slow_grammar_is_compiled_once_and_holds_up_neither_another_nor_a_draft(compiler):
    slow, gate, compiled, compile_ = 'start: "ab"', threading.Event(), [], compiler._compile

    def gated(source):
        compiled.append(source)
        assert source != slow or gate.wait(60)
        return compile_(source)

    compiler._compile = gated
    drafts = [compiler.compile_later(slow) for _ in range(12)]
    assert not compiler.submit(slow).cancel()
    assert allowed(compiler.compile('start: "c"')) == TOKENIZER.encode("c")
    assert len(allowed(drafts[0])) == tiny.VOCAB_SIZE
    drafts[0].commit(TOKENIZER.encode("a"))
    gate.set()
    assert allowed(compiler.compile(slow)) == allowed(drafts[1]) == TOKENIZER.encode("a")
    assert allowed(drafts[0]) == TOKENIZER.encode("b")
    assert sorted(compiled) == [slow, 'start: "c"']


def test_the_cache_keeps_the_grammars_that_were_used_last(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_CACHED_GRAMMARS", 2)
    first, second, *_ = [compiler.submit(f'start: "{text}"') for text in "abac"]
    assert compiler.submit('start: "a"') is first
    assert compiler.submit('start: "b"') is not second


def test_a_draft_ignores_a_grammar_that_cannot_be_compiled(compiler):
    with pytest.raises(InvalidRequest):
        compiler.compile("start: (")
    assert len(allowed(compiler.compile_later("start: ("))) == tiny.VOCAB_SIZE


def test_600_optional_properties_work(compiler):
    constrained = compiler.compile(optional_properties(600))
    for token in TOKENIZER.encode(json.dumps({"p0": 1, "p1": 2, "p599": 3})):
        assert token in allowed(constrained) and len(allowed(constrained)) < 30
        constrained.commit([token])
    assert allowed(constrained) == [tiny.EOS]


def test_too_many_optional_properties_are_refused_at_once_with_the_reason(compiler):
    with pytest.raises(InvalidRequest, match="optional properties"):
        compiler.compile(optional_properties(1300))
