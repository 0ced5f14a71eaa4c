"""A cursor over text that is still arriving, for parsers that are written as generators.

A method that cannot answer yet yields, and goes on when there is more text. So a parser reads like one that has the
whole text, and its result never depends on how the text was split.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]  # yields when it needs more text, and returns a `T`
Write = Callable[[str], None]

SPACE = re.compile(r"[ \t\r\n]*")


class Malformed(Exception):
    """The text is not what the parser expects."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0  # a parser may set it back to look again
        self.is_complete = False  # no more text will come

    def forget_read_text(self) -> None:
        self.text, self.position = self.text[self.position :], 0

    def next(self, count: int) -> Parsing[str]:
        """The next `count` characters, or fewer at the end."""
        while len(self.text) < self.position + count and not self.is_complete:
            yield
        text = self.text[self.position : self.position + count]
        self.position += len(text)
        return text

    def accept(self, literal: str) -> Parsing[bool]:
        """Skip `literal` if it comes next."""
        while not self.text.startswith(literal, self.position):
            if self.is_complete or not literal.startswith(self.text[self.position : self.position + len(literal)]):
                return False
            yield
        self.position += len(literal)
        return True

    def accept_words(self, words: str) -> Parsing[bool]:
        """Skip all of the words if they come next, with any white space, or none, before each."""
        start = self.position
        for word in words.split():
            yield from self.take(SPACE)
            if not (yield from self.accept(word)):
                self.position = start
                return False
        return True

    def expect(self, words: str) -> Parsing[None]:
        if not (yield from self.accept_words(words)):
            raise Malformed

    def sees(self, *options: str) -> Parsing[bool]:
        """Whether `accept_words` would skip one of the options."""
        start = self.position
        for words in options:
            if (yield from self.accept_words(words)):
                self.position = start
                return True
        return False

    def take(self, run: re.Pattern[str]) -> Parsing[str]:
        """The longest run of characters of one class. `run` has the form `[...]*`."""
        start = self.position
        while True:
            self.position = run.match(self.text, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.text) or self.is_complete:
                return self.text[start : self.position]
            yield

    def copy_until(self, marks: tuple[str, ...], write: Write) -> Parsing[str]:
        """Pass text to `write` as it comes, and skip and return the first mark. At the end, return nothing."""
        whole, whole_or_begun = _patterns(marks)
        while True:
            found = (whole if self.is_complete else whole_or_begun).search(self.text, self.position)
            end = found.start() if found else len(self.text)
            if end > self.position:
                write(self.text[self.position : end])
            self.position = end
            if found and not found.lastgroup:
                self.position = found.end()
                return found[0]
            if self.is_complete:
                return ""
            yield


def parse_whole(text: str, parse: Callable[[Scanner], Parsing[None]]) -> None:
    """Run a parser over a complete text. Raises `Malformed` if it leaves more than white space."""
    scanner = Scanner()
    scanner.text, scanner.is_complete = text, True
    next(parse(scanner), None)
    if text[scanner.position :].strip():
        raise Malformed


@functools.cache  # marks come from the formats, never from a caller
def _patterns(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One that finds a mark, and one that also finds the start of a mark at the end of the text."""
    whole = "|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)"
    starts = "|".join(sorted({re.escape(mark[:end]) for mark in marks for end in range(1, len(mark))})) or "(?!)"
    first_chars = "|".join(re.escape(mark[0]) for mark in marks)
    return re.compile(whole), re.compile(rf"(?={first_chars})(?:(?P<begun>{starts})\Z|{whole})")
