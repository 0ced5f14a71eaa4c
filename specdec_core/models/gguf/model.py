"""Describes the model in a GGUF file, and checks that it can be served."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from specdec_core.errors import ModelError
from specdec_core.models.families import spec_of
from specdec_core.models.gguf import ollama
from specdec_core.models.gguf.architectures import config_of, read_factors
from specdec_core.models.gguf.header import Header, read_header
from specdec_core.models.gguf.keys import refuse_unread_keys
from specdec_core.models.gguf.layout import StoredRows, locate_tensors
from specdec_core.models.gguf.tokenizer import build_tokenizer, read_vocabulary
from specdec_core.models.layers import Attention, Experts, Layer
from specdec_core.models.spec import ModelSpec
from specdec_core.models.tokenizer import ModelTokenizer

ROPE_DIVISORS = "rope_freqs.weight"
# Read with the config, or an MTP layer's copies of what the model has.
UNLISTED_TENSORS = ("rope_freqs.", "rope_factors_", ".nextn.embed_tokens.", ".nextn.shared_head_head.")


@dataclass(frozen=True, kw_only=True, eq=False)
class GgufModel:
    header: Header
    config: dict[str, Any]  # as config.json would have it, `max_position_embeddings` included. Shared: do not edit it
    spec: ModelSpec  # use this, and not `spec_of(config)`. It has MTP layers only if the file has their weights
    stored: dict[str, StoredRows]  # where each of the spec's tensors is
    num_parameters: int
    eos_token_ids: frozenset[int]

    @functools.cached_property
    def tokenizer(self) -> ModelTokenizer:
        """The tokenizer and chat template, built without importing transformers. Shared: do not change it."""
        return build_tokenizer(self.header.metadata)


def read_gguf(files: Sequence[Path], mtp_files: Sequence[Path] = ()) -> GgufModel:
    """Read one file's header, or those of all its parts. The result is cached until a file changes.

    `mtp_files` is a side file with the model's MTP layers. Raises `ModelError` for a file that cannot be served.
    """
    try:
        stamps = tuple((status.st_size, status.st_mtime_ns) for status in map(Path.stat, [*files, *mtp_files]))
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if mtp_files:
        return _with_mtp_layers(tuple(files), tuple(mtp_files), stamps)
    return _read(tuple(files), stamps)


@functools.lru_cache(maxsize=4)
def _read(files: tuple[Path, ...], stamps: object) -> GgufModel:
    header = ollama.as_llama_cpp(read_header(files))
    name, config = header.metadata.file_name, config_of(header)
    if config["mtp_num_hidden_layers"] and not any(tensor.startswith("blk.0.") for tensor in header.tensors):
        raise ModelError(
            f"{name} holds a model's MTP layers alone. Name that model's file, and keep this one beside it."
        )
    try:
        spec = spec_of(config)
    except ModelError as error:
        raise ModelError(f"{name} is damaged. {error}") from error
    if spec is None:
        raise ModelError(f"{name} is not supported: it is a {config['model_type']} of a kind that is not known.")
    if header.metadata.get("{arch}.expert_count", int, 0) and not spec.blocks(Experts):  # Mixtral
        raise ModelError(f"{name} is not supported: it is a {spec.family} with experts.")
    refuse_unread_keys(header.metadata)
    if ROPE_DIVISORS in header.tensors:
        divisors = read_factors(header, ROPE_DIVISORS, config["head_dim"] // 2)
        spec = replace(spec, layers=tuple(_with_rope_factors(layer, divisors) for layer in spec.layers))

    # A tensor that nothing reads would be a part of the model that is not computed.
    stored = locate_tensors(header, spec)
    read = {rows.tensor.name for rows in stored.values()}
    for index, attention in spec.blocks(Attention).items():
        if not attention.has_own_kv:  # files keep these all the same
            read |= {f"blk.{index}.attn_{name}.weight" for name in ("k", "v", "k_norm")}
    for unread in sorted({tensor.name for tensor in header.tensors.values()} - read):
        if not any(part in unread for part in UNLISTED_TENSORS):
            raise ModelError(f"{name} is not supported: a {spec.family} has no use for its tensor {unread}.")
    vocabulary = read_vocabulary(header.metadata)
    if len(vocabulary.tokens) > spec.vocab_size:
        raise header.metadata.invalid("tokenizer.ggml.tokens", f"longer than the embedding's {spec.vocab_size} rows")
    return GgufModel(
        header=header,
        config=config,
        spec=spec,
        stored=stored,
        num_parameters=sum(math.prod(tensor.shape) for tensor in header.tensors.values()),
        eos_token_ids=vocabulary.end_ids,
    )


@functools.lru_cache(maxsize=4)
def _with_mtp_layers(files: tuple[Path, ...], mtp_files: tuple[Path, ...], stamps: object) -> GgufModel:
    """The side file describes the whole model, and holds the blocks after its last layer."""
    model, side = read_gguf(files), read_header(mtp_files)
    spec = spec_of(config_of(side))
    is_same_model = spec and (spec.layers, spec.vocab_size) == (model.spec.layers, model.spec.vocab_size)
    if not (spec and spec.mtp_layers and is_same_model):
        raise ModelError(f"{side.metadata.file_name} does not hold MTP layers for {model.header.metadata.file_name}.")
    refuse_unread_keys(side.metadata)
    header = replace(model.header, tensors={**side.tensors, **model.header.tensors})
    spec = replace(model.spec, mtp_layers=spec.mtp_layers)
    return replace(model, header=header, spec=spec, stored=locate_tensors(header, spec))


def _with_rope_factors(layer: Layer, divisors: list[float]) -> Layer:
    if not isinstance(layer.mixer, Attention) or not (rope := layer.mixer.rope):
        return layer
    if layer.mixer.has_value_norm and layer.mixer.window:  # Gemma 4's divisors are for its full layers
        return layer
    frequencies = np.array(rope.frequencies, np.float32) / np.array(divisors[: len(rope.frequencies)], np.float32)
    rope = replace(rope, frequencies=tuple(frequencies.tolist()))
    return replace(layer, mixer=replace(layer.mixer, rope=rope))
