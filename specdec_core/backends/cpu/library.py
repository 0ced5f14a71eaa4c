"""Compiles csrc/ once for each processor, and calls it."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from specdec_core.backends.hardware import processor_features
from specdec_core.cache import cache_folder

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("csrc")
# Left to itself, a compiler would fuse a multiplication and an addition in one copy of a loop and not in another.
FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-pthread", "-fPIC", "-D_GNU_SOURCE")
THIS_PROCESSOR = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"

Buffer = torch.Tensor | ctypes.Structure | ctypes.Array


def address(buffer: Buffer | None) -> int | None:
    """A pointer for C. The caller keeps the buffer alive."""
    if buffer is None:
        return None
    return buffer.data_ptr() if isinstance(buffer, torch.Tensor) else ctypes.addressof(buffer)


def call(name: str, num_threads: int, *arguments: Buffer | int | None) -> None:
    """Run an entry point of kernels.c, with the GIL released. 0 threads means as many as this thread last used."""
    words = [ctypes.c_void_p(each if isinstance(each, int) else address(each)) for each in (num_threads, *arguments)]
    getattr(load(), name)(*words)


def wake() -> None:
    """Wake the calling thread's workers ahead of a forward. They poll for a millisecond, as they do after any call."""
    if library := load():
        library.wake_workers()


def rest() -> None:
    """Put the calling thread's workers to sleep at once, so that another model has the cores."""
    if library := load():
        library.rest_workers()


def is_available() -> bool:
    return load() is not None


def build_id() -> str:
    """Changes with the kernels' source, the compiler's command and the processor. Empty if there are no kernels."""
    library = load()
    return Path(library._name).stem if library else ""


@functools.cache
def load() -> ctypes.CDLL | None:
    compiler, *options = os.environ.get("CC", "").split() or ["cc"]
    try:
        return ctypes.CDLL(str(build([compiler, THIS_PROCESSOR, *options])))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("The native CPU kernels could not be built: %s", getattr(error, "stderr", None) or error)
        return None


def build(compiler: Sequence[str]) -> Path:
    """Compile the shared library, unless the cache has it already."""
    command = [*compiler, *FLAGS]
    recipe = [*command, processor_features(), *(path.read_text() for path in sorted(SOURCES.glob("*.[ch]")))]
    folder = cache_folder()
    library = folder / f"kernels-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # replicas may build at the same moment
            built = Path(scratch) / library.name
            compile_and_link(command, sorted(SOURCES.glob("*.c")), built, "-shared")
            built.replace(library)
    return library


def compile_and_link(command: Sequence[str], sources: Sequence[Path], output: Path, *link_flags: str) -> None:
    """Compile the sources side by side, with their objects in the output's folder."""

    def run(*arguments: str | Path) -> None:
        subprocess.run([*command, *arguments], check=True, capture_output=True, text=True)

    objects = [output.with_name(f"{source.stem}.o") for source in sources]
    with ThreadPoolExecutor(len(sources)) as pool:
        list(pool.map(lambda source, path: run("-c", source, "-o", path), sources, objects))
    run(*link_flags, *objects, "-o", output, "-lm")
