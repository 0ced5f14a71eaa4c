"""Reading the tool calls of a reply while the model writes them."""

import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from specdec_core.text.scanner import SPACE, Malformed, Parsing, Scanner, Write, parse_whole
from specdec_core.text.tools import harmony
from specdec_core.text.tools.alternatives import Schema
from specdec_core.text.tools.formats import DEEPSEEK_R1, GEMMA4, HERMES, MISTRAL, QWEN3_5, CallFormat
from specdec_core.text.tools.values import has_more, json_text, read_key, read_object, read_value

# How a JSON call without tags starts. White space may stand between the words.
BARE_JSON_STARTS = ('{ "name" : "', '{ "type" : "function" , "name" : "')

_NAME = re.compile(r"[\w.:/-]*")
_UP_TO_QUOTE = re.compile(r'[^"\n]*')
_SEPARATORS = re.compile(r"[ \t\r\n;,]*")
# A free model of any family may fall into Hermes' format. DeepSeek-R1's distils are taught it, but know their own.
_FOREIGN_FORMATS = (HERMES, DEEPSEEK_R1)
# Fine-tunes mix formats up, so a free model may write any of these after any opening tag.
_COMMON_FORMATS = (QWEN3_5, GEMMA4, MISTRAL, CallFormat(call="$name$arguments"))


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    id: str = field(default_factory=new_call_id, compare=False)


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of a call's arguments. Only the first delta of a call has its id and name."""

    index: int  # among the calls of the choice
    arguments: str
    id: str | None = field(default=None, compare=False)
    name: str | None = None


class CallSink(Protocol):
    """What takes the calls that a `CallReader` finds."""

    def begin_call(self, name: str) -> Write:
        """Returns what takes the pieces of the arguments."""

    def end_call(self) -> None: ...


class CallReader:
    """Parses calls to the tools of one request. It keeps no state, so the request's choices share it."""

    def __init__(
        self, tools: Mapping[str, Schema], call_format: CallFormat = HERMES, *, is_constrained: bool = False
    ) -> None:
        """`tools` has the parameters by name. If a grammar constrains the reply, only its format counts."""
        self.is_constrained = is_constrained
        self._tools = tools
        self._format = call_format
        formats = [call_format] if is_constrained else [call_format, *_FOREIGN_FORMATS]
        self._formats_by_opening: dict[str, list[CallFormat]] = {}
        for each in formats:
            if each.opening and each is not harmony.CALLS:
                self._formats_by_opening.setdefault(each.opening, []).append(each)
        self.openings = tuple(self._formats_by_opening)
        self.bare_starts: tuple[str, ...] = ()  # what a call may start with if it has no opening tag
        if call_format.is_json_object:
            if not call_format.opening or (call_format.brackets and not is_constrained):
                self.bare_starts = ("{", "[")
        elif call_format.may_omit_opening or not call_format.opening:
            self.bare_starts = (call_format.before_name.strip(),)

    def read(self, scanner: Scanner, mark: str, sink: CallSink) -> Parsing[None]:
        """The calls that start with `mark`, which the scanner has just passed. Raises `Malformed` if there is none."""
        if is_bare := mark not in self.openings:
            scanner.position -= len(mark)
        own_formats = [self._format] if is_bare else self._formats_by_opening[mark]
        formats = own_formats if is_bare or self.is_constrained else [*own_formats, *_COMMON_FORMATS]
        is_list = yield from scanner.accept_words("[")
        if not (yield from self._read_call(scanner, formats, sink, is_expected=not is_bare)):
            raise Malformed
        while True:
            end = scanner.position
            yield from scanner.take(_SEPARATORS)
            if not (yield from self._read_call(scanner, formats, sink, is_expected=is_list)):
                break
        scanner.position = end
        if is_list:
            yield from scanner.accept_words("]")
        for closing in filter(None, (each.closing for each in own_formats)):
            if (yield from scanner.accept_words(closing)):
                break

    def read_arguments(self, scanner: Scanner, name: str, sink: CallSink) -> Parsing[None]:
        """A call whose name has been read, and whose arguments are a JSON object."""
        yield from read_object(scanner, self._begin(name, sink))
        sink.end_call()

    def _read_call(
        self, scanner: Scanner, formats: list[CallFormat], sink: CallSink, *, is_expected: bool
    ) -> Parsing[bool]:
        """Whether one came. Where none is expected, JSON counts only if it starts with the name of a tool."""
        if (yield from scanner.sees("{")):
            if not is_expected and not (yield from self._sees_json_call(scanner)):
                return False
            yield from self._read_json_call(scanner, sink)
            sink.end_call()
            return True
        for each in formats:
            if not each.is_json_object and (name := (yield from self._read_head(scanner, each))):
                parameters = self._tools[name]
                yield from each.notation.read(
                    scanner, sink.begin_call(name), parameters, is_constrained=self.is_constrained
                )
                yield from scanner.accept_words(each.after_arguments)
                sink.end_call()
                return True
        return False

    def _read_head(self, scanner: Scanner, call_format: CallFormat) -> Parsing[str | None]:
        """All that comes before the arguments. Gives the tool's name, or else reads nothing."""
        start = scanner.position
        if (yield from scanner.accept_words(call_format.before_name)):
            yield from scanner.take(SPACE)
            if (name := (yield from scanner.take(_NAME))) in self._tools:
                if (yield from scanner.accept("[CALL_ID]")):  # Mistral's own id for the call
                    yield from scanner.take(_NAME)
                has_head = yield from scanner.accept_words(call_format.after_name)
                if has_head and (yield from scanner.sees(call_format.notation.opening)):
                    return name
        scanner.position = start
        return None

    def _sees_json_call(self, scanner: Scanner) -> Parsing[bool]:
        start = scanner.position
        for words in BARE_JSON_STARTS:
            if (yield from scanner.accept_words(words)):
                name = yield from scanner.take(_UP_TO_QUOTE)
                scanner.position = start
                return name in self._tools
        return False

    def _read_json_call(self, scanner: Scanner, sink: CallSink, *, may_wrap: bool = True) -> Parsing[None]:
        """An object with the name and the arguments. They are streamed if the name comes first, as it usually does."""
        fields: dict[str, str] = {}  # each as JSON
        is_read, num_members = False, 0
        yield from scanner.expect("{")
        while True:
            if is_read and not (yield from scanner.sees(",", "}")):
                return  # models lose count of the braces at the end
            if not (yield from has_more(scanner, "}", num_members)):
                break
            key = yield from read_key(scanner)
            num_members += 1
            is_object = not is_read and (yield from scanner.sees("{"))
            if is_object and key == "function" and may_wrap and "name" not in fields:
                yield from self._read_json_call(scanner, sink, may_wrap=False)
                is_read = True
            elif is_object and key in ("arguments", "parameters") and "name" in fields:
                yield from read_object(scanner, self._begin(json.loads(fields["name"]), sink))
                is_read = True
            else:
                pieces: list[str] = []
                yield from read_value(scanner, pieces.append)
                fields[key] = "".join(pieces)
        if not is_read:
            write = self._begin(json.loads(fields.pop("name", "null")), sink)
            parse_whole(_arguments_among(fields), lambda whole: read_object(whole, write))

    def _begin(self, name: object, sink: CallSink) -> Write:
        if not isinstance(name, str) or name not in self._tools:
            raise Malformed
        return sink.begin_call(name)


def _arguments_among(fields: Mapping[str, str]) -> str:
    """They are one field, which may be JSON in a string as in OpenAI's API, or else all the fields beside the name."""
    arguments = fields.get("arguments", fields.get("parameters"))
    if arguments is None:
        members = (
            f"{json_text(key)}: {value}" for key, value in fields.items() if (key, value) != ("type", '"function"')
        )
        return f"{{{', '.join(members)}}}"
    if arguments in ("null", '""'):
        return "{}"
    return json.loads(arguments) if arguments.startswith('"') else arguments
