"""The cache folder, for compiled kernels and converted tokenizers. Deleting it only makes the next start slower."""

import contextlib
import os
from pathlib import Path


def cache_folder() -> Path:
    """The folder, which only this user may enter: it holds code that we load, and says which models were run."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specdec"
    with contextlib.suppress(OSError):  # whoever writes there reports why it cannot
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    return folder
