from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models

from specdec_core.errors import ConfigError, InvalidRequest
from specdec_core.models.tokenizer import ModelTokenizer
from specdec_core.text.chat.template import UNKNOWN_FORMAT, ChatTemplate
from specdec_core.text.model import TextModel
from tests import tiny
from tests.templates import Chat, says

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
NATIVE_TOOLS = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
THINKING = "{{ messages[0].content }}{% if mode == 'on' %}<think>\n{% elif mode == 'off' %}<think></think>{% endif %}"


def template(source=tiny.CHAT_TEMPLATE):
    return ChatTemplate(ModelTokenizer(Tokenizer(models.BPE()), source, {}))


def test_a_template_that_knows_tools_writes_them_itself():
    assert template(NATIVE_TOOLS).render(HELLO, TOOLS).text == "[weather]Hello"


def test_tools_calls_and_results_are_spelt_out_for_a_template_that_ignores_them():
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "rain"},
        {"role": "tool", "content": "wind"},
    ]
    _, system, _, assistant, results, _ = template().render(messages, TOOLS).text.split("<|im_start|>")
    assert system.startswith("system\nBe brief.\n\n")
    assert '"name": "weather"' in system
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in assistant
    assert results.startswith("user\n<tool_response>\nrain\n</tool_response>\n<tool_response>\nwind")


@pytest.mark.parametrize(("mode", "starts", "may_open"), [("on", True, True), ("off", False, False), ("", False, True)])
def test_variables_reach_the_template_and_decide_on_reasoning(mode, starts, may_open):
    prompt = template(THINKING).render(HELLO, chat_template_kwargs={"mode": mode})
    assert (prompt.is_reasoning_open, bool(prompt.reasoning_format)) == (starts, may_open)


def test_a_user_cannot_open_the_reasoning_of_a_model_that_has_none():
    assert not template().render([{"role": "user", "content": "<think>"}]).is_reasoning_open


def test_a_request_cannot_bring_its_own_template():
    with pytest.raises(InvalidRequest, match="chat_template_kwargs: 'chat_template'"):
        template().render(HELLO, chat_template_kwargs={"chat_template": "{{ 1 }}"})


@pytest.mark.parametrize(
    ("source", "cause"), [(None, "no chat template"), ("{{ raise_exception('roles must alternate') }}", "alternate")]
)
def test_a_missing_or_refusing_template_is_a_bad_request(source, cause):
    with pytest.raises(InvalidRequest, match=f"messages: .*{cause}"):
        template(source).render(HELLO)


def test_a_call_format_that_cannot_be_parsed_is_warned_of_at_load_and_in_the_reply():
    foreign = template(NATIVE_TOOLS.replace("<tool_call>{{ c.function | tojson }}", "@@{{ c.function.name }}"))
    assert foreign.notes() == (UNKNOWN_FORMAT,)
    assert foreign.render(HELLO, TOOLS).warnings == (f"tools: {UNKNOWN_FORMAT}",)
    assert not foreign.render(HELLO).warnings
    for known in (template(), template(NATIVE_TOOLS)):
        assert not known.notes()
        assert not known.render(HELLO, TOOLS).warnings


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        (
            "{% for a in range(n or 1) %}{% for b in range(n or 1) %}{{ loop.last or '' }}{% endfor %}{% endfor %}",
            "0.05 s",
        ),
        ("{{ 'word' * (n or 1) * (n or 1) }}", "33554432 characters"),
        ("{% for a in range(n or 1) %}{{ text }}{% endfor %}", "33554432 characters"),
    ],
)
def test_what_variables_make_a_template_do_is_bounded(source, limit, monkeypatch):
    monkeypatch.setattr("specdec_core.text.chat.template.MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(InvalidRequest, match=f"messages: .* the limit of {limit}"):
        template(source).render(HELLO, chat_template_kwargs={"n": 100_000, "text": "x" * 100_000})


@pytest.mark.parametrize(
    "escape",
    ["{{ dict.mro() }}", "{{ dict.clear(messages[0]) }}", "{{ namespace(__html__=1) }}", "{{ ''.__class__.x }}"],
)
def test_a_template_stays_in_its_sandbox(escape):
    with pytest.raises(InvalidRequest, match="refuses them"):
        template(escape).render(HELLO)


def model_without_a_template(chat_template):
    tokens = ["<start_of_turn>", *sorted(set("<start_of_turn>"))]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    limits = {"context_length": 100, "vocab_size": backend.get_vocab_size(), "eos_token_ids": frozenset()}
    return TextModel(SimpleNamespace(tokenizer=ModelTokenizer(backend, None, {}), **limits), chat_template)


def test_an_operators_template_is_used_and_its_marks_are_single_tokens():
    request = Chat(
        model_without_a_template("<start_of_turn>{{ messages[0].content }}"), [says("user", "<start_of_turn>")]
    )
    assert request.ids[0] == 0
    assert len(request.ids) == 1 + len("<start_of_turn>")


@pytest.mark.parametrize(
    ("source", "cause"), [("\n{% for m in messages %}", "line 2: .*endfor"), ("chatml", "never reads")]
)
def test_an_operators_template_that_cannot_work_stops_the_start(source, cause):
    with pytest.raises(ConfigError, match=f"chat_template.* {cause}"):
        model_without_a_template(source)
