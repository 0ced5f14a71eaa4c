"""A home folder for the Ray heads that tests and benchmarks start, which keeps them from contacting other machines."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def home_for_ray() -> Iterator[str]:
    """A home folder to start a head in. It asks cloud metadata addresses where it runs, unless it finds this file."""
    with tempfile.TemporaryDirectory(prefix="specdec-ray-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield home


@contextmanager
def moved_home(home: str) -> Iterator[None]:
    """Processes started in here have `home` as theirs, and still find the user's packages, caches and hub token."""
    os.environ["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    users_home, os.environ["HOME"] = os.path.expanduser("~"), home
    try:
        yield
    finally:
        os.environ["HOME"] = users_home
