"""Writing and checking grammars in llguidance's dialect of Lark."""

import functools
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from specdec_core.text import isolated_check
from specdec_core.text.cpu_limit import charge_cpu_time, check_cpu_time

if TYPE_CHECKING:
    from llguidance import LLTokenizer

ANY_TEXT = "/(?s:.*)/"
NOTHING = r"/[^\s\S]/"  # matches no text at all
# A longer rule could overflow llguidance's stack or compile for long, so a child process tries it. A schema's patterns
# are compared in pairs, which takes long sooner.
MAX_IN_PROCESS_CHARS = 8192
MAX_IN_PROCESS_CHARS_WITH_PATTERNS = 2048
MAX_ERROR_CHARS = 300  # llguidance may quote the whole grammar


class Rules:
    """The rules of one grammar. Each method returns an expression to use in further rules."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        """`tag_ids` has the tags that are single tokens, which llguidance matches by id and not as text."""
        self._tag_ids = tag_ids
        self._tags = re.compile(f"({'|'.join(map(re.escape, sorted(tag_ids, key=len, reverse=True))) or '(?!)'})")
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []
        self._num_names = 0

    def new_name(self, kind: str) -> str:
        """For a rule that has to be named before it is defined, as a recursive one does."""
        self._num_names += 1
        return f"{kind}_{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, kind: str, body: str, attributes: str = "") -> str:
        """Define a rule, unless the same one exists. A `kind` in capitals makes it a terminal."""
        key = (kind, body, attributes)
        if key not in self._names:
            self._names[key] = self.new_name(kind)
            self.define(self._names[key] + attributes, body)
        return self._names[key]

    def literal(self, text: str) -> str:
        pieces = filter(None, self._tags.split(text))
        return " ".join(f"<[{self._tag_ids[each]}]>" if each in self._tag_ids else json.dumps(each) for each in pieces)

    def markup(self, text: str) -> str:
        """Like `literal`, but line breaks may be left out, since templates of one format differ in them."""
        return r' "\n"? '.join(map(self.literal, text.split("\n")))

    def up_to(self, end: str, text: str = ANY_TEXT) -> str:
        """Text that matches the terminal `text`, and then the first `end`."""
        if not self._tags.match(end):
            return self.up_to_spelling(end, text)
        return f"{self.add('TEXT', text)} {self.literal(end)}"

    def up_to_spelling(self, end: str, text: str = ANY_TEXT) -> str:
        """Like `up_to`, for an `end` that is spelt in ordinary tokens."""
        return self.add("text", f"({text}) {json.dumps(end)}", "[lazy]")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def without(text: str) -> str:
    """A terminal that matches whatever does not contain `text`."""
    return f"~({ANY_TEXT} {json.dumps(text)} {ANY_TEXT})"


def json_rule(schema: Mapping[str, Any], whitespace: str | None = None) -> str:
    """llguidance's own rule for a JSON schema. `whitespace` is the pattern of what may stand between values."""
    spacing = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    return "%json " + json.dumps({**schema, "x-guidance": {**spacing, "coerce_one_of": True}})


def check_rule(rule: str) -> tuple[str, str]:
    """llguidance's error for a rule and its first warning. Each is empty if there is none. Raises `TooLarge`."""
    from llguidance import LLMatcher

    if len(rule) <= (MAX_IN_PROCESS_CHARS_WITH_PATTERNS if '"pattern' in rule else MAX_IN_PROCESS_CHARS):
        check_cpu_time()
        is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    else:
        check_cpu_time(needed_seconds=1.0)
        _, is_error, messages, seconds = isolated_check.check(rule)
        charge_cpu_time(seconds)
    message = short_error(messages[0]) if messages else ""
    return (message, "") if is_error else ("", message)


def rule_error(rule: str) -> str:
    return check_rule(rule)[0]


def short_error(message: str) -> str:
    message = re.split(r"\n +\d+ \|", message)[0]  # the rest quotes the grammar
    return " ".join(message.rpartition("failed to compile JSON schema: ")[2].split())[:MAX_ERROR_CHARS]


def accepts(grammar: str, text: str) -> bool:
    """Whether the grammar matches all of `text`. Unlike Python's `re`, no pattern can make this take long."""
    from llguidance import LLMatcher

    check_cpu_time(needed_seconds=len(grammar) / 1e6)
    matcher, data = LLMatcher(_byte_tokenizer(), grammar, log_level=0), list(text.encode(errors="replace"))
    return matcher.consume_tokens(data) and matcher.is_accepting()


@functools.cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
