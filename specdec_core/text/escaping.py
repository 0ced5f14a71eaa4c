"""Escaping special tokens in a caller's text, and repairing text that cannot be encoded."""

import re
import secrets
from collections.abc import Collection, Iterator
from typing import Any

# Put inside the spelling of a special token. The codec tokenises the two sides apart, so they stay ordinary text. It is
# made of letters and digits, so that it passes through whatever a template does to a string.
TOKEN_BREAK = f"cut{secrets.token_hex(12)}"

REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to

_SURROGATE = re.compile("[\ud800-\udfff]")
_BRACKETED = r"[<\[][^<>\[\]]+[>\]]"
_UP_TO_A_LETTER = re.compile(r".\W*(?=\w)|.", re.DOTALL)  # where most tokenizers would split it anyway


def repair(text: str) -> str:
    """Replace half a character, such as JavaScript leaves when it cuts a string through an emoji."""
    return text if text.isascii() else _SURROGATE.sub(REPLACEMENT, text)


class ControlTokens:
    """The tokens that structure a conversation, which only the template may write."""

    def __init__(self, texts: Collection[str]) -> None:
        self._texts = frozenset(text for text in texts if len(text) > 1)
        # A vocabulary can have thousands, and nearly all have one shape, so those are looked up and not listed.
        others = sorted((text for text in self._texts if not re.fullmatch(_BRACKETED, text)), key=len, reverse=True)
        self._candidates = re.compile(f"(?=({'|'.join([*map(re.escape, others), _BRACKETED])}))")

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """The position and the text of each control token that `text` spells."""
        return ((match.start(), match[1]) for match in self._candidates.finditer(text) if match[1] in self._texts)

    def escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """A JSON value, with a `TOKEN_BREAK` in every control token that its strings spell, but for the `allowed`."""
        if isinstance(value, dict):
            return {self.escape(key, allowed): self.escape(item, allowed) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, allowed) for item in value]
        if not isinstance(value, str):
            return value
        found = ((start, _UP_TO_A_LETTER.match(token)) for start, token in self.find(value) if token not in allowed)
        cuts = sorted({start + head.end() for start, head in found if head})
        return TOKEN_BREAK.join(value[start:end] for start, end in zip([0, *cuts], [*cuts, len(value)], strict=True))
