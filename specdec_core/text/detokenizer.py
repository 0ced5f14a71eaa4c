"""Tokens to text, one at a time, without ever splitting a character."""

import codecs
from collections.abc import Collection, Sequence

from specdec_core.text.codec import Codec
from specdec_core.text.escaping import REPLACEMENT


class Detokenizer:
    """Decodes a stream, holding back an unfinished character. A byte that fits no character becomes U+FFFD."""

    def __init__(
        self, codec: Codec, preceding_ids: Sequence[int] = (), hidden_ids: Collection[int] | None = None
    ) -> None:
        self._codec = codec
        self._hidden_ids = codec.hidden_ids if hidden_ids is None else hidden_ids
        self._is_first = all(token_id in codec.hidden_ids for token_id in reversed(preceding_ids))
        self._held = b""

    def push(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        if self._is_first:  # SentencePiece drops the leading space of a text
            self._is_first = False
            if REPLACEMENT not in (text := self._codec.tokenizer.decode([token_id], skip_special_tokens=False)):
                return text
        if not self._held and REPLACEMENT not in (text := self._codec.token_text(token_id)):
            return text
        data = self._held + self._codec.token_bytes(token_id)
        text, num_used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[num_used:]
        return text

    def flush(self) -> str:
        """The unfinished character, if there is one."""
        held, self._held = self._held, b""
        return held.decode(errors="replace")
