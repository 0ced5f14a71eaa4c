"""Reads a text file as people really save it: any byte-order mark, UTF-16, any line ends."""

import re
from pathlib import Path

from specdec_core.errors import ConfigError

# No legacy code page is among them: which one a file is in can only be guessed.
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LINE_END = re.compile(r"\r*\n|\r")
_MARK_AT_LINE_START = re.compile("^\ufeff+", re.MULTILINE)  # joining files leaves one at each seam


def read_text(path: str | Path, *, errors: str = "strict") -> str:
    try:
        return decode(Path(path).expanduser().read_bytes(), str(path), errors=errors)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def decode(data: bytes, name: str, *, errors: str = "strict") -> str:
    """The text, with "\\n" for every line end. An encoding that would be a guess is refused, with the line.

    With other `errors` than "strict", as `bytes.decode` takes them, damaged lines are left to the caller.
    """
    import chardet  # here, so that `--help` does not wait for it

    encoding = chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding=None)["encoding"] or "utf-8"
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise ConfigError(f"{name}:{line}: not valid {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text and errors == "strict":
        raise ConfigError(f"{name}: not a text file, as it holds zero bytes; save it as UTF-8")
    return _MARK_AT_LINE_START.sub("", _LINE_END.sub("\n", text))
