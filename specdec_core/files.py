"""Reading a user's text file, and writing our own files atomically and privately."""

import os
import re
import tempfile
from pathlib import Path

from specdec_core.errors import ConfigError

# No legacy code page is among them: which one a file is in can only be guessed.
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LINE_END = re.compile("(\r*\n|\r)\ufeff*")  # joining files leaves a byte-order mark at each seam


def read_text(path: str | Path, *, errors: str = "strict") -> str:
    """The text of a file that a user wrote, as `decode_text` gives it."""
    try:
        return decode_text(Path(path).expanduser().read_bytes(), str(path), errors=errors)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def decode_text(data: bytes, name: str, *, errors: str = "strict") -> str:
    """Decode any Unicode encoding, with "\\n" for every line end. `errors` is as in `bytes.decode`."""
    import chardet  # here, so that `--help` does not wait for it

    encoding = chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding=None)["encoding"] or "utf-8"
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.findall(data[: error.start].decode(encoding, "replace"))) + 1
        raise ConfigError(f"{name}:{line}: not valid {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text and errors == "strict":
        raise ConfigError(f"{name}: not a text file, as it holds zero bytes; save it as UTF-8")
    return _LINE_END.sub("\n", text).lstrip("\ufeff")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` with a file that only this user can read. A crash or a second writer leaves one whole file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        try:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)
