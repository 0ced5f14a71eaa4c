"""Finds a model that Ollama has on this disk, from its name in `ollama list`."""

import os
from pathlib import Path
from typing import Annotated, Any

import pydantic

from specdec_core.errors import ModelError

PREFIX = "ollama:"
DEFAULT_HOST, DEFAULT_NAMESPACE, DEFAULT_TAG = "registry.ollama.ai", "library", "latest"
MEDIA_TYPE = "application/vnd.ollama.image."
OPTION_NAMES = {"repeat_penalty": "repetition_penalty"}  # where generation_config.json's name is another


class _Layer(pydantic.BaseModel):
    media_type: str = pydantic.Field(alias="mediaType")
    digest: Annotated[str, pydantic.Field(pattern="^sha256:[0-9a-f]{64}$")]


class _Manifest(pydantic.BaseModel):
    layers: list[_Layer]


def find(name: str) -> tuple[Path, dict[str, Any]]:
    """The GGUF file of `ollama:NAME[:TAG]`, and the parameters of its Modelfile."""
    path, _, tag = name.removeprefix(PREFIX).partition(":")
    parts = path.split("/")
    omitted = [DEFAULT_HOST, DEFAULT_NAMESPACE][: max(3 - len(parts), 0)]
    manifest = Path("manifests", *omitted, *parts, tag or DEFAULT_TAG)
    store = next((store for store in _stores() if os.path.isfile(store / manifest)), None)
    if store is None:
        found = ", ".join(_installed()) or "none, so set OLLAMA_MODELS if they are kept elsewhere"
        raise ModelError(f"Ollama has no model {name.removeprefix(PREFIX)!r} on this disk. It has: {found}.")
    try:
        layers = _Manifest.model_validate_json((store / manifest).read_bytes()).layers
        blobs = {
            each.media_type.removeprefix(MEDIA_TYPE): store / "blobs" / each.digest.replace(":", "-") for each in layers
        }
        stated = blobs["params"].read_bytes() if "params" in blobs else b"{}"
        parameters = pydantic.TypeAdapter(dict[str, Any]).validate_json(stated)
    except pydantic.ValidationError as error:
        raise ModelError(f"{store / manifest} is damaged: {error.errors()[0]['msg']}. Pull the model again.") from None
    if "adapter" in blobs:
        raise ModelError(f"{name} applies a LoRA adapter to its weights, which is not supported.")
    if "model" not in blobs:
        raise ModelError(f"{name} has no GGUF weights on this disk. It may be a cloud model, or one for MLX.")
    return blobs["model"], {OPTION_NAMES.get(key, key): value for key, value in parameters.items()}


def _stores() -> list[Path]:
    """Where the user's own Ollama keeps its models, and where the Linux service does."""
    if stated := os.environ.get("OLLAMA_MODELS"):
        return [Path(stated).expanduser()]
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]


def _installed() -> list[str]:
    names = []
    for folder in (store / "manifests" for store in _stores() if os.access(store, os.R_OK)):
        for manifest in folder.glob("*/*/*/*"):
            model = manifest.parent.relative_to(folder).as_posix()
            model = model.removeprefix(f"{DEFAULT_HOST}/").removeprefix(f"{DEFAULT_NAMESPACE}/")
            names.append(f"{model}:{manifest.name}")
    return sorted(names)
