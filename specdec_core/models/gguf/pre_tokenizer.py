"""The pre-tokenizers that cut text into words before BPE. A GGUF file only names one, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass

from specdec_core.errors import ModelError
from specdec_core.models.gguf.metadata import Metadata


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    ignore_merges: bool = False  # a word that is a token is taken without merging
    is_nfc: bool = False  # text is normalised to composed Unicode
    adds_bos: bool = False  # unless the file says otherwise


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _any_of(*patterns: str) -> tuple[str]:
    return ("|".join([*patterns, _SPACES]),)


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
GPT4 = _any_of(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*")
GPT4O = _any_of(f"(?:{_CASED_WORD}){_SUFFIX}?", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*")
QWEN2 = _any_of(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*")
QWEN3_5 = _any_of(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
TEKKEN = _any_of(_CASED_WORD, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*")

PRE_TOKENIZERS = {
    name: pre
    for names, pre in {
        # The converter takes Granite's for Refact's. Granite does not cut digits off first, though Refact does.
        ("gpt-2", "phi-2", "refact"): PreTokenizer((GPT2,)),
        ("smollm", "starcoder"): PreTokenizer((r"\p{N}", GPT2)),
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): PreTokenizer(GPT4, ignore_merges=True, adds_bos=True),
        ("smaug-bpe",): PreTokenizer(GPT4, ignore_merges=True),  # SmolLM3
        ("minicpm5",): PreTokenizer((r"\p{N}{1,3}", *GPT4), ignore_merges=True),
        ("dbrx",): PreTokenizer(GPT4),  # Phi-4, Granite 4
        ("gpt-4o",): PreTokenizer(GPT4O),  # Phi-4-mini, gpt-oss
        ("qwen2", "deepseek-r1-qwen"): PreTokenizer(QWEN2, is_nfc=True),
        ("qwen35",): PreTokenizer(QWEN3_5, is_nfc=True),
        ("tekken", "pixtral"): PreTokenizer(TEKKEN, ignore_merges=True, adds_bos=True),
    }.items()
    for name in names
}


def read_pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = metadata.get("tokenizer.ggml.pre", str, "default")
    if name == "default" and metadata.get("general.architecture", str) == "gpt2":
        name = "gpt-2"  # files from before the key
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"{metadata.file_name} has the pre-tokenizer {name!r}, which is not supported. "
            f"These are: {', '.join(sorted(PRE_TOKENIZERS))}."
        )
    return PRE_TOKENIZERS[name]
