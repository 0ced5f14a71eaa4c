"""Find a model's files, in a folder or on the hub, and download only those that are needed."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import safetensors
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from specdec_core.errors import ModelError
from specdec_core.settings import ModelSettings

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# By name, because repositories also hold the same weights as ONNX, GGUF and pickles.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    SHARD_INDEX,
    *TOKENIZER_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
# Behind a firewall that drops packets, a download waits and retries for minutes before it looks in the cache.
HUB_TIMEOUT_S = 10


class LateProgressBar(tqdm):
    """Appears only after a second, so that a model already in the cache prints nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1.0, "leave": False})


@dataclass(frozen=True)
class ModelFiles:
    """A folder that holds a model's config and tokenizer, and has or can get its weights."""

    name: str
    path: Path
    commit: str | None  # None: a folder of the user's
    sizes: dict[str, int]  # in bytes, of every file that the model has, downloaded or not

    @property
    def revision(self) -> str:
        """The commit, or a digest that changes when a folder's config or weights do."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256((self.path / "config.json").read_bytes())
        for name in self.weight_files():
            digest.update(_sample(self.path / name))
        return digest.hexdigest()[:16]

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

    def weight_files(self) -> list[str]:
        if SINGLE_FILE in self.sizes:
            return [SINGLE_FILE]
        if shards := self.read_json(SHARD_INDEX).get("weight_map"):
            return sorted(set(shards.values()))
        self.refuse_gguf()
        raise ModelError(
            f"{self.name} has no {SINGLE_FILE} and no {SHARD_INDEX}. Only safetensors weights are loaded: "
            "convert others with transformers' save_pretrained."
        )

    def refuse_gguf(self) -> None:
        if any(name.endswith(".gguf") for name in self.sizes):
            raise ModelError(
                f"{self.name} is in GGUF format. GGUF and quantised weights are not supported: "
                "name the original safetensors checkpoint."
            )

    def download_weights(self) -> None:
        """Make sure that every shard is here."""
        if self.commit and (missing := self._missing_weights()):
            needed_bytes = sum(self.sizes.get(name, 0) for name in missing)
            if needed_bytes > (free_bytes := shutil.disk_usage(self.path).free):
                raise ModelError(
                    f"{self.name} needs {format_bytes(needed_bytes)} of disk, and {format_bytes(free_bytes)} is free "
                    f"under {hub.constants.HF_HUB_CACHE}. Free some, or set HF_HOME to a larger disk."
                )
            _snapshot(self.name, self.commit, missing)
        if missing := self._missing_weights():
            advice = " The hub could not be reached to complete the download." if self.commit else ""
            raise ModelError(f"{self.name} lacks {len(missing)} of its weight files, such as {missing[0]}.{advice}")

    def tensor_names(self) -> list[str] | None:
        """None while the weights are one file that has not been downloaded."""
        if self._missing_weights():
            return list(self.read_json(SHARD_INDEX).get("weight_map", ())) or None
        return [name for file in self.weight_files() for name in self._tensor_names_in(file)]

    def _missing_weights(self) -> list[str]:
        return [name for name in self.weight_files() if not (self.path / name).is_file()]

    def _tensor_names_in(self, file: str) -> list[str]:
        try:
            with safetensors.safe_open(self.path / file, framework="numpy") as tensors:
                return list(tensors.keys())
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"{self.name}: {file} is damaged or cut short ({error}). Download it again.") from error


def locate(settings: ModelSettings) -> ModelFiles:
    """Find the model, downloading all but its weights."""
    name = settings.model
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if settings.revision is not None:
            raise ModelError(f"{name} is a folder, which has no revision {settings.revision!r}.")
        return ModelFiles(name, folder.resolve(), None, _sizes_in(folder))
    if folder.is_file():
        raise ModelError(f"{name} is a file. Name the folder with config.json; GGUF files are not supported.")
    patterns = [*SMALL_FILES, "*.py"] if settings.trust_remote_code else list(SMALL_FILES)
    snapshot = _snapshot(name, settings.revision, patterns)
    commit = snapshot.name
    return ModelFiles(name, snapshot, commit, _sizes_on_hub(name, commit) | _sizes_in(snapshot))


def format_bytes(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The cache's folder for one commit. Without a connection, that is what the revision last pointed to."""
    try:
        folder = hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            local_files_only=not _hub_answers(name),
            tqdm_class=LateProgressBar,
        )
    except hub_errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)  # other tools fetch fewer files; what matters is checked by name
    except (OSError, hub_errors.HTTPError, hub_errors.HFValidationError) as error:
        raise ModelError(_explain(error, name, revision)) from error
    return Path(folder)


def _hub_answers(name: str) -> bool:
    try:
        hub.HfApi().model_info(name, expand=["sha"], timeout=HUB_TIMEOUT_S)
    except hub_errors.HfHubHTTPError:
        return True  # a refusal, which the download will meet again and explain
    except (hub_errors.OfflineModeIsEnabled, hub_errors.HTTPError):
        return False
    return True


def _explain(error: Exception, name: str, revision: str | None) -> str:
    cause = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, hub_errors.HfHubHTTPError) else None
    if isinstance(error, hub_errors.HFValidationError):
        return f"{name!r} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if isinstance(cause, hub_errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at {hub.constants.ENDPOINT}/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}."
    if status in (401, 403, 404):
        return (
            f"{name} is not a folder, and the hub has no such model for you. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        why = "HF_HUB_OFFLINE is set" if hub.constants.HF_HUB_OFFLINE else "the hub cannot be reached"
        if commits := _cached_commits(name):
            return (
                f"Revision {revision or 'main'!r} of {name} is not in the cache, and {why}. "
                f"Set `revision` to one that is: {', '.join(commits)}."
            )
        return f"{name} is not a folder and is not in the cache, and {why}."
    return f"Cannot download {name}: {error}"


def _cached_commits(name: str) -> list[str]:
    snapshots = Path(hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    return sorted(path.name for path in snapshots.glob("*"))


def _sizes_in(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("*") if path.is_file()}


def _sizes_on_hub(name: str, commit: str) -> dict[str, int]:
    try:
        return {file.path: file.size for file in hub.get_cached_repo_tree(name, revision=commit)}
    except hub_errors.CachedRepoTreeNotFoundError:
        return {}


def _sample(path: Path, num_pieces: int = 16, piece_bytes: int = 4096) -> bytes:
    """Pieces from all over a file: enough to tell two fine-tunes apart without reading gigabytes."""
    if not path.is_file():
        return b""
    size = path.stat().st_size
    pieces = [str(size).encode()]
    with path.open("rb") as file:
        for index in range(num_pieces):
            file.seek(size * index // num_pieces)
            pieces.append(file.read(piece_bytes))
    return b"".join(pieces)
