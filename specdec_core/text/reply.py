"""Splitting a chat reply into reasoning, answer and tool calls, however its text is cut into pieces."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import regex  # unlike `re`, it can tell that a text ends in the start of a match

from specdec_core.text.tools.calls import CallReader, ToolCall, find_closing
from specdec_core.text.tools.formats import GEMMA4, REASONING_FORMATS, ReasoningFormat


@dataclass(slots=True)
class ReplyParts:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """White space next to a tag is dropped. A call that is malformed, or to no known tool, stays text.

    Calls that end the reasoning count, since models often call before they close it. One that more reasoning follows
    was only thought about.
    """

    def __init__(self, reader: CallReader | None = None, begun: str = "") -> None:
        """With no reader there are no calls. `begun` is the start of the reply, where the prompt holds it."""
        self.is_reasoning = False
        self.is_plain = False  # all that follows is answer, so the caller may pass it by
        self._reader = reader
        self._read: Callable[[ReplyParts], bool] = self._read_start
        self._marks: regex.Pattern[str] | None = None  # what ends the text that is being read
        self._buffer = ""
        self._gap = ""  # white space and calls in reasoning, which come back if text follows them
        self._unsure_calls: list[ToolCall] = []  # those in the gap
        self._early_calls: list[ToolCall] = []  # made in the reasoning, and not yet repeated after it
        self._opening = ""  # of the call that is being read
        self._num_searched = 0  # characters of that call
        self._follows_tag = False
        self._is_last = False
        if begun.strip():
            self.push(begun)
            if self._read != self._read_call:
                self._buffer = self._gap = ""

    @property
    def is_undecided(self) -> bool:
        """Whether all so far may yet be the opening of reasoning."""
        return self._read == self._read_start

    def push(self, piece: str, *, is_last: bool = False) -> ReplyParts:
        self._buffer += piece
        self._is_last = is_last
        parts = ReplyParts()
        while self._read(parts):
            pass
        return parts

    # Each reader takes what it can from the buffer, and says whether it has handed over to another.

    def _read_start(self, parts: ReplyParts) -> bool:
        head = self._buffer.lstrip()
        for reasoning in REASONING_FORMATS:
            if head.startswith(reasoning.opening):
                self._buffer, self._follows_tag = head.removeprefix(reasoning.opening), True
                self._enter(reasoning)
                return True
        if not self._is_last and any(each.opening.startswith(head) for each in REASONING_FORMATS):
            return False
        self._enter(None)
        return True

    def _read_text(self, parts: ReplyParts) -> bool:
        mark = self._marks.search(self._buffer, partial=not self._is_last) if self._marks else None
        end = mark.start() if mark else len(self._buffer)
        self._write(self._buffer[:end], parts)
        self._buffer = self._buffer[end:]
        if not mark or mark.partial:
            if self._is_last or not self._marks:
                self._end_text(parts, keeps_gap=True)
                self.is_plain = not (self._marks or self._follows_tag)
            return False
        if mark.lastgroup == "closing":
            self._buffer, self._follows_tag = self._buffer.removeprefix(mark[0]), True
            self._end_text(parts, keeps_gap=False)
            self._enter(None)
        else:
            self._opening = mark[0] if mark.lastgroup == "opening" else ""
            self._read, self._num_searched = self._read_call, 0
        return True

    def _read_call(self, parts: ReplyParts) -> bool:
        assert self._reader
        closing = self._reader.closings.get(self._opening, "")
        if (body := self._whole_call(closing)) is None:
            return False
        calls, end = self._reader.read(body, closing)
        end = len(self._opening) + end if calls else len(self._opening) or 1
        text, self._buffer = self._buffer[:end], self._buffer[end:]
        if not calls:
            self._write(text, parts)
        elif self.is_reasoning:
            self._gap, self._follows_tag = self._gap + text, False
            self._unsure_calls += calls
        else:
            self._gap, self._follows_tag = "", True
            for call in calls:
                if call in self._early_calls:
                    self._early_calls.remove(call)
                else:
                    parts.tool_calls.append(call)
        self._read = self._read_text
        return True

    def _whole_call(self, closing: str) -> str | None:
        """What follows the opening, as soon as it is known to hold all of a call, or to be none."""
        start = len(self._opening)
        if closing:
            if self._buffer[start : start + 20].lstrip()[:1] not in "{[<" + "c" * (
                closing == GEMMA4.closing
            ):  # the tag is only spoken of
                return ""
            has_closing = self._buffer.find(closing, max(0, self._num_searched - len(closing) + 1)) >= 0
            self._num_searched = len(self._buffer)
            if has_closing and (end := find_closing(self._buffer[start:], closing)):
                return self._buffer[start : start + end]
        return self._buffer[start:] if self._is_last else None

    def _enter(self, reasoning: ReasoningFormat | None) -> None:
        """Go on to the reasoning, or with None to the answer."""
        self.is_reasoning, self._read = reasoning is not None, self._read_text
        openings = tuple(self._reader.closings) if self._reader else ()
        bare = self._reader.bare_pattern if self._reader and not reasoning else None
        self._marks = _marks(reasoning.closing if reasoning else None, openings, bare)

    def _write(self, text: str, parts: ReplyParts) -> None:
        if self._follows_tag:
            text = text.lstrip()
            self._follows_tag = not text
        if not (body := text.rstrip()):
            self._gap += text
            return
        if self.is_reasoning:
            parts.reasoning += self._gap + body
            self._unsure_calls = []
        else:
            parts.text += self._gap + body
        self._gap = text[len(body) :]

    def _end_text(self, parts: ReplyParts, *, keeps_gap: bool) -> None:
        if self._unsure_calls:
            parts.tool_calls += self._unsure_calls
            self._early_calls, self._unsure_calls = self._unsure_calls, []
        elif keeps_gap and self.is_reasoning:
            parts.reasoning += self._gap
        elif keeps_gap:
            parts.text += self._gap
        self._gap = ""


@functools.lru_cache(maxsize=64)
def _marks(closing: str | None, openings: tuple[str, ...], bare: str | None) -> "regex.Pattern[str] | None":
    kinds = {
        "closing": closing and regex.escape(closing),
        "opening": "|".join(map(regex.escape, openings)),
        "bare": bare,
    }
    patterns = [f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items() if pattern]
    return regex.compile("|".join(patterns)) if patterns else None
