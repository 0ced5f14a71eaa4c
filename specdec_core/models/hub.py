"""Download from the hub into its cache, work from that cache when there is no connection, and explain a refusal."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import filter_repo_objects, tqdm

from specdec_core.errors import ModelError

# Behind a firewall that drops packets, a download waits and retries for minutes before it looks in the cache.
HUB_TIMEOUT_S = 10
CONFIG = "config.json"

# A repository of GGUF files is listed by downloading none of them.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)


class LateProgressBar(tqdm):
    """Appears only after a second, so that a model already in the cache prints nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1.0, "leave": False})


def download(repo: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The cache's folder for one commit. Without a connection, that is what the revision last pointed to."""
    try:
        if revision and _is_cached(repo, revision, patterns):
            return _snapshots(repo) / revision
        latest = _latest_commit(repo, revision)
        if latest and _is_cached(repo, latest, patterns) and _cached_commit(repo, revision) == latest:
            return _snapshots(repo) / latest
        is_online = latest is not None
        folder = hub.snapshot_download(
            repo,
            revision=_served_commit(repo, revision) if is_online and CONFIG in patterns else revision,
            allow_patterns=list(patterns),
            local_files_only=not is_online,
            tqdm_class=LateProgressBar,
        )
    except hub_errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)  # other tools fetch fewer files; what matters is checked by name
    except (OSError, hub_errors.HTTPError, hub_errors.HFValidationError) as error:
        raise ModelError(_explain(error, repo, revision)) from error
    return Path(folder)


def file_sizes(repo: str, commit: str) -> dict[str, int]:
    """The size in bytes of every file of a commit that `download` has seen online."""
    try:
        return {file.path: file.size for file in hub.get_cached_repo_tree(repo, revision=commit)}
    except hub_errors.CachedRepoTreeNotFoundError:
        return {}


def hub_cache() -> Path:
    return Path(hub.constants.HF_HUB_CACHE).expanduser()


def _snapshots(repo: str) -> Path:
    return hub_cache() / f"models--{repo.replace('/', '--')}" / "snapshots"


def _is_cached(repo: str, revision: str | None, patterns: Sequence[str]) -> bool:
    """A commit never changes, so the hub need not be asked about one whose files are here."""
    if not (revision and re.fullmatch("[0-9a-f]{40}", revision) and (_snapshots(repo) / revision).is_dir()):
        return False
    listed = file_sizes(repo, revision)
    wanted = filter_repo_objects(listed, allow_patterns=list(patterns))
    return bool(listed) and all((_snapshots(repo) / revision / name).is_file() for name in wanted)


def _served_commit(repo: str, revision: str | None) -> str | None:
    """The commit that the hub serves config.json from. A mirror's API can name a newer one than it has files for."""
    try:
        return Path(hub.hf_hub_download(repo, CONFIG, revision=revision, tqdm_class=LateProgressBar)).parent.name
    except hub_errors.RemoteEntryNotFoundError:
        return revision


def _latest_commit(repo: str, revision: str | None) -> str | None:
    """The commit that the hub has for a revision. Empty if it refuses, and None if it cannot be reached."""
    try:
        return hub.HfApi().model_info(repo, revision=revision, expand=["sha"], timeout=HUB_TIMEOUT_S).sha or ""
    except hub_errors.HfHubHTTPError:
        return ""  # the download will meet this again, and explain it
    except (hub_errors.OfflineModeIsEnabled, hub_errors.HTTPError):
        return None


def _cached_commit(repo: str, revision: str | None) -> str | None:
    """The commit that a branch or a tag stands for when the hub cannot be reached."""
    ref = _snapshots(repo).with_name("refs") / (revision or "main")
    return ref.read_text() if ref.is_file() else None


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    cause = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, hub_errors.HfHubHTTPError) else None
    if isinstance(error, hub_errors.HFValidationError):
        return f"{repo!r} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if isinstance(cause, hub_errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms at {hub.constants.ENDPOINT}/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}."
    if status in (401, 403, 404):
        return (
            f"{repo} is not a folder, and the hub has no such model for you. Check the spelling; "
            "for a private or gated model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        why = "HF_HUB_OFFLINE is set" if hub.constants.HF_HUB_OFFLINE else "the hub cannot be reached"
        if commits := sorted(path.name for path in _snapshots(repo).glob("*")):
            return (
                f"Revision {revision or 'main'!r} of {repo} is not in the cache, and {why}. "
                f"Set `revision` to one that is: {', '.join(commits)}."
            )
        return f"{repo} is not a folder and is not in the cache, and {why}."
    return f"Cannot download {repo}: {error}"
