import itertools
import json
import threading
from types import SimpleNamespace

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


def test_callers_share_no_compiled_grammar(compiler):
    assert compiler.submit('start: "a"', "Ann") is compiler.submit('start: "a"', "Ann")
    assert compiler.submit('start: "a"', "Ann") is not compiler.submit('start: "a"', "Bob")


def test_a_grammar_whose_masks_are_slow_ends_its_own_sequence(compiler, monkeypatch):
    slow, quick = compiler.compile("start: /a+/"), compiler.compile("start: /a+/")
    guesses = TOKENIZER.encode("a") * 9
    with monkeypatch.context() as patch:
        clock = itertools.count(step=0.4)
        patch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: next(clock)))
        assert slow.allowed(guesses, 10).all(axis=1).tolist() == [False] * 3 + [True] * 7
    with pytest.raises(InvalidRequest, match="more than the limit of 50 ms"):
        slow.commit(guesses[:1])
    quick.allowed(guesses, 10)
    quick.commit(guesses)
