"""Tokens to text, one at a time, without ever splitting a character."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from specdec_core.text.codec import REPLACEMENT, Codec

# Without what came before, SentencePiece drops the first token's leading space. Four cover a character in bytes.
NUM_CONTEXT_TOKENS = 4


class Detokenizer:
    """The pieces from `push`, and then `flush`, join up to the decoding of all the tokens."""

    _stream: DecodeStream
    _context: list[int]  # the tokens of the last piece
    _pending: list[int]  # those since

    def __init__(self, codec: Codec, preceding_ids: Sequence[int] = ()) -> None:
        self._codec = codec
        self._restart([i for i in preceding_ids[-NUM_CONTEXT_TOKENS:] if i not in codec.hidden_ids])

    def push(self, token_id: int) -> str:
        if token_id in self._codec.hidden_ids:
            return ""
        self._pending.append(token_id)
        try:
            piece = self._stream.step(self._codec.tokenizer, token_id)
        except Exception:  # tokenizers has no narrower type
            # With byte fallback, one invalid byte changes how the bytes before it decode, and those are sent.
            piece = self._codec.decode(self._pending)
            self._restart(self._pending)
            return piece
        if piece:
            self._context, self._pending = self._pending, []
        return piece or ""

    def flush(self) -> str:
        """The tokens still held, whose last character is unfinished."""
        before, whole = self._codec.decode(self._context), self._codec.decode(self._context + self._pending)
        return whole[len(before) :] if whole.startswith(before) else self._codec.decode(self._pending)

    def _restart(self, context: list[int]) -> None:
        while context and REPLACEMENT in self._codec.decode(context):
            context = context[1:]
        self._context = context
        self._pending = []
        self._stream = DecodeStream(context, skip_special_tokens=False)
