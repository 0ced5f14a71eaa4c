"""Reading a request's messages, in OpenAI's shape, into the turns that a chat template takes."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from specdec_core.errors import InvalidRequest
from specdec_core.text.cpu_limit import check_cpu_time

Turn = dict[str, Any]  # as transformers takes it: content is a string, and a call's arguments are an object
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

ROLES = ("system", "user", "assistant", "tool")
MAX_ARGUMENT_NESTING = 64  # templates recurse


def read_messages(messages: Iterable[Mapping[str, Any]]) -> list[Turn]:
    """One turn for each message, except that a reply which a client sends as several messages becomes one turn."""
    turns: list[Turn] = []
    for i, message in enumerate(messages):
        turn = _read_message(message, f"messages[{i}]")
        last = turns[-1] if turns else {"role": None}
        if last["role"] == turn["role"] == "assistant" and ("tool_calls" in turn or not last["content"]):
            turns[-1] = merge_turns(last, turn)
        else:
            turns.append(turn)
    return _with_results_in_order(turns)


def split_reasoning(parts: Iterable[Any]) -> tuple[list[Any], str]:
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


def merge_turns(first: Turn, second: Turn) -> Turn:
    check_cpu_time()  # merging many long turns takes quadratic time
    texts = {
        key: "\n\n".join(filter(None, (first.get(key), second.get(key)))) for key in ("content", "reasoning_content")
    }
    joined = texts | {"tool_calls": first.get("tool_calls", []) + second.get("tool_calls", [])}
    return second | first | {key: value for key, value in joined.items() if value}


def _read_message(message: Mapping[str, Any], field: str) -> Turn:
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in ROLES:
        raise InvalidRequest(f"should be one of developer, {', '.join(ROLES)}", f"{field}.role")
    content, thought = message.get("content") or message.get("refusal") or "", ""
    if not isinstance(content, str):
        parts, thought = split_reasoning(content)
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
    """The arguments as an object, which templates need. Anything else, such as half a call, is wrapped in one."""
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


def _with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Sort results as their calls are. Most templates show no ids, so only the order ties the two together."""
    places: dict[str, int] = {}
    keys, start = [], 0
    for i, turn in enumerate(turns):
        if turn["role"] != "tool":
            start, places = i, {call["id"]: place for place, call in enumerate(turn.get("tool_calls", ()))}
        keys.append((start, places.get(turn.get("tool_call_id", ""), len(places)) if turn["role"] == "tool" else -1))
    return [turn for _, turn in sorted(zip(keys, turns, strict=True), key=lambda pair: pair[0])]
