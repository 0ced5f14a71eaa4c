"""A model's tokenizer, exactly as transformers builds it, for processes that do not import transformers.

transformers does more than read tokenizer.json: it converts older formats, adds tokens from other files, and for many
families replaces the rules that split text. That takes seconds of imports, so it is done once and kept on disk.
"""

import contextlib
import hashlib
import json
import re
import weakref
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from tokenizers import Tokenizer

from specdec_core.cache import cache_folder
from specdec_core.errors import ModelError
from specdec_core.files import write_atomically
from specdec_core.models.files import TOKENIZER_FILES, VOCABULARY_FILES, ModelFiles

CACHE_FORMAT = 1  # raise it when `_convert` would give another result for the same files
# No ordinary token looks like `<|im_start|>`, `<|turn>` or `<turn|>`. DeepSeek's have a wide bar.
BARRED_MARK = re.compile(r"<[|\uff5c][^<>\s]{2,}>|<[^<>\s]{2,}[|\uff5c]>")
_MARK = re.compile(rf"{BARRED_MARK.pattern}|</?[A-Za-z][^<>\s]*>|\[/?[A-Z_]{{2,}}\]")

# In one process, the gateway, the target and the draft often read the same tokenizer.
_loaded: "weakref.WeakValueDictionary[str, ModelTokenizer]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class ModelTokenizer:
    """A tokenizer with its chat template. The fields have the names that they have in transformers' tokenizers."""

    backend_tokenizer: Tokenizer  # neither pads nor truncates
    chat_template: str | dict[str, str] | None
    special_tokens_map: dict[str, str]  # such as `eos_token`; a template may use each
    own_code: Any = None  # the checkpoint's own kind of tokenizer, which may render a chat in its own way

    @property
    def eos_token_id(self) -> int | None:
        token = self.special_tokens_map.get("eos_token")
        return self.backend_tokenizer.token_to_id(token) if token else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def with_chat_template(self, source: str) -> "ModelTokenizer":
        """A copy with another template. Marks of the template that the vocabulary has become single tokens."""
        backend = self.backend_tokenizer
        unmarked = marks_in(source) - {token.content for token in backend.get_added_tokens_decoder().values()}
        if marks := sorted(mark for mark in unmarked if backend.token_to_id(mark) is not None):
            backend = Tokenizer.from_str(backend.to_str())  # the original is shared
            backend.add_tokens(marks)
        return replace(self, backend_tokenizer=backend, chat_template=source, own_code=None)


def marks_in(template: object) -> set[str]:
    """What a chat template's source spells that looks like a control token, such as `<think>` or `[INST]`."""
    return set(_MARK.findall(str(template)))


def read_tokenizer(files: ModelFiles, trust_remote_code: bool) -> ModelTokenizer:
    # Without its files, transformers would quietly build an empty tokenizer.
    if not any((files.path / name).is_file() for name in VOCABULARY_FILES):
        raise ModelError(f"{files.name} has no tokenizer: none of {', '.join(VOCABULARY_FILES)} is there.")
    configs = map(files.read_json, ("config.json", "tokenizer_config.json"))
    if trust_remote_code and any("auto_map" in config for config in configs):
        return _convert(files, trust_remote_code=True)
    digest = _digest(files)
    tokenizer = _loaded[digest] = _loaded.get(digest) or _read_through_disk_cache(files, digest)
    return tokenizer


def _read_through_disk_cache(files: ModelFiles, digest: str) -> ModelTokenizer:
    path = cache_folder() / "tokenizers" / f"{digest}.jsonl"
    with contextlib.suppress(Exception):  # absent or damaged; `tokenizers` raises bare exceptions
        fields, backend = path.read_text(encoding="utf-8").split("\n", 1)
        return ModelTokenizer(Tokenizer.from_str(backend), **json.loads(fields))
    tokenizer = _convert(files, trust_remote_code=False)
    fields = json.dumps({"chat_template": tokenizer.chat_template, "special_tokens_map": tokenizer.special_tokens_map})
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        write_atomically(path, f"{fields}\n{tokenizer.backend_tokenizer.to_str()}")
    return tokenizer


def _convert(files: ModelFiles, trust_remote_code: bool) -> ModelTokenizer:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.path, trust_remote_code=trust_remote_code)
    except Exception as error:  # `tokenizers` raises bare exceptions
        raise ModelError(f"{files.name}: cannot load the tokenizer: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{files.name} needs a tokenizer.json: its {type(tokenizer).__name__} is not supported.")
    # transformers reads this file only for the processor of a multimodal model.
    tokenizer.chat_template = tokenizer.chat_template or files.read_json("chat_template.json").get("chat_template")
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    own_code = tokenizer if trust_remote_code else None
    return ModelTokenizer(backend, tokenizer.chat_template, tokenizer.special_tokens_map, own_code)


def _digest(files: ModelFiles) -> str:
    """A hash of everything that decides what transformers builds."""
    config = files.read_json("config.json")
    stated = [config.get(field) for field in ("model_type", "model_name", "tokenizer_class")]
    digest = hashlib.sha256(repr([CACHE_FORMAT, version("transformers"), version("tokenizers"), stated]).encode())
    for path in sorted(path for pattern in TOKENIZER_FILES for path in files.path.glob(pattern) if path.is_file()):
        try:
            digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
        except OSError as error:
            raise ModelError(f"{files.name}: cannot read {path.name}: {error}") from error
    return digest.hexdigest()[:32]
