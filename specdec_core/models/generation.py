"""What a checkpoint's makers say about generating from it, in generation_config.json or a GGUF header."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from specdec_core.models.families.config import Config, invalid

# generation_config.json's name for each sampling option, and its key in a GGUF header.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
GGUF_KEYS = SAMPLING_KEYS | {"suppress_tokens": "tokenizer.ggml.suppress_tokens"}


def from_gguf(metadata: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """A GGUF header's values, as generation_config.json would state them."""
    stated = {name: metadata[key] for name, key in GGUF_KEYS.items() if key in metadata}
    stated = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in stated.items()}
    return Config(stated | dict(overrides))


def sampling_defaults(config: Config) -> dict[str, Any]:
    stated = {name: config.get(name) for name in SAMPLING_KEYS if config.get(name) is not None}
    if config.get("do_sample") is False:
        stated["temperature"] = 0
    return stated


def suppressed_token_ids(config: Config, vocab_size: int) -> tuple[int, ...]:
    """The ids in `suppress_tokens`, and the entries of `bad_words_ids` that are one token long."""
    words = [word for word in config.entries("bad_words_ids") if isinstance(word, list) and len(word) == 1]
    ids = config.entries("suppress_tokens") + [word[0] for word in words]
    if any(type(each) is not int for each in ids):
        raise invalid("suppress_tokens", ids, "a list of token ids")
    return tuple(sorted({each for each in ids if 0 <= each < vocab_size}))
