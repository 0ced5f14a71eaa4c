"""Encoding text to token ids and decoding them, with escapes and exact bytes. Any thread may call it."""

import functools
import itertools
from collections.abc import Sequence

from tokenizers import Tokenizer

from specdec_core.text.escaping import REPLACEMENT, TOKEN_BREAK, repair
from specdec_core.text.tools import harmony
from specdec_core.text.tools.formats import TAGS


class Codec:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = self.tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = {token.content: token_id for token_id, token in added.items() if token.special}
        tags = TAGS | harmony.TAGS if harmony.is_in(self.added_ids) else TAGS
        self.tag_ids = {text: token_id for text, token_id in self.added_ids.items() if text in tags}
        # Some models mark the tags as special, but the reply's parser has to see them.
        self.hidden_ids = frozenset(self.special_ids.values()).difference(self.tag_ids.values())
        self._newline_ids = self._encode(["\n"])[0]
        self._anchor = self._encode(["a"])[0]
        self._anchor_text = self.decode(self._anchor)
        marks = self.tokenizer.encode("a").special_tokens_mask
        self._num_start_ids = len(list(itertools.takewhile(bool, marks)))

    @functools.cached_property
    def max_token_chars(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The ids of a prompt. If it spells the BOS token itself, it gets no second one."""
        first, *others = text.split(TOKEN_BREAK)
        ids, count = self._encode([first], add_special_tokens)[0], self._num_start_ids
        if add_special_tokens and ids[:count] == ids[count : 2 * count]:
            del ids[:count]
        return ids + self._encode_following(others) if others else ids

    def encode_following(self, text: str) -> list[int]:
        """The ids of text that follows other text."""
        return self._encode_following(text.split(TOKEN_BREAK))

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text, with special tokens spelt out."""
        return self.tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_text(self, token_id: int) -> str:
        """One token's text. With a cache, the time of a reply would tell which tokens other callers have seen."""
        # After another token, since SentencePiece drops the leading space of the first.
        return self.tokenizer.decode([*self._anchor, token_id], skip_special_tokens=False)[len(self._anchor_text) :]

    def token_bytes(self, token_id: int) -> bytes:
        """One token's bytes, which are exact even if it holds part of a character."""
        text = self.token_text(token_id)
        if REPLACEMENT not in text:
            return text.encode()
        piece = self.tokenizer.id_to_token(token_id) or ""
        if piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTE_OF_LETTER.__getitem__, piece)) if _BYTE_OF_LETTER.keys() >= set(piece) else text.encode()

    def _encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        # Unlike `encode`, the batch call releases the GIL.
        encodings = self.tokenizer.encode_batch_fast(list(map(repair, texts)), add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def _encode_following(self, texts: Sequence[str]) -> list[int]:
        """Encode each after a line break, unless that merges with it, so that SentencePiece adds no leading space."""
        all_ids, count = [], len(self._newline_ids)
        for text, ids in zip(texts, self._encode([f"\n{text}" for text in texts]), strict=True):
            all_ids += ids[count:] if ids[:count] == self._newline_ids else self._encode([text])[0]
        return all_ids


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and the others in order from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()
