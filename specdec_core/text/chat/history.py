"""Rewriting a conversation so that the model's template takes it, and shows all of it.

Each rewrite looks only at a turn and those before it, so a longer history gives a prompt that extends the earlier one.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specdec_core.text.chat.messages import ChatTurn, merge_turns
from specdec_core.text.cpu_limit import check_cpu_time
from specdec_core.text.tools import harmony
from specdec_core.text.tools.formats import HERMES, THINK, CallFormat, ReasoningFormat

BLANK = " "  # a turn that only keeps the roles in order. Mistral's templates refuse an empty one
TOOL_INSTRUCTIONS = f"""You can call these functions, each described in JSON:
<tools>
%s
</tools>

To call one, write its name and its arguments as JSON between these tags:
{HERMES.write([{"name": "the_function", "arguments": {"the_parameter": "its value"}}])}"""

_TEXT_MARK = f"text{secrets.token_hex(12)}"  # around text that passes through a template inside a call's name
_MARKED_TEXT = re.compile(f"{_TEXT_MARK}(.*?){_TEXT_MARK}", re.DOTALL)


@dataclass(frozen=True, kw_only=True, slots=True)
class TemplateSupport:
    """What a template takes and shows. The defaults need the least of it."""

    call_format: CallFormat = HERMES
    reasoning_format: ReasoningFormat = THINK
    system: bool = False  # as the first turn
    later_system: bool = False  # anywhere else, and in its place
    any_order: bool = False  # of the user's and the assistant's turns
    tools: bool = False
    tools_in_system_turn: bool = False  # as JSON in a field of that turn, where Phi-4-mini looks for them
    has_unknown_call_format: bool = False  # so its own tools are not used
    calls: bool = False
    many_calls: bool = False  # in one turn
    text_with_calls: bool = False
    puts_text_after_results: bool = False  # as Gemma 4's does, which then ends the turn and opens no other
    results: bool = False
    orphan_results: bool = False  # those that follow no call
    reasoning: bool = False  # as a field. The template then decides which turns keep theirs
    needs_blank_reasoning: bool = False  # or it leaves out the empty tags that it wrote before that turn
    needs_parts: bool = False  # in place of a string


def adapt(turns: Sequence[ChatTurn], tools: Sequence[Mapping[str, Any]], support: TemplateSupport) -> list[ChatTurn]:
    """Rewrite the turns for a template. If it cannot show the tools, a system turn describes them."""
    if support.call_format is harmony.CALLS:
        turns = _with_one_call_per_turn(turns)
    adapted = [_adapt_reply(turn, support) if turn["role"] == "assistant" else turn for turn in turns]
    if support.call_format.id_chars:
        adapted = [_with_short_ids(turn, support.call_format.id_chars) for turn in adapted]
    if not (support.results and support.orphan_results):
        adapted = _with_results_as_user_turns(adapted, only_orphans=support.results)
    adapted = _adapt_system_turns(adapted, tools, support)
    first = next((i for i, turn in enumerate(adapted) if turn["role"] != "system"), 0)
    if tools and "tool_calls" in adapted[first]:  # Llama 3's template would drop the call, taking it for a user's turn
        adapted.insert(first, {"role": "user", "content": BLANK})
    has_no_user = all(turn["role"] != "user" for turn in adapted)
    if not support.any_order or (tools and has_no_user):  # many templates put the tools in a user's turn
        adapted = _alternating(adapted)
    if support.needs_parts:
        adapted = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in adapted]
    return adapted


def place_text_before_calls(prompt: str, support: TemplateSupport) -> str:
    """Move the text that `adapt` put into a call's name to where the model wrote it: before that call."""
    if not support.puts_text_after_results:
        return prompt
    head = support.call_format.opening + support.call_format.before_name
    first, *others = _MARKED_TEXT.split(prompt)
    pieces = [first]
    for text, following in zip(others[::2], others[1::2], strict=True):
        if pieces[-1].endswith(head):  # the name comes again in the result
            pieces[-1] = pieces[-1].removesuffix(head) + text + head
        pieces.append(following)
    return "".join(pieces)


def _adapt_reply(turn: ChatTurn, support: TemplateSupport) -> ChatTurn:
    """Move reasoning and calls that the template would drop into the content, as the model wrote them."""
    turn, tags = dict(turn), support.reasoning_format
    reasoning = "" if support.reasoning else turn.pop("reasoning_content", "")
    if support.needs_blank_reasoning and tags.closing not in turn["content"]:
        turn.setdefault("reasoning_content", tags.padding)
    calls = turn.get("tool_calls", ())
    shows_text = support.text_with_calls or not (reasoning or turn["content"])
    is_shown = support.calls and (support.many_calls or len(calls) == 1) and shows_text
    if calls and not is_shown:
        written = support.call_format.write([call["function"] for call in turn.pop("tool_calls")])
        turn["content"] = "\n".join(filter(None, (turn["content"], written)))
    if reasoning and not turn["content"].lstrip().startswith(tags.opening):
        turn["content"] = tags.start(reasoning) + tags.end + turn["content"]
    if support.puts_text_after_results and "tool_calls" in turn and turn["content"]:
        first, *others = turn["tool_calls"]
        name = _TEXT_MARK + turn["content"] + _TEXT_MARK + first["function"]["name"]
        turn |= {"content": "", "tool_calls": [first | {"function": first["function"] | {"name": name}}, *others]}
    return turn


def _with_one_call_per_turn(turns: Sequence[ChatTurn]) -> list[ChatTurn]:
    """Split turns for harmony, in which each result follows its own call, and text beside a call is reasoning."""
    adapted: list[ChatTurn] = []
    waiting: list[ChatTurn] = []  # the further calls of a turn, last first
    for turn in turns:
        if turn["role"] != "tool":
            adapted += reversed(waiting)
            waiting = []
        elif waiting and adapted[-1]["role"] == "tool":
            adapted.append(waiting.pop())
        if "tool_calls" in turn:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in turn["tool_calls"][::-1]]
            reasoning = "\n\n".join(filter(None, (turn.get("reasoning_content"), turn["content"])))
            turn = waiting.pop() | ({"reasoning_content": reasoning} if reasoning else {})
        adapted.append(turn)
    return adapted + waiting[::-1]


def _with_short_ids(turn: ChatTurn, num_chars: int) -> ChatTurn:
    def short(call_id: str) -> str:
        is_valid = len(call_id) == num_chars and call_id.isalnum()
        return call_id if is_valid else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:num_chars]

    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))}
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return turn


def _with_results_as_user_turns(turns: Sequence[ChatTurn], *, only_orphans: bool) -> list[ChatTurn]:
    adapted: list[ChatTurn] = []
    for previous, turn in zip([{}, *turns], turns, strict=False):
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        is_answer = bool(adapted) and ("tool_calls" in adapted[-1] or adapted[-1]["role"] == "tool")
        if turn["role"] != "tool" or (only_orphans and is_answer):
            adapted.append(turn)
        elif previous.get("role") == "tool":
            check_cpu_time()
            adapted[-1]["content"] += f"\n{result}"
        else:
            adapted.append({"role": "user", "content": result})
    return adapted


def _adapt_system_turns(
    turns: list[ChatTurn], tools: Sequence[Mapping[str, Any]], support: TemplateSupport
) -> list[ChatTurn]:
    num_leading = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    leading, rest = turns[:num_leading], turns[num_leading:]
    if tools and not support.tools:
        described = TOOL_INSTRUCTIONS % "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        leading.append({"role": "system", "content": described})
    if tools and support.tools_in_system_turn:
        content = "\n\n".join(turn["content"] for turn in leading)
        described = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        leading = [{"role": "system", "content": content, "tools": described}]
    if len(leading) > 1 and (tools or not support.later_system):
        leading = [{"role": "system", "content": "\n\n".join(turn["content"] for turn in leading)}]
    if not support.later_system:
        rest = _with_system_turns_as_text(rest)
    if leading and not support.system:
        first = {"role": "user", "content": leading[0]["content"]}
        return [merge_turns(first, rest[0]), *rest[1:]] if rest and rest[0]["role"] == "user" else [first, *rest]
    return leading + rest


def _with_system_turns_as_text(turns: Sequence[ChatTurn]) -> list[ChatTurn]:
    """Join each system turn to the turn before, even a tool result: after a new user turn, Qwen drops all reasoning."""
    adapted: list[ChatTurn] = []
    for turn in turns:
        if turn["role"] != "system":
            adapted.append(turn)
            continue
        note = {"role": "user", "content": f"<system>\n{turn['content']}\n</system>"}
        adapted.append(note if adapted[-1]["role"] == "assistant" else merge_turns(adapted.pop(), note))
    return adapted


def _alternating(turns: Sequence[ChatTurn]) -> list[ChatTurn]:
    """Make user and assistant alternate, the user first. As in Mistral's templates, calls and results do not count."""
    adapted: list[ChatTurn] = []
    next_role = "user"
    for turn in turns:
        role = turn["role"]
        if role not in ("user", "assistant") or "tool_calls" in turn:
            adapted.append(turn)
        elif role != next_role and adapted and adapted[-1]["role"] == role and "tool_calls" not in adapted[-1]:
            adapted.append(merge_turns(adapted.pop(), turn))
        else:
            if role != next_role:
                adapted.append({"role": next_role, "content": BLANK})
            adapted.append(turn | {"content": turn["content"] or BLANK})
            next_role = "assistant" if role == "user" else "user"
    if not any(turn["role"] == "user" for turn in adapted):
        adapted.insert(1 if adapted[0]["role"] == "system" else 0, {"role": "user", "content": BLANK})
    return adapted
