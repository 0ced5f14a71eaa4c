"""Reads a text file as people really save it: any byte-order mark, UTF-16, any line ends."""

import codecs
import re
from pathlib import Path

from specdec_core.errors import ConfigError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LINE_END = re.compile(r"\r*\n|\r")
_MARK_AT_LINE_START = re.compile("^\ufeff+", re.MULTILINE)  # joining files leaves one at each seam


def read_text(path: str | Path) -> str:
    try:
        return decode(Path(path).expanduser().read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def decode(data: bytes, name: str) -> str:
    """The text, with "\\n" for every line end. An encoding that would be a guess is refused, with the line."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise ConfigError(f"{name}:{line}: not valid {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{name}: not a text file")
    return _MARK_AT_LINE_START.sub("", _LINE_END.sub("\n", text))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark: the high half of each ASCII character is a zero byte. A few are damage, not an encoding.
    if data.count(0) > len(data) / 8 and len(data) % 2 == 0:
        return "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    return "utf-8"
