"""Reading a value as a model writes it, and passing it on as JSON while it is being written.

One reader takes JSON, Python's literals and Gemma 4's notation, since models mix them up and none is ambiguous.
"""

import json
import math
import re

from specdec_core.text.scanner import SPACE, Malformed, Parsing, Scanner, Write

GEMMA_QUOTE = '<|"|>'  # one token, on both sides of a string that has no escapes
MAX_NESTING = 100

_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = {":": re.compile(r'[^{}\[\],:"<\n]*'), "=": re.compile(r"[^\x00-\x20(),=]*")}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_LOW_SURROGATE_STARTS = [rf"\u{first}{second}" for first in "dD" for second in "cdefCDEF"]


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaping(write: Write) -> Write:
    """Writes text as the inside of a JSON string."""
    return lambda text: write(json_text(text)[1:-1])


def read_value(scanner: Scanner, write: Write, depth: int = 0) -> Parsing[None]:
    if depth > MAX_NESTING:
        raise Malformed
    if (yield from scanner.sees("{")):
        yield from read_object(scanner, write, depth=depth)
    elif (yield from scanner.accept_words("[")):
        write("[")
        num_items = 0
        while (yield from has_more(scanner, "]", num_items)):
            write(", " if num_items else "")
            yield from read_value(scanner, write, depth + 1)
            num_items += 1
        write("]")
    elif quote := (yield from _opening_quote(scanner)):
        write('"')
        yield from _read_string(scanner, quote, escaping(write))
        write('"')
    else:
        word = yield from scanner.take(_WORD)
        if word not in _WORDS and not (_NUMBER.fullmatch(word) and math.isfinite(float(word))):
            raise Malformed
        write(_WORDS.get(word, word))


def read_object(scanner: Scanner, write: Write, punctuation: str = "{:}", depth: int = 0) -> Parsing[None]:
    """`punctuation` is what opens the object, what follows a key, and what closes the object."""
    opening, after_key, closing = punctuation[0], punctuation[1], punctuation[2]
    yield from scanner.expect(opening)
    write("{")
    num_members = 0
    while (yield from has_more(scanner, closing, num_members)):
        key = yield from read_key(scanner, after_key)
        write(f"{', ' if num_members else ''}{json_text(key)}: ")
        yield from read_value(scanner, write, depth + 1)
        num_members += 1
    write("}")


def has_more(scanner: Scanner, closing: str, num_read: int) -> Parsing[bool]:
    """Skip the comma before the next item of a list, or the bracket that closes it."""
    if num_read and not (yield from scanner.accept_words(",")):
        yield from scanner.expect(closing)
        return False
    return not (yield from scanner.accept_words(closing))


def read_key(scanner: Scanner, after_key: str = ":") -> Parsing[str]:
    pieces: list[str] = []
    if quote := (yield from _opening_quote(scanner)):
        yield from _read_string(scanner, quote, pieces.append, is_key=True)
    elif bare := (yield from scanner.take(_BARE_KEY[after_key])).rstrip(" \t\r"):
        pieces.append(bare)
    else:
        raise Malformed
    yield from scanner.expect(after_key)
    return "".join(pieces)


def _opening_quote(scanner: Scanner) -> Parsing[str]:
    yield from scanner.take(SPACE)
    for quote in ('"', "'", GEMMA_QUOTE):
        if (yield from scanner.accept(quote)):
            return quote
    return ""


def _read_string(scanner: Scanner, quote: str, write: Write, *, is_key: bool = False) -> Parsing[None]:
    marks = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while mark := (yield from scanner.copy_until(marks, write)):
        if mark == "\\":
            write((yield from _read_escape(scanner)))
        elif quote == "'" and not is_key and not (yield from scanner.sees(*",)]}")):
            write(quote)  # LFM2's template does not escape an apostrophe, so neither does the model
        else:
            return
    raise Malformed


def _read_escape(scanner: Scanner) -> Parsing[str]:
    """What follows a backslash. One that starts no escape is kept, as in a regular expression or a path."""
    letter = yield from scanner.next(1)
    if letter not in ("u", "x"):
        return _ESCAPES.get(letter, f"\\{letter}")
    start, count = scanner.position, 4 if letter == "u" else 2
    digits = yield from scanner.next(count)
    if not re.fullmatch("[0-9a-fA-F]+", digits) or len(digits) < count:
        scanner.position = start
        return f"\\{letter}"
    text = chr(int(digits, 16))
    if "\ud800" <= text < "\udc00":
        for low_start in _LOW_SURROGATE_STARTS:
            if (yield from scanner.accept(low_start)):
                rest = yield from scanner.next(2)
                if not re.fullmatch("[0-9a-fA-F]{2}", rest):
                    raise Malformed
                text += chr(int(low_start[2:] + rest, 16))
                break
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
