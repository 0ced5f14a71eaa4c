"""Splitting a chat reply into reasoning, answer and tool calls, however its text is cut into pieces."""

from dataclasses import dataclass, field

from specdec_core.text.scanner import SPACE, Malformed, Parsing, Scanner, Write
from specdec_core.text.tools import harmony
from specdec_core.text.tools.calls import CallReader, ToolCall, ToolCallDelta, new_call_id
from specdec_core.text.tools.formats import REASONING_FORMATS


@dataclass(slots=True)
class ReplyParts:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each when it is complete
    call_deltas: list[ToolCallDelta] = field(default_factory=list)  # the same calls, while they are written


@dataclass(slots=True)
class _PendingCall:
    name: str
    id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)  # of the arguments
    num_sent: int | None = None  # None: not even the name has been sent

    def whole(self) -> ToolCall:
        return ToolCall(self.name, "".join(self.pieces), self.id)


class ReplyParser:
    """Parses one reply as it streams.

    White space next to a tag is dropped. A call that is malformed, or to no known tool, stays text.
    Calls that end the reasoning count, since models often call before they close it. One that more reasoning follows
    was only thought about.
    """

    def __init__(self, reader: CallReader | None = None, reply_start: str = "") -> None:
        """With no reader there are no calls. `reply_start` is the start of the reply, where the prompt holds it."""
        self.is_reasoning = False
        self.is_undecided = True  # all so far may yet be the opening of reasoning
        self.is_plain = False  # all that follows is answer, so the caller may skip the parser
        self.warnings: list[str] = []
        self._reader = reader
        self._scanner = Scanner()
        self._parts = ReplyParts()
        self._gap = ""  # white space, and calls in reasoning, which are written if more text follows them
        self._follows_tag = False
        self._call_start: int | None = None  # where the unparsed text of calls starts, while they are being read
        self._call: _PendingCall | None = None
        self._unsure_calls: list[_PendingCall] = []  # those in the gap
        self._early_calls: list[ToolCall] = []  # made in the reasoning, and not yet repeated after it
        self._num_calls = 0
        self._parsing = self._read_harmony() if reply_start.startswith(harmony.START) else self._read_reply()
        if reply_start.strip():
            self._skip(reply_start)

    def push(self, piece: str, *, is_last: bool = False, is_cut: bool = False) -> ReplyParts:
        """`is_cut` says, with the last piece, that a limit ended the reply. An unfinished call then leaves no text."""
        self._parts = ReplyParts()
        if self._call_start is None and not self.is_undecided:
            self._scanner.forget_read_text()
        self._scanner.text += piece
        next(self._parsing, None)
        if self._call and not (self.is_reasoning or self._early_calls):
            self._send(self._call)
        if is_last:
            if is_cut:
                self._drop_unfinished_markup()
            self._scanner.is_complete = True
            next(self._parsing, None)
        return self._parts

    def begin_call(self, name: str) -> Write:
        self._call = _PendingCall(name)
        return self._call.pieces.append

    def end_call(self) -> None:
        assert self._call
        call, self._call = self._call, None
        if self.is_reasoning:
            self._unsure_calls.append(call)
            self._gap += self._scanner.text[self._call_start : self._scanner.position]
        elif call.whole() in self._early_calls:
            self._early_calls.remove(call.whole())
        else:
            self._finish(call)
        self._call_start = self._scanner.position

    def _skip(self, reply_start: str) -> None:
        """Parse what the caller wrote, and return none of it but a call that is still open."""
        self.push(reply_start)
        self._num_calls = 0
        if self._call:
            self._call.num_sent = None
        if self._call_start is None and not reply_start.startswith(harmony.START):
            self._scanner.position = len(self._scanner.text)
        self._gap = ""

    def _read_reply(self) -> Parsing[None]:
        self._gap = yield from self._scanner.take(SPACE)
        for reasoning in REASONING_FORMATS:
            if (yield from self._scanner.accept(reasoning.opening)):
                self.is_undecided, self.is_reasoning, self._follows_tag, self._gap = False, True, True, ""
                yield from self._read_text(reasoning.closing)
                break
        self.is_undecided = self.is_reasoning = False
        yield from self._read_text()

    def _read_harmony(self) -> Parsing[None]:
        while True:
            pieces: list[str] = []
            self.is_undecided, self.is_reasoning = True, False
            has_body = yield from self._scanner.copy_until((harmony.MESSAGE,), pieces.append)
            header = "".join(pieces)
            self.is_undecided = False
            if not has_body:  # a reply with no header at all is an answer
                if "<|" not in (text := header.removeprefix(harmony.START)) and not harmony.recipient(text):
                    self._write(text)
                return
            if not (name := harmony.recipient(header)):
                self.is_reasoning = harmony.is_reasoning(header)
            elif self._reader:
                yield from self._read_calls("", self._reader.read_arguments(self._scanner, name, self))
            yield from self._scanner.copy_until((harmony.END,), self._write)
            self._end_text(keeps_gap=True)

    def _read_text(self, closing: str = "") -> Parsing[None]:
        """Reasoning or answer, with the calls in it, up to `closing` or the end."""
        marks: tuple[str, ...] = (closing,) if closing else ()
        if reader := self._reader:
            if not self.is_reasoning:
                marks += reader.openings + reader.bare_starts
            elif not reader.is_constrained:  # a grammar leaves the reasoning free, so a call there would evade it
                marks += reader.openings
        write = self._write if marks else self._write_plain
        while (mark := (yield from self._scanner.copy_until(marks, write))) not in ("", closing):
            assert reader
            yield from self._read_calls(mark, reader.read(self._scanner, mark, self))
        self._end_text(keeps_gap=not mark)
        self._follows_tag = True

    def _read_calls(self, mark: str, reading: Parsing[None]) -> Parsing[None]:
        scanner = self._scanner
        scanner.position -= len(mark)
        scanner.forget_read_text()
        self._call_start, scanner.position = 0, len(mark)
        try:
            yield from reading
        except Malformed:
            if self._call and not self.is_reasoning:
                self.warnings.append(f"the model's call to {self._call.name} is malformed, and was left as text")
                if not self._early_calls:
                    self._send(self._call)
            scanner.position = max(scanner.position, len(mark))
            self._write(scanner.text[self._call_start : scanner.position])
        else:
            self._follows_tag = not self.is_reasoning
            self._gap = self._gap + scanner.text[self._call_start : scanner.position] if self.is_reasoning else ""
        self._call = self._call_start = None

    def _drop_unfinished_markup(self) -> None:
        """Drop a call that is being read, or the start of a tag. One character alone is more likely to be text."""
        start = self._scanner.position if self._call_start is None else self._call_start
        if self._call:
            self.warnings.append(f"the reply ended in the middle of a call to {self._call.name}")
        if self._call_start or len(self._scanner.text) - start > 1:
            self._parsing.close()
            self._end_text(keeps_gap=False)

    def _send(self, call: _PendingCall) -> None:
        arguments = "".join(call.pieces[call.num_sent :])
        if call.num_sent is None:
            self._parts.call_deltas.append(ToolCallDelta(self._num_calls, arguments, call.id, call.name))
            self._num_calls += 1
        elif arguments:
            self._parts.call_deltas.append(ToolCallDelta(self._num_calls - 1, arguments))
        call.num_sent = len(call.pieces)

    def _finish(self, call: _PendingCall) -> None:
        self._send(call)
        self._parts.tool_calls.append(call.whole())
        self._gap = ""

    def _write(self, text: str) -> None:
        if self._follows_tag:
            text = text.lstrip()
            self._follows_tag = not text
        if not (body := text.rstrip()):
            self._gap += text
            return
        self._append(self._gap + body)
        self._gap, self._unsure_calls = text[len(body) :], []

    def _write_plain(self, text: str) -> None:
        """For an answer in which no tag can come, so that nothing has to be held back."""
        self._write(text)
        if not self._follows_tag:
            self._end_text(keeps_gap=True)
            self.is_plain = True

    def _append(self, text: str) -> None:
        if self.is_reasoning:
            self._parts.reasoning += text
        else:
            self._parts.text += text

    def _end_text(self, *, keeps_gap: bool) -> None:
        if self._unsure_calls:
            for call in self._unsure_calls:
                self._finish(call)
                self._early_calls.append(call.whole())
        elif keeps_gap:
            self._append(self._gap)
        self._gap, self._unsure_calls = "", []
