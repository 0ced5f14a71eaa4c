"""Reading a request's validated messages into the turns that a chat template takes."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from specdec_core.text.cpu_limit import check_cpu_time

# One message as transformers' templates take it: content is a string, and a call's arguments are an object.
ChatTurn = dict[str, Any]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MAX_ARGUMENT_NESTING = 64  # templates recurse


def read_messages(messages: Iterable[Mapping[str, Any]]) -> list[ChatTurn]:
    """One turn for each message, except that a reply which a client sends as several messages becomes one turn."""
    turns: list[ChatTurn] = []
    for turn in map(_read_message, messages):
        last = turns[-1] if turns else {"role": None}
        if last["role"] == turn["role"] == "assistant" and ("tool_calls" in turn or not last["content"]):
            turns[-1] = merge_turns(last, turn)
        else:
            turns.append(turn)
    return _with_results_in_order(turns)


def merge_turns(first: ChatTurn, second: ChatTurn) -> ChatTurn:
    check_cpu_time()  # merging many long turns takes quadratic time
    texts = {
        key: "\n\n".join(filter(None, (first.get(key), second.get(key)))) for key in ("content", "reasoning_content")
    }
    joined = texts | {"tool_calls": first.get("tool_calls", []) + second.get("tool_calls", [])}
    return second | first | {key: value for key, value in joined.items() if value}


def _read_message(message: Mapping[str, Any]) -> ChatTurn:
    role = "system" if message["role"] == "developer" else message["role"]
    optional = {
        "name": message.get("name"),
        "reasoning_content": message.get("reasoning"),
        "tool_calls": [_read_call(call) for call in message.get("tool_calls", ())],
        "tool_call_id": message.get("tool_call_id"),
    }
    return {"role": role, "content": message["content"]} | {name: value for name, value in optional.items() if value}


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


def _with_results_in_order(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Sort results as their calls are. Most templates show no ids, so only the order ties the two together."""
    places: dict[str, int] = {}
    sort_keys, start = [], 0
    for i, turn in enumerate(turns):
        if turn["role"] != "tool":
            start, places = i, {call["id"]: place for place, call in enumerate(turn.get("tool_calls", ()))}
            sort_keys.append((start, -1))
        else:
            sort_keys.append((start, places.get(turn.get("tool_call_id", ""), len(places))))
    return [turn for _, turn in sorted(zip(sort_keys, turns, strict=True), key=lambda pair: pair[0])]
