"""A model that has been found and judged fit to serve, before any of it is loaded."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdec_core.errors import ModelError
from specdec_core.models import support
from specdec_core.models.files import ModelFiles, format_bytes, locate
from specdec_core.settings import ModelSettings


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str  # as the user gave it
    path: Path  # the folder to load from
    revision: str  # the commit, or a digest of a folder
    config: Any  # transformers' config of the whole checkpoint
    text_config: Any  # that of its text model: the same, unless the checkpoint is multimodal
    weight_bytes: int  # on disk
    context_length: int  # the least of the model's own, any cap and the setting
    notes: tuple[str, ...]  # what an operator should be told at load
    eos_token_ids: frozenset[int]
    has_mtp_head: bool
    trust_remote_code: bool = False

    @property
    def num_parameters(self) -> int:
        """Estimated from the size on disk, so that it is known before the download."""
        dtype = self.config.dtype or self.text_config.dtype
        return self.weight_bytes // (dtype.itemsize if dtype else 4)


def fetch(settings: ModelSettings, *, weights: bool = True) -> Checkpoint:
    """Find or download a model. One that cannot be served is refused before its weights are downloaded."""
    files = locate(settings)
    config = _read_config(files, settings.trust_remote_code)
    text_config = config.get_text_config()
    context_length, notes = _context_length(settings, text_config)
    if text_config.model_type not in support.TESTED_FAMILIES:
        notes.append(f"{text_config.model_type} is not one of the tested families.")
    if weights:
        files.download_weights()
    return Checkpoint(
        name=settings.model,
        path=files.path,
        revision=files.revision,
        config=config,
        text_config=text_config,
        weight_bytes=sum(files.sizes.get(name, 0) for name in files.weight_files()),
        context_length=context_length,
        notes=tuple(notes),
        eos_token_ids=_eos_token_ids(files, config),
        has_mtp_head=_has_mtp_head(text_config, files.tensor_names()),
        trust_remote_code=settings.trust_remote_code,
    )


def ensure_fits(checkpoint: Checkpoint, needed_bytes: int, free_bytes: int, device: str) -> None:
    """Explain a model that is too large for its device, rather than let it run out of memory half loaded."""
    if needed_bytes <= free_bytes:
        return
    missing = ["quantised weights", "a model across several GPUs"]
    if support.has_experts(checkpoint.text_config):
        missing.append("streaming experts from host memory or disk")
    raise ModelError(
        f"{checkpoint.name} needs {format_bytes(needed_bytes)} on {device}, which has {format_bytes(free_bytes)} free. "
        f"Choose a smaller model, a 16-bit `dtype` or a larger device. Not supported: {'; '.join(missing)}."
    )


def num_mtp_layers(text_config: Any) -> int:
    """As the config declares it. Qwen3.5 has its own name for the field."""
    return getattr(text_config, "mtp_num_hidden_layers", None) or getattr(text_config, "num_mtp_layers", None) or 0


def _read_config(files: ModelFiles, trust_remote_code: bool) -> Any:
    raw_config = files.read_json("config.json")
    if not raw_config:
        files.refuse_gguf()
        raise ModelError(f"{files.name} has no config.json, so it is not a transformers checkpoint.")
    support.refuse_by_format(files.name, raw_config)

    import transformers  # takes seconds, which a mistyped name should not have to wait for

    model_type = str(raw_config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" not in raw_config:
            raise ModelError(f"{files.name} has the model type {model_type!r}, which transformers does not know.")
        if not trust_remote_code:
            raise ModelError(f"{files.name} needs its own Python code. Read it, then set `trust_remote_code`.")
    try:
        config = transformers.AutoConfig.from_pretrained(files.path, trust_remote_code=trust_remote_code)
    except Exception as error:  # each config class validates in its own way
        raise ModelError(f"{files.name}: config.json is not valid: {error}") from error
    support.refuse_by_architecture(files.name, config)
    return config


def _context_length(settings: ModelSettings, text_config: Any) -> tuple[int, list[str]]:
    length = getattr(text_config, "max_position_embeddings", None) or settings.context_length
    if not length:
        raise ModelError(f"{settings.model} does not state its context length. Set `context_length`.")
    notes = []
    if (cap := min(support.context_caps(text_config), default=None)) and cap[0] <= length:
        length, reason = cap
        notes.append(f"The context is capped at {length} tokens, where {reason}.")
    if settings.context_length is not None and settings.context_length > length:
        notes.append(f"context_length {settings.context_length} is more than the model allows; using {length}.")
    return min(length, settings.context_length or length), notes


def _eos_token_ids(files: ModelFiles, config: Any) -> frozenset[int]:
    """Every end token that the checkpoint names anywhere: chat models often list the end of a turn in one place."""
    ids: set[int] = set()
    for stated in (
        files.read_json("generation_config.json").get("eos_token_id"),
        getattr(config, "eos_token_id", None),
        getattr(config.get_text_config(), "eos_token_id", None),
    ):
        ids.update([stated] if isinstance(stated, int) else stated or ())
    eos_token = files.read_json("tokenizer_config.json").get("eos_token")
    added_tokens = files.read_json("tokenizer.json").get("added_tokens", ())
    return frozenset(ids | {token["id"] for token in added_tokens if token["content"] == eos_token})


def _has_mtp_head(text_config: Any, tensor_names: list[str] | None) -> bool:
    """Fine-tunes often keep the config's field and drop the weights, so the weights decide once they are known."""
    if not num_mtp_layers(text_config):
        return False
    head = re.compile(rf"(^|\.)mtp[._]|^model\.layers\.{text_config.num_hidden_layers}\.")
    return tensor_names is None or any(head.search(name) for name in tensor_names)
