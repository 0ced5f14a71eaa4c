"""Where work that need not be done twice is kept. Deleting the folder only makes the next start slower."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specdec"
