"""Splitting a chat reply into reasoning, answer and tool calls, however its text is cut into pieces."""

import json
import re
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from specdec_core.text.stops import partial_match_length
from specdec_core.text.tags import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN

# Up to the first closing tag that is not inside a JSON string.
_CALL_BODY = re.compile(rf'((?:"(?:[^"\\]|\\.)*+"|(?!{CALL_CLOSE})[^"])*+){CALL_CLOSE}', re.DOTALL)


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """White space next to a tag is dropped. A call that is malformed, or to no known tool, stays text."""

    def __init__(self, tool_names: Collection[str] = (), *, starts_in_reasoning: bool = False) -> None:
        self._tool_names = tool_names
        self._read: Callable[[Parts], bool] = self._read_reasoning if starts_in_reasoning else self._read_start
        self._buffer = ""
        self._gap = ""  # the white space before an open call, which comes back if it proves to be text
        self._follows_tag = starts_in_reasoning
        self._is_last = False

    def push(self, piece: str, *, is_last: bool = False) -> Parts:
        self._buffer += piece
        self._is_last = is_last
        parts = Parts()
        while self._read(parts):
            pass
        return parts

    # Each reader takes what it can from the buffer, and says whether it has handed over to another.

    def _read_start(self, parts: Parts) -> bool:
        head = self._buffer.lstrip()
        if head.startswith(THINK_OPEN):
            self._buffer, self._follows_tag = head.removeprefix(THINK_OPEN), True
            self._read = self._read_reasoning
        elif THINK_OPEN.startswith(head) and not self._is_last:
            return False
        else:
            self._read = self._read_answer
        return True

    def _read_reasoning(self, parts: Parts) -> bool:
        text, has_closed = self._take_until(THINK_CLOSE)
        parts.reasoning += text
        if has_closed:
            self._read, self._follows_tag = self._read_answer, True
        return has_closed

    def _read_answer(self, parts: Parts) -> bool:
        text, has_opened = self._take_until(CALL_OPEN if self._tool_names else None)
        parts.text += text
        if has_opened:
            self._read = self._read_call
        return has_opened

    def _read_call(self, parts: Parts) -> bool:
        closed = _CALL_BODY.match(self._buffer) if CALL_CLOSE in self._buffer else None
        if not closed and not self._is_last:
            return False
        body, end = (closed[1], closed.end()) if closed else (self._buffer, len(self._buffer))
        calls = _parse_calls(body, self._tool_names)
        parts.tool_calls += calls
        if not calls:
            parts.text += self._gap + CALL_OPEN + self._buffer[:end]
        self._buffer, self._follows_tag = self._buffer[end:], bool(calls)
        self._read = self._read_answer
        return True

    def _take_until(self, tag: str | None) -> tuple[str, bool]:
        """Take the text that is surely before `tag`, and say whether the tag came, and was taken too."""
        if self._follows_tag:
            self._buffer = self._buffer.lstrip()
            self._follows_tag = not self._buffer
        if tag and tag in self._buffer:
            before, _, self._buffer = self._buffer.partition(tag)
            text = before.rstrip()
            self._gap = before[len(text) :]
            return text, True
        text = self._buffer
        if tag and not self._is_last:
            text = text[: len(text) - partial_match_length(text, tag)].rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, False


def _parse_calls(body: str, tool_names: Collection[str]) -> list[ToolCall]:
    """Qwen writes one call between the tags, and SmolLM2 a list of them."""
    try:
        parsed = json.loads(body)
        calls = []
        for call in parsed if isinstance(parsed, list) else [parsed]:
            arguments = call.get("arguments", {})
            if call.get("name") not in tool_names or not isinstance(arguments, dict):
                return []
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            calls.append(ToolCall(call["name"], text.encode(errors="backslashreplace").decode()))  # lone surrogates
    except (ValueError, TypeError, AttributeError, RecursionError):
        return []
    return calls
