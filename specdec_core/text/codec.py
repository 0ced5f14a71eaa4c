"""A model's tokenizer as the gateway uses it. Any thread may call it."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

from specdec_core.text.tags import TAGS

REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to


class Codec:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = self.tokenizer.get_added_tokens_decoder()
        self._added = {token_id: token.content for token_id, token in added.items()}
        self.tag_ids = {text: token_id for token_id, text in self._added.items() if text in TAGS}
        # Some models mark the tags as special, but the reply's parser has to see them.
        self.hidden_ids = frozenset(i for i, token in added.items() if token.special and token.content not in TAGS)
        self.max_token_chars = max(map(len, self.tokenizer.get_vocab()))
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_text = self.decode(self._anchor)
        self._token_texts: dict[int, str] = {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens included."""
        return self.tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_text(self, token_id: int) -> str:
        if token_id not in self._token_texts:
            # After another token, since SentencePiece drops the leading space of the first.
            text = self.tokenizer.decode([*self._anchor, token_id], skip_special_tokens=False)
            self._token_texts[token_id] = text[len(self._anchor_text) :]
        return self._token_texts[token_id]

    def token_bytes(self, token_id: int) -> bytes:
        """Exact also for a token that holds part of a character."""
        text = self.token_text(token_id)
        if REPLACEMENT not in text or token_id in self._added:
            return text.encode()
        piece = self.tokenizer.id_to_token(token_id) or ""
        if isinstance(self.tokenizer.decoder, decoders.ByteLevel):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else text.encode()


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and the others in order from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()
