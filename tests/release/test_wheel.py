"""An installed specdec has every file that it reads: C sources, the page, tables and manifests."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("specdec_core", "deployments")


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_both_packages_and_nothing_else(tmp_path):
    source = tmp_path / "source"  # a copy, since a stale build folder or egg-info would hide a missing file
    for name in (*PACKAGES, "tests", "benchmarks"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = (file for name in PACKAGES for file in (source / name).rglob("*") if file.is_file())
    expected = {file.relative_to(source).as_posix() for file in files}
    assert {".c", ".h", ".html", ".js", ".toml", ".jsonl"} <= {Path(name).suffix for name in expected}

    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
