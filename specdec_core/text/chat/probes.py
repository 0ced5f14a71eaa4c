"""Finding out what a chat template takes and shows, by rendering short conversations and looking for their words."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from specdec_core.text.chat.history import TemplateSupport, adapt
from specdec_core.text.chat.messages import ChatTurn
from specdec_core.text.tools import harmony
from specdec_core.text.tools.formats import CALL_FORMATS, THINK, CallFormat, ReasoningFormat

Render = Callable[[Sequence[ChatTurn], Sequence[Any]], str]  # turns and tools to a prompt, which is empty if refused

_WORD = re.compile(r"probe\d+")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "offered", "description": "A tool.", "parameters": _PARAMETERS}}]


def probe_template(
    render: Render,
    reasoning_format: ReasoningFormat | None,
    added_tokens: Collection[str],
    *,
    offers_tools: bool,
    has_calls: bool,
) -> TemplateSupport:
    """Templates take other paths when there are tools, or calls in the history, so each case is probed apart."""
    tools = _TOOLS if offers_tools else []

    def shows(*turns: ChatTurn, in_any_order: bool = False) -> bool:
        sent, shown = _WORD.findall(repr(turns)), [*dict.fromkeys(_WORD.findall(render(turns, tools)))]
        return set(shown) == set(sent) and (in_any_order or shown == sorted(sent))

    user = _turn("user", 1)
    support = TemplateSupport(reasoning_format=reasoning_format or THINK)
    if not shows(user) and shows({"role": "user", "content": [{"type": "text", "text": "probe1"}]}):
        return replace(support, needs_parts=True)

    support = _with_call_format(support, render, added_tokens)
    if support.tools:
        with_text = [user, _calling(3) | {"content": "probe2"}, _result(4)]
        support = replace(
            support,
            calls=shows(user, _calling(2), _result()),
            many_calls=shows(user, _calling(2, 3), _result(), _result()),
            text_with_calls=shows(*with_text, in_any_order=True),
            puts_text_after_results="probe2" in render(with_text, tools).partition("probe4")[2],
            results=shows(user, _calling(), _result(2)),
            orphan_results=shows(user, _result(2)),
        )

    reasoning = {"reasoning_content": "probe2"}
    if shows(user, _calling() | reasoning, _result()) or shows(user, _turn("assistant", 3) | reasoning):
        first, loop = render([user], tools), [user, _calling(), _result()]
        support = replace(support, reasoning=True)
        trials = (replace(support, needs_blank_reasoning=needs) for needs in (False, True))
        support = next((each for each in trials if render(adapt(loop, [], each), tools).startswith(first)), support)

    history = [_turn("user", 2), _calling(), _result()] if offers_tools or has_calls else [_turn("user", 2)]
    system = shows(_turn("system", 1), *adapt(history, [], support), in_any_order=True)
    roles: tuple[str, ...] = ("system", "system", "user", "assistant", "system", "user")
    later_system = system and shows(*(_turn(role, i) for i, role in enumerate(roles)))
    roles = ("user", "user", "assistant", "assistant", "user")
    any_order = shows(*(_turn(role, i) for i, role in enumerate(roles)))
    return replace(support, system=system, later_system=later_system, any_order=any_order)


def _with_call_format(support: TemplateSupport, render: Render, added_tokens: Collection[str]) -> TemplateSupport:
    """The template's own tools are used only if it shows them, and the format of its calls is known."""
    user = _turn("user", 1)
    history = render([user, _calling(2), _result()], _TOOLS)
    written = harmony.CALLS if support.reasoning_format is harmony.REASONING else _format_written_in(history)
    if "probe2" in history and not written:
        return replace(support, has_unknown_call_format=True)
    offer = render([user], _TOOLS)
    if in_system_turn := "offered" not in offer:
        offer = render([_turn("system", 0) | {"tools": "offered"}, user], [])
    if "offered" not in offer:
        return support
    # A template that writes no calls may tell the model which tags to use. Otherwise the vocabulary has them.
    tagged = [each for each in CALL_FORMATS if each.opening]
    named = (each for each in tagged if each.opening in offer and each.closing in offer)
    in_vocabulary = (each for each in tagged if {each.opening, each.closing or each.opening} <= set(added_tokens))
    if call_format := written or next(named, None) or next(in_vocabulary, None):
        return replace(support, call_format=call_format, tools=True, tools_in_system_turn=in_system_turn)
    return replace(support, has_unknown_call_format=True)


def _format_written_in(prompt: str) -> CallFormat | None:
    """Compares a call from its opening to its first key."""
    text = _without_spaces(prompt).replace("[CALL_ID]call00001", "")
    for each in CALL_FORMATS:
        head, name, rest = _without_spaces(each.write([_calling(2)["tool_calls"][0]["function"]])).partition("probe2")
        if head + name + rest[: rest.index("key") + len("key")] in text:
            return each
    return None


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _turn(role: str, number: int) -> ChatTurn:
    return {"role": role, "content": f"probe{number}"}


def _calling(*numbers: int) -> ChatTurn:
    names = [f"probe{number}" for number in numbers] or ["offered"]
    functions = [{"name": name, "arguments": {"key": "value"}} for name in names]
    calls = [{"id": "call00001", "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int | None = None) -> ChatTurn:
    return {"role": "tool", "tool_call_id": "call00001", "content": "done" if number is None else f"probe{number}"}
