"""Finding out what a chat template takes and shows, by rendering short conversations and looking for their words."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from specdec_core.text.history import Abilities, Turn, fit
from specdec_core.text.tools.formats import CALL_FORMATS, THINK, CallFormat, ReasoningFormat

Render = Callable[[Sequence[Turn], Sequence[Any]], str]  # turns and tools to a prompt, which is empty if refused

_WORD = re.compile(r"probe\d+")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "offered", "description": "A tool.", "parameters": _PARAMETERS}}]


def find_abilities(
    render: Render, reasoning_format: ReasoningFormat | None, *, offers_tools: bool, has_calls: bool
) -> Abilities:
    """Templates take other paths when there are tools, or calls in the history."""
    tools = _TOOLS if offers_tools else []

    def shows(*turns: Turn, in_any_order: bool = False) -> bool:
        sent, shown = _WORD.findall(repr(turns)), [*dict.fromkeys(_WORD.findall(render(turns, tools)))]
        return set(shown) == set(sent) and (in_any_order or shown == sorted(sent))

    parts = {"role": "user", "content": [{"type": "text", "text": "probe1"}]}
    if not shows(_turn("user", 1)) and shows(parts):
        return Abilities(needs_parts=True, reasoning_format=reasoning_format or THINK)

    can = Abilities(reasoning_format=reasoning_format or THINK)
    if call_format := _find_call_format(render):
        can = replace(
            can,
            call_format=call_format,
            tools=True,
            calls=shows(_turn("user", 1), _calling(2), _result()),
            many_calls=shows(_turn("user", 1), _calling(2, 3), _result(), _result()),
            text_with_calls=shows(_turn("user", 1), _calling(3) | {"content": "probe2"}, _result(), in_any_order=True),
            results=shows(_turn("user", 1), _calling(), _result(2)),
            stray_results=shows(_turn("user", 1), _result(2)),
        )

    thought = {"reasoning_content": "probe2"}
    loop = [_turn("user", 1), _calling() | thought, _result()]
    can = replace(can, reasoning=shows(*loop) or shows(_turn("user", 1), _turn("assistant", 3) | thought))
    if can.reasoning:
        first, loop = render(loop[:1], tools), [loop[0], _calling(), loop[2]]
        trials = (replace(can, needs_blank_reasoning=needs) for needs in (False, True))
        can = next((each for each in trials if render(fit(loop, [], each), tools).startswith(first)), can)

    history = [_turn("user", 2), _calling(), _result()] if offers_tools or has_calls else [_turn("user", 2)]
    system = shows(_turn("system", 1), *fit(history, [], can), in_any_order=True)
    roles: tuple[str, ...] = ("system", "system", "user", "assistant", "system", "user")
    later_system = system and shows(*(_turn(role, i) for i, role in enumerate(roles)))
    roles = ("user", "user", "assistant", "assistant", "user")
    any_order = shows(*(_turn(role, i) for i, role in enumerate(roles)))
    return replace(can, system=system, later_system=later_system, any_order=any_order)


def _find_call_format(render: Render) -> CallFormat | None:
    """That in which the template writes a call. If it writes none, that whose tag it tells the model to use."""
    if "offered" not in (offer := render([_turn("user", 1)], _TOOLS)):
        return None
    text = _squeezed(render([_turn("user", 1), _calling(2), _result()], _TOOLS))
    if "probe2" not in text:
        return next((each for each in CALL_FORMATS if each.opening and each.opening in offer), None)
    for each in CALL_FORMATS:
        before, _, after = _squeezed(each.around_arguments("probe2")[0]).partition("probe2")
        start = f"{each.opening}{'[' * each.is_list}{before}probe2"
        if re.search(rf"{re.escape(start)}(\[CALL_ID\]\w*)?{re.escape(after)}", text):
            return each
    return None


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _turn(role: str, number: int) -> Turn:
    return {"role": role, "content": f"probe{number}"}


def _calling(*numbers: int) -> Turn:
    names = [f"probe{number}" for number in numbers] or ["offered"]
    functions = [{"name": name, "arguments": {"key": "value"}} for name in names]
    calls = [{"id": "call00001", "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int | None = None) -> Turn:
    return {"role": "tool", "tool_call_id": "call00001", "content": "done" if number is None else f"probe{number}"}
