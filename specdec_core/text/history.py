"""A conversation as agents send it, rewritten to one that the model's template takes and shows in full.

Each rewrite looks only at a turn and those before it, so a longer history gives a prompt that extends the earlier one.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specdec_core.errors import InvalidRequest
from specdec_core.text.cpu_limit import check_cpu_time
from specdec_core.text.tools import harmony
from specdec_core.text.tools.formats import HERMES, THINK, CallFormat, ReasoningFormat

Turn = dict[str, Any]  # as transformers takes it: content is a string, and a call's arguments are an object

ROLES = ("system", "user", "assistant", "tool")
BLANK = " "  # a turn that only keeps the roles in order. Mistral's templates refuse an empty one
MAX_ARGUMENT_NESTING = 64  # templates recurse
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
    stray_results: bool = False  # those that follow no call
    reasoning: bool = False  # as a field. The template then decides which turns keep theirs
    needs_blank_reasoning: bool = False  # or it leaves out the empty tags that it wrote before that turn
    needs_parts: bool = False  # in place of a string


def read_messages(messages: Iterable[Mapping[str, Any]]) -> list[Turn]:
    """From OpenAI's shape. The pieces of one reply, which some clients send as several messages, become one turn."""
    turns: list[Turn] = []
    for i, message in enumerate(messages):
        turn = _read_message(message, f"messages[{i}]")
        last = turns[-1] if turns else {"role": None}
        if last["role"] == turn["role"] == "assistant" and ("tool_calls" in turn or not last["content"]):
            turns[-1] = _merged(last, turn)
        else:
            turns.append(turn)
    return _with_results_in_order(turns)


def split_parts(parts: Iterable[Any]) -> tuple[list[Any], str]:
    """A message's content without the parts that hold reasoning, and that reasoning. A refusal is text."""
    others, thoughts = [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in ("thinking", "reasoning", "redacted_thinking"):  # the last holds nothing that can be read
            thought = part.get(kind) or part.get("text")
            pieces = thought if isinstance(thought, list) else [{"text": thought}]  # Mistral nests text parts
            thoughts += [str(piece["text"]) for piece in pieces if isinstance(piece, Mapping) and piece.get("text")]
        elif kind in ("refusal", "input_text", "output_text"):
            others.append({"type": "text", "text": part.get("refusal" if kind == "refusal" else "text")})
        else:
            others.append(part)
    return others, "\n".join(thoughts)


def adapt(turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]], can: TemplateSupport) -> list[Turn]:
    """Rewrite the turns for a template. If it cannot show the tools, a system turn describes them."""
    if can.call_format is harmony.CALLS:
        turns = _with_one_call_per_turn(turns)
    fitted = [_fit_reply(turn, can) if turn["role"] == "assistant" else turn for turn in turns]
    if can.call_format.id_chars:
        fitted = [_with_short_ids(turn, can.call_format.id_chars) for turn in fitted]
    if not (can.results and can.stray_results):
        fitted = _with_results_as_user_turns(fitted, only_strays=can.results)
    fitted = _fit_system_turns(fitted, tools, can)
    first = next((i for i, turn in enumerate(fitted) if turn["role"] != "system"), 0)
    if tools and "tool_calls" in fitted[first]:  # Llama 3's template would take it for a user's turn, and drop the call
        fitted.insert(first, {"role": "user", "content": BLANK})
    if not can.any_order or (tools and all(turn["role"] != "user" for turn in fitted)):  # tools often go with one
        fitted = _alternating(fitted)
    if can.needs_parts:
        fitted = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in fitted]
    return fitted


def place_text_before_calls(prompt: str, can: TemplateSupport) -> str:
    """Move the text that `adapt` put into a call's name to where the model wrote it: before that call."""
    if not can.puts_text_after_results:
        return prompt
    head = can.call_format.opening + can.call_format.before_name
    first, *others = _MARKED_TEXT.split(prompt)
    pieces = [first]
    for text, following in zip(others[::2], others[1::2], strict=True):
        if pieces[-1].endswith(head):  # the name comes again in the result
            pieces[-1] = pieces[-1].removesuffix(head) + text + head
        pieces.append(following)
    return "".join(pieces)


def _read_message(message: Mapping[str, Any], field: str) -> Turn:
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in ROLES:
        raise InvalidRequest(f"should be one of developer, {', '.join(ROLES)}", f"{field}.role")
    content, thought = message.get("content") or message.get("refusal") or "", ""
    if not isinstance(content, str):
        parts, thought = split_parts(content)
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
            raise InvalidRequest("should be text, or a list of text parts", f"{field}.content")
        content = "\n".join(part["text"] for part in parts)
    optional = {
        "name": message.get("name"),
        "reasoning_content": message.get("reasoning") or message.get("reasoning_content") or thought,
        "tool_calls": [_read_call(call) for call in message.get("tool_calls") or ()],
        "tool_call_id": message.get("tool_call_id"),
    }
    return {"role": role, "content": content} | {name: value for name, value in optional.items() if value}


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = {"name": call["function"]["name"], "arguments": _read_arguments(call["function"].get("arguments"))}
    return {"id": call.get("id") or "", "type": "function", "function": function}


def _read_arguments(sent: Any) -> Any:
    """Templates need an object. What is none, such as a call that was cut short, goes into one as it is."""
    try:
        arguments = json.loads(sent, strict=False) if isinstance(sent, str) and sent.strip() else sent or None
        if arguments is None or (isinstance(arguments, dict) and _nesting(arguments) <= MAX_ARGUMENT_NESTING):
            return arguments or {}
    except (ValueError, RecursionError):
        pass
    return {"raw_arguments": sent}


def _nesting(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_nesting, value.values() if isinstance(value, dict) else value), default=0)


def _merged(first: Turn, second: Turn) -> Turn:
    check_cpu_time()  # merging many long turns takes quadratic time
    texts = {
        key: "\n\n".join(filter(None, (first.get(key), second.get(key)))) for key in ("content", "reasoning_content")
    }
    joined = texts | {"tool_calls": first.get("tool_calls", []) + second.get("tool_calls", [])}
    return second | first | {key: value for key, value in joined.items() if value}


def _with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so only its place ties a result to its call."""
    places: dict[str, int] = {}
    keys, start = [], 0
    for i, turn in enumerate(turns):
        if turn["role"] != "tool":
            start, places = i, {call["id"]: place for place, call in enumerate(turn.get("tool_calls", ()))}
        keys.append((start, places.get(turn.get("tool_call_id", ""), len(places)) if turn["role"] == "tool" else -1))
    return [turn for _, turn in sorted(zip(keys, turns, strict=True), key=lambda pair: pair[0])]


def _fit_reply(turn: Turn, can: TemplateSupport) -> Turn:
    """What the template would drop goes into the content, as the model wrote it."""
    turn, thinking = dict(turn), can.reasoning_format
    thought = "" if can.reasoning else turn.pop("reasoning_content", "")
    if can.needs_blank_reasoning and thinking.closing not in turn["content"]:
        turn.setdefault("reasoning_content", thinking.padding)
    calls = turn.get("tool_calls", ())
    is_shown = (
        can.calls and (can.many_calls or len(calls) == 1) and (can.text_with_calls or not (thought or turn["content"]))
    )
    if calls and not is_shown:
        written = can.call_format.write([call["function"] for call in turn.pop("tool_calls")])
        turn["content"] = "\n".join(filter(None, (turn["content"], written)))
    if thought and not turn["content"].lstrip().startswith(thinking.opening):
        turn["content"] = thinking.start(thought) + thinking.end + turn["content"]
    if can.puts_text_after_results and "tool_calls" in turn and turn["content"]:
        first, *others = turn["tool_calls"]
        name = _TEXT_MARK + turn["content"] + _TEXT_MARK + first["function"]["name"]
        turn |= {"content": "", "tool_calls": [first | {"function": first["function"] | {"name": name}}, *others]}
    return turn


def _with_one_call_per_turn(turns: Sequence[Turn]) -> list[Turn]:
    """As harmony has it: each result follows its own call, and text beside a call is reasoning."""
    fitted: list[Turn] = []
    waiting: list[Turn] = []  # the further calls of a turn, last first
    for turn in turns:
        if turn["role"] != "tool":
            fitted += reversed(waiting)
            waiting = []
        elif waiting and fitted[-1]["role"] == "tool":
            fitted.append(waiting.pop())
        if "tool_calls" in turn:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in turn["tool_calls"][::-1]]
            reasoning = "\n\n".join(filter(None, (turn.get("reasoning_content"), turn["content"])))
            turn = waiting.pop() | ({"reasoning_content": reasoning} if reasoning else {})
        fitted.append(turn)
    return fitted + waiting[::-1]


def _with_short_ids(turn: Turn, num_chars: int) -> Turn:
    def short(call_id: str) -> str:
        is_fit = len(call_id) == num_chars and call_id.isalnum()
        return call_id if is_fit else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:num_chars]

    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))}
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return turn


def _with_results_as_user_turns(turns: Sequence[Turn], *, only_strays: bool) -> list[Turn]:
    fitted: list[Turn] = []
    for previous, turn in zip([{}, *turns], turns, strict=False):
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        is_answer = bool(fitted) and ("tool_calls" in fitted[-1] or fitted[-1]["role"] == "tool")
        if turn["role"] != "tool" or (only_strays and is_answer):
            fitted.append(turn)
        elif previous.get("role") == "tool":
            check_cpu_time()
            fitted[-1]["content"] += f"\n{result}"
        else:
            fitted.append({"role": "user", "content": result})
    return fitted


def _fit_system_turns(turns: list[Turn], tools: Sequence[Mapping[str, Any]], can: TemplateSupport) -> list[Turn]:
    num_leading = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    leading, rest = turns[:num_leading], turns[num_leading:]
    if tools and not can.tools:
        described = TOOL_INSTRUCTIONS % "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        leading.append({"role": "system", "content": described})
    if tools and can.tools_in_system_turn:
        content = "\n\n".join(turn["content"] for turn in leading)
        described = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        leading = [{"role": "system", "content": content, "tools": described}]
    if len(leading) > 1 and (tools or not can.later_system):
        leading = [{"role": "system", "content": "\n\n".join(turn["content"] for turn in leading)}]
    if not can.later_system:
        rest = _with_system_turns_as_text(rest)
    if leading and not can.system:
        first = {"role": "user", "content": leading[0]["content"]}
        return [_merged(first, rest[0]), *rest[1:]] if rest and rest[0]["role"] == "user" else [first, *rest]
    return leading + rest


def _with_system_turns_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Each stays in its place. It joins a result too, since after a new user turn Qwen drops all earlier reasoning."""
    fitted: list[Turn] = []
    for turn in turns:
        if turn["role"] != "system":
            fitted.append(turn)
            continue
        note = {"role": "user", "content": f"<system>\n{turn['content']}\n</system>"}
        fitted.append(note if fitted[-1]["role"] == "assistant" else _merged(fitted.pop(), note))
    return fitted


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """A user's turn first, and then turn about. As in Mistral's templates, calls and results do not count."""
    fitted: list[Turn] = []
    due = "user"
    for turn in turns:
        role = turn["role"]
        if role not in ("user", "assistant") or "tool_calls" in turn:
            fitted.append(turn)
        elif role != due and fitted and fitted[-1]["role"] == role and "tool_calls" not in fitted[-1]:
            fitted.append(_merged(fitted.pop(), turn))
        else:
            fitted += [{"role": due, "content": BLANK}] * (role != due) + [turn | {"content": turn["content"] or BLANK}]
            due = "assistant" if role == "user" else "user"
    if not any(turn["role"] == "user" for turn in fitted):
        fitted.insert(sum(turn["role"] == "system" for turn in fitted[:1]), {"role": "user", "content": BLANK})
    return fitted
