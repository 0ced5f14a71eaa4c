import pytest

from specdec_core.errors import InvalidRequest
from specdec_core.text.chat import ChatTemplate
from tests import tiny

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
NATIVE_TOOLS = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
THINKING = "{{ messages[0].content }}{% if mode == 'on' %}<think>\n{% elif mode == 'off' %}<think></think>{% endif %}"


def template(source=tiny.CHAT_TEMPLATE):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = source
    return ChatTemplate(tokenizer)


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
