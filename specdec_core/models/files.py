"""Find a model's files, in a folder or on the hub, and download only those that are needed."""

import fnmatch
import glob
import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors

from specdec_core.errors import ModelError
from specdec_core.models import gguf_names, hub, ollama_store
from specdec_core.settings import ModelSettings

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")  # a tokenizer has at least one
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
# Some quantisers leave config.json as it was, and describe their work in a file of their own.
QUANTISER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
# By name, because repositories also hold the same weights as ONNX, GGUF and pickles.
SMALL_FILES = ("config.json", "generation_config.json", SHARD_INDEX, *QUANTISER_FILES, *TOKENIZER_FILES)
HUB_ADDRESS = re.compile(r"^(https://)?(hf\.co|huggingface\.co)/")


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """A folder that has or can get a model's weights, and holds its config and tokenizer unless they are GGUF."""

    name: str  # as the user gave it
    path: Path
    sizes: dict[str, int]  # in bytes, of every file that the model has, downloaded or not
    repo: str | None = None  # None: a folder of the user's
    gguf_parts: tuple[str, ...] = ()
    mtp_parts: tuple[str, ...] = ()  # of a GGUF side file that holds the model's MTP layers
    generation_overrides: dict[str, Any] = field(default_factory=dict)  # from Ollama's Modelfile

    @property
    def commit(self) -> str | None:
        return self.path.name if self.repo else None

    @property
    def revision(self) -> str:
        """The commit, or a digest that changes when a folder's config or weights do."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256(b"" if self.gguf_parts else (self.path / "config.json").read_bytes())
        for name in self.weight_files():
            digest.update(_sample(self.path / name))
        return digest.hexdigest()[:16]

    @property
    def weight_bytes(self) -> int:
        return sum(self.sizes.get(name, 0) for name in self.weight_files())

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a file, or an empty one if the model has no such file."""
        try:
            content = json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.name}: cannot read {name}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.name}: {name} does not hold a JSON object.")
        return content

    def read_config(self) -> dict[str, Any]:
        """config.json, with a quantiser's own file as its `quantization_config` if it has none."""
        config = self.read_json("config.json")
        for name, method in QUANTISER_FILES.items():
            if config and not config.get("quantization_config") and (stated := self.read_json(name)):
                config["quantization_config"] = {"quant_method": method, **stated}
        return config

    def weight_files(self) -> list[str]:
        """The weight files that transformers would load, whatever else lies beside them."""
        if self.gguf_parts:
            return list(self.gguf_parts)
        stated = self.read_json("config.json").get("transformers_weights")
        name = str(stated or (SINGLE_FILE if SINGLE_FILE in self.sizes else SHARD_INDEX))
        if name.endswith(".safetensors"):
            return [name]
        if isinstance(shards := self.read_json(name).get("weight_map"), dict) and shards:
            listed = sorted(set(map(str, shards.values())))
            # MLX's converter writes new shards, and may leave the original's index beside them.
            present = sorted(fnmatch.filter(self.sizes, "model-*-of-*.safetensors"))
            return present if present and self.sizes.keys().isdisjoint(listed) else listed
        self.refuse_adapter()
        raise ModelError(
            f"{self.name} has no {SINGLE_FILE} and no {SHARD_INDEX}. Only safetensors weights and GGUF are loaded: "
            "convert others with transformers' save_pretrained."
        )

    def refuse_adapter(self) -> None:
        if ADAPTER_CONFIG not in self.sizes:
            return
        if self.repo:
            hub.download(self.repo, self.commit, [ADAPTER_CONFIG])
        adapter = self.read_json(ADAPTER_CONFIG)
        kind = "LoRA" if adapter.get("peft_type", "LORA") == "LORA" else "PEFT"
        raise ModelError(
            f"{self.name} is a {kind} adapter for {adapter.get('base_model_name_or_path') or 'another model'}, and not "
            "a whole model. Merge the two with peft's merge_and_unload, save the result with its tokenizer, "
            "and name that folder."
        )

    def find_side_file(self, kind: str) -> str | None:
        """The GGUF file of this kind, such as `mtp`, that goes with the model."""
        return gguf_names.side_file_for(self.gguf_parts[0], kind, self.sizes, same_name_only=not self.repo)

    def download(self, names: Sequence[str]) -> None:
        """Make sure that these files are here."""
        if self.repo and (missing := self._missing(names)):
            needed_bytes = sum(self.sizes.get(name, 0) for name in missing)
            if needed_bytes > (free_bytes := shutil.disk_usage(hub.hub_cache()).free):
                raise ModelError(
                    f"{self.name} needs {format_bytes(needed_bytes)} of disk, and {format_bytes(free_bytes)} is free "
                    f"under {hub.hub_cache()}. Free some, or set HF_HOME to a larger disk."
                )
            hub.download(self.repo, self.commit, [glob.escape(name) for name in missing])
        if missing := self._missing(names):
            advice = " The hub could not be reached to complete the download." if self.repo else ""
            raise ModelError(f"{self.name} lacks {len(missing)} of its weight files, such as {missing[0]}.{advice}")

    def tensor_names(self) -> list[str] | None:
        """The names in the safetensors files. None while the weights are one file that has not been downloaded."""
        if self._missing(self.weight_files()):
            return list(self.read_json(SHARD_INDEX).get("weight_map", ())) or None
        return [name for file in self.weight_files() for name in self._tensor_names_in(file)]

    def _missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not (self.path / name).is_file()]

    def _tensor_names_in(self, file: str) -> list[str]:
        try:
            with safetensors.safe_open(self.path / file, framework="numpy") as tensors:
                return list(tensors.keys())
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"{self.name}: {file} is damaged or cut short ({error}). Download it again.") from error


def locate(settings: ModelSettings) -> ModelFiles:
    """Find the model, downloading all but its weights."""
    try:
        return _locate(settings)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or settings.model}: {error.strerror}.") from error


def format_bytes(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


def _locate(settings: ModelSettings) -> ModelFiles:
    name = settings.model
    if name.startswith(ollama_store.PREFIX):
        blob, parameters = ollama_store.find(name)
        return replace(_locate_file(name, blob), generation_overrides=parameters)
    source, quant = _split_quant(HUB_ADDRESS.sub("", name))
    place = Path(os.path.expanduser(source))
    if source and place.exists():
        if settings.revision is not None:
            kind = "folder" if place.is_dir() else "file"
            raise ModelError(f"{name} is a {kind}, which has no revision {settings.revision!r}.")
        if place.is_file():
            return _locate_file(name, place)
        files = ModelFiles(name=name, path=place.resolve(), sizes=_sizes_in(place))
    elif gguf_names.is_gguf(source) and (source.count("/") != 1 or place.parent.is_dir()):  # or it may be a hub id
        raise ModelError(f"There is no file {source}. For one on the hub, write REPO:QUANT, such as REPO:Q4_K_M.")
    else:
        patterns = [*SMALL_FILES, "*.py"] if settings.trust_remote_code else SMALL_FILES
        snapshot = hub.download(source, settings.revision, patterns if quant is None else ())
        sizes = hub.file_sizes(source, snapshot.name) | _sizes_in(snapshot)
        files = ModelFiles(name=name, path=snapshot, sizes=sizes, repo=source)

    models = gguf_names.models_among(files.sizes)
    if named := [file for file in files.sizes if Path(file).name == quant and gguf_names.is_gguf(file)]:
        return replace(files, gguf_parts=tuple(gguf_names.parts_of(named[0])))  # which may be a side file
    has_safetensors = "config.json" in files.sizes and any(file.endswith(".safetensors") for file in files.sizes)
    if quant is None and (has_safetensors or not models):
        return files
    is_plain = quant is None and len(models) == 1 and not files.repo
    chosen = models[0] if is_plain else gguf_names.choose(source, models, quant)
    return replace(files, gguf_parts=tuple(gguf_names.parts_of(chosen)))


def _split_quant(name: str) -> tuple[str, str | None]:
    """Split REPO:QUANT. A path that exists is left whole, even with a colon in it."""
    source, _, quant = name.rpartition(":")
    if source and "/" not in quant and not os.path.exists(os.path.expanduser(name)):
        return source, quant
    return name, None


def _locate_file(name: str, file: Path) -> ModelFiles:
    with file.open("rb") as stream:  # Ollama's files have no extension
        if not gguf_names.is_gguf(file.name) and stream.read(4) != b"GGUF":
            raise ModelError(f"{name} is a file, and not a GGUF one. Name the folder with config.json.")
    folder = file.parent.resolve()  # and not the file: in the hub's cache it is a link, and its parts are beside that
    parts = tuple(gguf_names.parts_of(file.name))
    paths = [*(folder / part for part in parts), *folder.glob("*.gguf")]  # with any side files
    sizes = {path.name: path.stat().st_size for path in paths if path.is_file()}
    return ModelFiles(name=name, path=folder, sizes=sizes, gguf_parts=parts)


def _sizes_in(folder: Path) -> dict[str, int]:
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}


def _sample(path: Path, num_pieces: int = 16, piece_bytes: int = 4096) -> bytes:
    """Read pieces from all over a file: enough to tell two fine-tunes apart without reading gigabytes."""
    if not path.is_file():
        return b""
    size = path.stat().st_size
    pieces = [str(size).encode()]
    with path.open("rb") as file:
        for index in range(num_pieces):
            file.seek(size * index // num_pieces)
            pieces.append(file.read(piece_bytes))
    return b"".join(pieces)
