"""Translates a target's tokens into those of a draft that has another tokenizer, by way of their bytes."""

import re
from collections.abc import Sequence

from specdec_core.errors import InvalidRequest
from specdec_core.models.tokenizer import ModelTokenizer
from specdec_core.text.chat import ChatTemplate
from specdec_core.text.codec import Codec

_STRAY_BYTES = re.compile("([\udc80-\udcff])")  # as `surrogateescape` keeps the bytes that make no character
_PROBE = [{"role": role, "content": "probe"} for role in ("system", "user", "assistant", "user")]


class Translator:
    """Turns a target's tokens into a draft's. Making one takes a second or two, and any thread may then call it."""

    def __init__(self, target: ModelTokenizer, draft: ModelTokenizer) -> None:
        self.target, self.draft = Codec(target.backend_tokenizer), Codec(draft.backend_tokenizer)
        self.draft_ids = {self.draft.token_bytes(i): i for i in range(self.draft.tokenizer.get_vocab_size())}
        spellings = map(self.target.token_bytes, range(self.target.tokenizer.get_vocab_size()))
        # The draft's id for each of the target's that it spells alike, and for the end token.
        self.shared_ids = {i: self.draft_ids[text] for i, text in enumerate(spellings) if text in self.draft_ids}
        if target.eos_token_id is not None and draft.eos_token_id is not None:
            self.shared_ids[target.eos_token_id] = draft.eos_token_id
        self._stand_in = self._encode(b" ")
        ours, theirs = _turn_marks(target), _turn_marks(draft)
        pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
        self._turn_marks = {old.encode(): new.encode() for old, new in pairs if "<" in old or "[" in old}

    def first_tokens(self) -> dict[int, int]:
        """For each token of the draft's that the target would split, the target's first piece, if that is shared."""
        shared = set(self.shared_ids.values())
        texts = {i: text.decode(errors="ignore") for text, i in self.draft_ids.items() if i not in shared}
        encodings = self.target.tokenizer.encode_batch_fast(list(texts.values()), add_special_tokens=False)
        firsts = {i: each.ids[0] for i, each in zip(texts, encodings, strict=True) if each.ids}
        return {
            i: first
            for i, first in firsts.items()
            if first in self.shared_ids and texts[i].encode().startswith(self.target.token_bytes(first))
        }

    def prompt_to_draft(self, target_ids: Sequence[int]) -> list[int]:
        """A prompt's text in the draft's tokens, with the marks between turns as its own chat template writes them."""
        text = b"".join(map(self.target.token_bytes, target_ids))
        if self._turn_marks:
            marks = b"|".join(map(re.escape, sorted(self._turn_marks, key=len, reverse=True)))
            text = re.sub(marks, lambda mark: self._turn_marks[mark[0]], text)
        return self._encode(text) or self._stand_in

    def token_to_draft(self, target_id: int) -> list[int]:
        """The draft's tokens for one of the target's: a space, if the draft can spell none of it."""
        if target_id in self.shared_ids:
            return [self.shared_ids[target_id]]
        return self._encode(self.target.token_bytes(target_id)) or self._stand_in

    def _encode(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`. Only a byte that no token spells is left out."""
        token_ids = []
        for piece in filter(None, _STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            wanted, ids = piece.encode(errors="surrogateescape"), self.draft.encode_following(piece)
            if b"".join(map(self.draft.token_bytes, ids)) == wanted:
                token_ids += ids
            elif len(piece) > 1:  # a normaliser has changed some character, so halve the text until that is found
                cut = len(piece[: len(piece) // 2].encode())
                token_ids += self._encode(wanted[:cut]) + self._encode(wanted[cut:])
            else:
                token_ids += [self.draft_ids[bytes([byte])] for byte in wanted if bytes([byte]) in self.draft_ids]
        return token_ids


def _turn_marks(tokenizer: ModelTokenizer) -> list[str]:
    """What a chat template writes before each turn of a short conversation, and after the last."""
    try:
        return ChatTemplate(tokenizer).render(_PROBE).text.split("probe")
    except InvalidRequest:
        return []
