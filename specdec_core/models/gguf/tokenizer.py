"""The tokenizer that a GGUF file describes, with its end tokens and chat templates.

transformers can build one too, but importing it takes seconds in each process that needs a vocabulary.
"""

from dataclasses import dataclass

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from specdec_core.errors import ModelError
from specdec_core.models.gguf.metadata import Metadata, Strings
from specdec_core.models.gguf.pre_tokenizer import PreTokenizer, read_pre_tokenizer
from specdec_core.models.tokenizer import BARRED_MARK, ModelTokenizer, marks_in

SPACE = "▁"  # as SentencePiece writes it
BASE_TYPES = (TokenType.NORMAL, TokenType.BYTE)
ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
TEMPLATE_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}

# Most files state one end token, though their model ends a turn with another. llama.cpp also knows these by name.
END_TOKENS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<eos>"}
    | {"<|return|>", "<|call|>"}
    | {"<turn|>", "<|tool_response>", "<EOT>", f"{SPACE}<EOT>", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>"}
)
PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens swallow the white space after them


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]  # by id, without the padding at the end
    types: list[int]
    pre_tokenizer: PreTokenizer | None  # of a byte-level vocabulary; None for SentencePiece
    special_ids: dict[str, int]  # by GGUF's name for the role, such as "bos"
    more_end_ids: tuple[int, ...] = ()  # as Ollama's files list them

    @property
    def end_ids(self) -> frozenset[int]:
        stated = {self.special_ids[role] for role in ("eos", "eot", "eom") if role in self.special_ids}
        stated.update(self.more_end_ids)
        named = {token: index for index, token in enumerate(self.tokens) if token in END_TOKENS or token == "</s>"}
        if "</s>" in named and self.types[named["</s>"]] != TokenType.CONTROL:  # it is HTML
            del named["</s>"]
        if "<|return|>" in named:  # in gpt-oss's harmony format, `<|end|>` ends one message of a reply
            stated.discard(named.pop("<|end|>", -1))
        return frozenset(stated.union(named.values()))


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    kind = metadata.get("tokenizer.ggml.model", str)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ModelError(f"{metadata.file_name} has a tokenizer of the kind {kind!r}, which is not supported.")
    tokens = metadata.strings("tokenizer.ggml.tokens")
    types = metadata.numbers("tokenizer.ggml.token_type", len(tokens))
    if TokenType.NORMAL not in types:
        raise metadata.invalid("tokenizer.ggml.tokens", "without an ordinary token")
    while types[-1] == TokenType.UNUSED:
        del tokens[-1], types[-1]
    if kind == "llama":  # the converter respells these
        tokens = [
            t.replace(" ", SPACE) if k == TokenType.USER_DEFINED else t for t, k in zip(tokens, types, strict=True)
        ]
    if len(set(tokens) - {""}) < len(tokens):
        raise metadata.invalid("tokenizer.ggml.tokens", "a list with an empty or repeated token")
    roles = (*TEMPLATE_VARIABLES, "eot", "eom")
    ids = {role: metadata.get(f"tokenizer.ggml.{role}_token_id", int, -1) for role in roles}
    special_ids = {role: index for role, index in ids.items() if 0 <= index < len(tokens)}
    listed = metadata.get("tokenizer.ggml.eos_token_ids", np.ndarray, np.zeros(0, int)).tolist()
    more_end_ids = tuple(index for index in listed if type(index) is int and 0 <= index < len(tokens))
    pre_tokenizer = read_pre_tokenizer(metadata) if kind == "gpt2" else None
    return Vocabulary(tokens, types, pre_tokenizer, special_ids, more_end_ids)


def build_tokenizer(metadata: Metadata) -> ModelTokenizer:
    vocabulary = read_vocabulary(metadata)
    special_tokens = {
        name: vocabulary.tokens[vocabulary.special_ids[role]]
        for role, name in TEMPLATE_VARIABLES.items()
        if role in vocabulary.special_ids
    }
    return ModelTokenizer(_backend(metadata, vocabulary), _chat_template(metadata), special_tokens)


def _backend(metadata: Metadata, vocabulary: Vocabulary) -> Tokenizer:
    """The file does not say which special tokens are part of the base vocabulary. Here, those at its end are not."""
    tokens, types, pre_tokenizer = vocabulary.tokens, vocabulary.types, vocabulary.pre_tokenizer
    base_size = next(index + 1 for index in reversed(range(len(types))) if types[index] in BASE_TYPES)
    base = {token: index for index, token in enumerate(tokens[:base_size])}
    is_phi3 = not pre_tokenizer and metadata.get("general.architecture", str) == "phi3"
    if pre_tokenizer:
        tokenizer = _byte_level(metadata, base, pre_tokenizer)
    else:
        tokenizer = _sentencepiece(metadata, base, vocabulary, is_phi3)

    end_ids, marks = vocabulary.end_ids, _marks_typed_normal(metadata, vocabulary)
    added = [
        AddedToken(
            token,
            special=index in end_ids or marks.get(index, types[index] != TokenType.USER_DEFINED),
            normalized=not pre_tokenizer and not token.strip(SPACE),  # Gemma's runs of spaces
            rstrip=is_phi3 and token not in PHI3_KEEPS_SPACE_AFTER,
        )
        for index, token in enumerate(tokens)
        if index >= base_size or types[index] in ADDED_TYPES or index in end_ids or index in marks
    ]
    tokenizer.add_tokens(added)

    # No end token is ever appended: a prompt is there to be continued.
    bos_id = vocabulary.special_ids.get("bos")
    adds_bos = metadata.get("tokenizer.ggml.add_bos_token", bool, not pre_tokenizer or pre_tokenizer.adds_bos)
    if bos_id is not None and adds_bos:
        bos = {"id": "bos", "ids": [bos_id], "tokens": [tokens[bos_id]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B", [bos])
    return tokenizer


def _marks_typed_normal(metadata: Metadata, vocabulary: Vocabulary) -> dict[int, bool]:
    """Control tokens that the converter took for ordinary ones, and which would be split. True for a special one."""
    in_template, bos_id = marks_in(_chat_template(metadata)), vocabulary.special_ids.get("bos")
    marks = {}
    for index, token in enumerate(vocabulary.tokens):
        if token[0] in "<[" and vocabulary.types[index] not in ADDED_TYPES:
            is_special = index == bos_id or bool(BARRED_MARK.fullmatch(token))
            if is_special or token in in_template:
                marks[index] = is_special
    return marks


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    """As transformers holds it: one template, or several by name."""
    default = metadata.get("tokenizer.chat_template", str, "") or None
    names = metadata.strings("tokenizer.chat_templates")
    named = {name: metadata.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return {"default": default, **named} if default and named else default


def _stated_merges(metadata: Metadata, base: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in metadata.strings("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if left not in base or right not in base or left + right not in base:
            raise metadata.invalid("tokenizer.ggml.merges", f"a list with {merge[:50]!r}, which the vocabulary lacks")
        merges.append((left, right))
    return merges


def _merges_by_score(metadata: Metadata, base: dict[str, int], vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score. As merges, that is every split."""
    scores = metadata.numbers("tokenizer.ggml.scores", metadata.get("tokenizer.ggml.tokens", Strings).count)
    ordinary = [token for token, index in base.items() if vocabulary.types[index] == TokenType.NORMAL]
    return [
        (token[:cut], token[cut:])
        for token in sorted(ordinary, key=lambda token: -scores[base[token]])
        for cut in range(1, len(token))
        if token[:cut] in base and token[cut:] in base
    ]


def _byte_level(metadata: Metadata, base: dict[str, int], pre_tokenizer: PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(base, _stated_merges(metadata, base), ignore_merges=pre_tokenizer.ignore_merges))
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, pre_tokenizer.is_nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Metadata, base: dict[str, int], vocabulary: Vocabulary, is_phi3: bool) -> Tokenizer:
    is_stated = metadata.get("tokenizer.ggml.model", str) == "gemma4"
    merges = _stated_merges(metadata, base) if is_stated else _merges_by_score(metadata, base, vocabulary)
    unknown = "<unk>" if "<unk>" in base else None
    tokenizer = Tokenizer(models.BPE(base, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
        steps.append(decoders.Strip(" ", left=1))
        if is_phi3:  # a space goes before every stretch of text, even one that starts with a space
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), tokenizer.normalizer])
        else:
            is_always = metadata.get("tokenizer.ggml.metaspace.prepend_scheme", str, "") == "always"
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always" if is_always else "first", split=False)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
