"""Tell whether two tokenizers give each id the same meaning.

Only ids pass between a target and its draft, so merges, chat templates and padding of the head may differ. So may
markers such as `<|im_start|>` and tokens added on top of the vocabulary, as long as one that both have has one id:
models of a family often differ by a few, and a draft that misreads one only guesses worse.
"""

import functools
import hashlib
import json
import re

from tokenizers import Tokenizer

from specdec_core.models.tokenizer import ModelTokenizer

# By its look, since file formats disagree on which tokens count as added. `<0x0A>` is a byte.
MARKER = re.compile(r"<(?!0x..>).+>|\[.+\]")
# The name of a spare id. Llama 3.1 put some to use, and numbered the rest anew.
PLACEHOLDER = re.compile(r"reserved|unused|placeholder|dummy|(control|special|extra|extra_id|pad)_?\d", re.IGNORECASE)


def text_fingerprint(tokenizer: ModelTokenizer) -> str:
    """A digest of the tokens that stand for text, which is the same in every file format."""
    return _fingerprint(tokenizer.backend_tokenizer)


@functools.lru_cache(maxsize=4)
def _fingerprint(backend: Tokenizer) -> str:
    tokens = _text_tokens(ModelTokenizer(backend, None, {}))
    return hashlib.sha256(json.dumps(sorted(tokens.items())).encode()).hexdigest()[:32]


def difference(target: ModelTokenizer, draft: ModelTokenizer) -> str | None:
    """How two tokenizers differ, in words, or None if one's model can draft for the other's."""
    if _stored_tokens(target) != _stored_tokens(draft):
        ours, theirs = _text_tokens(target), _text_tokens(draft)
        if differing := [token_id for token_id in ours | theirs if ours.get(token_id) != theirs.get(token_id)]:
            first = min(differing)
            sizes = (
                "" if len(ours) == len(theirs) else f"the target has {len(ours)} tokens and the draft {len(theirs)}; "
            )
            return (
                f"{sizes}{len(differing)} ids differ, and the first, {first}, is "
                f"{_quote(target, first)} in the target and {_quote(draft, first)} in the draft"
            )
    their_ids = {token: token_id for token_id, token in _added_tokens(draft).items()}
    for token_id, token in sorted(_added_tokens(target).items()):
        if their_ids.get(token, token_id) != token_id and not PLACEHOLDER.search(token):
            return f"{token!r} is id {token_id} in the target and {their_ids[token]} in the draft"
    return None


def _stored_tokens(tokenizer: ModelTokenizer) -> dict[int, str]:
    vocabulary = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
    return {token_id: token for token, token_id in vocabulary.items()}


def _added_tokens(tokenizer: ModelTokenizer) -> dict[int, str]:
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    return {token_id: token.content for token_id, token in added.items()}


def _text_tokens(tokenizer: ModelTokenizer) -> dict[int, str]:
    """Without the markers, and without what was added on top. GGUF writes some of SentencePiece's ▁ as spaces."""
    added = _added_tokens(tokenizer)
    tokens = {i: token for i, token in (added | _stored_tokens(tokenizer)).items() if not MARKER.fullmatch(token)}
    last_id = max(tokens.keys() - added.keys(), default=-1)
    return {token_id: token.replace("▁", " ") for token_id, token in tokens.items() if token_id <= last_id}


def _quote(tokenizer: ModelTokenizer, token_id: int) -> str:
    token = tokenizer.backend_tokenizer.id_to_token(token_id)
    return "missing" if token is None else repr(token)
