"""Load a tokenizer, and tell whether two of them give each id the same meaning.

Only ids pass between a target and its draft, so merges, chat templates and padding of the head may differ. So may
tokens added on top of the vocabulary, as long as one that both have has one id: models of a family often differ by
a few, and a draft that misreads one only guesses worse.
"""

import hashlib
import json
from typing import Any

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.models.files import TOKENIZER_FILES


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """transformers' tokenizer, always one backed by the `tokenizers` library."""
    import transformers

    # Without its files, transformers would quietly build an empty tokenizer.
    if not any((checkpoint.path / name).is_file() for name in TOKENIZER_FILES):
        raise ModelError(f"{checkpoint.name} has no tokenizer: none of {', '.join(TOKENIZER_FILES)} is there.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.path, config=checkpoint.config, trust_remote_code=checkpoint.trust_remote_code
        )
    except Exception as error:  # `tokenizers` raises bare exceptions
        raise ModelError(f"{checkpoint.name}: cannot load the tokenizer: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{checkpoint.name} needs a tokenizer.json: its {type(tokenizer).__name__} is not supported.")
    return tokenizer


def fingerprint(tokenizer: Any) -> str:
    """A digest of the vocabulary, for two processes that cannot compare it whole."""
    return hashlib.sha256(json.dumps(sorted(_tokens_by_id(tokenizer).items())).encode()).hexdigest()[:32]


def difference(target: Any, draft: Any) -> str | None:
    """How two tokenizers differ, in words, or None if one's model can draft for the other's."""
    ours, theirs = _tokens_by_id(target), _tokens_by_id(draft)
    if differing := [token_id for token_id in ours | theirs if ours.get(token_id) != theirs.get(token_id)]:
        first = min(differing)
        sizes = f"the target has {len(ours)} tokens and the draft {len(theirs)}; " if len(ours) != len(theirs) else ""
        return (
            f"{sizes}{len(differing)} ids differ, and the first, {first}, is "
            f"{_quote(ours.get(first))} in the target and {_quote(theirs.get(first))} in the draft"
        )
    our_added, their_added = target.get_added_vocab(), draft.get_added_vocab()
    for token, token_id in our_added.items():
        if their_added.get(token, token_id) != token_id:
            return f"{token!r} is id {token_id} in the target and {their_added[token]} in the draft"
    return None


def _tokens_by_id(tokenizer: Any) -> dict[int, str]:
    vocabulary = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
    return {token_id: token for token, token_id in vocabulary.items()}


def _quote(token: str | None) -> str:
    return "missing" if token is None else repr(token)
