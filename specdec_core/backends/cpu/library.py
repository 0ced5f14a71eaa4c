"""Builds kernels.c once for each processor, and mirrors its structs."""

import ctypes
import functools
import hashlib
import logging
import os
import subprocess
import tempfile
from ctypes import c_double, c_long, c_void_p
from pathlib import Path

import torch

from specdec_core.backends.hardware import processor_features

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, torch.uint8: 4}
LANES = 8
PANEL = 16
MAX_HEAD_DIM = 256


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_long, "num_inputs num_outputs format")


class KvLayer(ctypes.Structure):
    _fields_ = _fields(c_void_p, "keys values key_scales value_scales rotation unrotation levels") + _fields(
        c_long, "num_heads head_dim format"
    )


class Batch(ctypes.Structure):
    _fields_ = _fields(c_void_p, "positions slots starts page_table") + _fields(
        c_long, "num_tokens num_sequences max_pages"
    )


class Attention(ctypes.Structure):
    _fields_ = _fields(c_long, "num_heads window") + _fields(c_double, "scale")


class Layer(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(Matrix, "qkv out gate_up down")
        + _fields(Attention, "attention")
    )


class Decoder(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "layers final_norm frequencies")
        + _fields(c_long, "num_layers num_frequencies")
        + _fields(c_double, "rotary_scale epsilon")
    )


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def call(name: str, *arguments: torch.Tensor | ctypes.Structure | ctypes.Array | int) -> None:
    """Run an entry point of kernels.c on torch's threads, with the GIL released. Tensors must be contiguous."""
    getattr(_load(), name)(*map(_as_c, arguments), c_long(torch.get_num_threads()))


def is_available() -> bool:
    return _load() is not None


def _as_c(argument: torch.Tensor | ctypes.Structure | ctypes.Array | int) -> object:
    if isinstance(argument, torch.Tensor):
        return c_void_p(argument.data_ptr())
    return c_long(argument) if isinstance(argument, int) else ctypes.byref(argument)


@functools.cache
def _load() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(_build()))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("The native CPU kernels could not be built: %s", getattr(error, "stderr", None) or error)
        return None


def _build() -> Path:
    command = [*os.environ.get("CC", "cc").split(), *FLAGS]
    recipe = [*command, processor_features(), *(path.read_text() for path in sorted(SOURCES.glob("*.[ch]")))]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specdec"
    library = folder / f"kernels-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # replicas may build at the same moment
            built = Path(scratch) / library.name
            subprocess.run(
                [*command, SOURCES / "kernels.c", "-o", built, "-lm"], check=True, capture_output=True, text=True
            )
            built.replace(library)
    return library
