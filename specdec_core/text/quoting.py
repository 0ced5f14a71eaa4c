"""Escaping special tokens in a caller's text, and repairing text that cannot be encoded."""

import re
import secrets
from collections.abc import Collection, Iterator
from typing import Any

# Goes inside such a token, and the codec tokenises the two sides apart. Being letters and digits, it passes through
# whatever a template does to a string.
CUT = f"cut{secrets.token_hex(12)}"

REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to

_SURROGATE = re.compile("[\ud800-\udfff]")
_BRACKETED = r"[<\[][^<>\[\]]+[>\]]"
_UP_TO_A_LETTER = re.compile(r".\W*(?=\w)|.", re.DOTALL)  # where most tokenizers would split it anyway


def repair(text: str) -> str:
    """Replace half a character, such as JavaScript leaves when it cuts a string through an emoji."""
    return text if text.isascii() else _SURROGATE.sub(REPLACEMENT, text)


class ControlTokens:
    def __init__(self, texts: Collection[str]) -> None:
        self._texts = frozenset(text for text in texts if len(text) > 1)
        # A vocabulary can have thousands, and nearly all have one shape, so those are looked up and not listed.
        others = sorted((text for text in self._texts if not re.fullmatch(_BRACKETED, text)), key=len, reverse=True)
        self._candidates = re.compile(f"(?=({'|'.join([*map(re.escape, others), _BRACKETED])}))")

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Where each is spelt, and which."""
        return ((match.start(), match[1]) for match in self._candidates.finditer(text) if match[1] in self._texts)

    def quote(self, value: Any, spared: Collection[str] = ()) -> Any:
        """A JSON value, with a `CUT` in every control token of its strings."""
        if isinstance(value, dict):
            return {self.quote(key, spared): self.quote(item, spared) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item, spared) for item in value]
        if not isinstance(value, str):
            return value
        found = ((start, _UP_TO_A_LETTER.match(token)) for start, token in self.find(value) if token not in spared)
        cuts = sorted({start + head.end() for start, head in found if head})
        return CUT.join(value[start:end] for start, end in zip([0, *cuts], [*cuts, len(value)], strict=True))
