"""The tensors in safetensors files, and reading parts of them.

The `safetensors` package validates each file, but does not read for us: with `mmap` every page that was read stays in
the process, and with `pread` each slice costs its whole tensor.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors
import torch

from specdec_core.errors import ModelError
from specdec_core.models.layers.base import Shape
from specdec_core.weights.checks import wrong_shape
from specdec_core.weights.disk import Extent, count_read, read_into
from specdec_core.weights.interface import ALL_ROWS

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U32": torch.int32,  # only ever a word of packed bits
}
WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer)\.)+")  # publishers differ in these
EAGLE_LAYER = re.compile(r"^midlayer\.")  # its authors' name for a head's one layer


@dataclass(frozen=True, slots=True)
class FileTensor:
    name: str
    path: Path
    offset: int  # in bytes
    dtype: str
    shape: Shape

    def expect(self, dtypes: Sequence[str], shape: Shape | None = None) -> "FileTensor":
        """Check the type and shape, and return the tensor. It is reshaped if it differs only in dimensions of 1."""
        if self.dtype not in dtypes:
            raise ModelError(f"{self.name} has the type {self.dtype}, and must have {' or '.join(dtypes)}.")
        if shape is None or shape == self.shape:
            return self
        if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
            raise wrong_shape(self.name, self.shape, shape)
        return replace(self, shape=shape)

    def unstacked(self, index: int, count: int) -> "FileTensor":
        """One of the `count` tensors that are stacked in this one."""
        self.expect(list(DTYPES))
        if self.shape[:1] != (count,):
            raise ModelError(f"{self.name} has the shape {list(self.shape)}, where {count} experts are called for.")
        return replace(self, offset=self.offset + index * self._row_bytes, shape=self.shape[1:])

    def read(self, rows: slice = ALL_ROWS) -> torch.Tensor:
        span = range(self.shape[0])[rows]
        data = torch.empty(len(span) * self._row_bytes, dtype=torch.uint8)
        with _reading(self.path):
            if not read_into(self.path, self.offset + span.start * self._row_bytes, data.numpy()):
                raise ValueError(f"it ends within {self.name}")
        return data.view(DTYPES[self.dtype]).view(len(span), *self.shape[1:])

    def read_transposed(self, columns: slice = ALL_ROWS) -> torch.Tensor:
        """Columns of a matrix, as rows. They lie all over it, so it is mapped for as long as the copy takes."""
        dtype = DTYPES[self.dtype]
        with _reading(self.path):
            mapped = np.memmap(self.path, f"i{dtype.itemsize}", "r", self.offset, self.shape)
        count_read(mapped[:, columns].nbytes)
        return torch.from_numpy(np.array(mapped[:, columns])).view(dtype).T.contiguous()

    def is_zero(self) -> bool:
        return self.dtype in DTYPES and bool(self.shape) and not self.read().float().any()

    def extent(self, first_row: int) -> Extent:
        return Extent(self.path, self.offset + first_row * self._row_bytes, DTYPES[self.dtype])

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPES[self.dtype].itemsize


class SafetensorsFiles:
    """The tensors of some files, by name. As in transformers, a name in several files means the last one's."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.tensors: dict[str, FileTensor] = {}  # by name, with no wrappers
        self.used: set[str] = set()  # the names that `find` has been asked for
        self.written_by_mlx = False
        for path in map(Path, paths):
            with _reading(path), safetensors.safe_open(path, "pt", backend="pread"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
            self.written_by_mlx |= (header.pop("__metadata__", None) or {}).get("format") == "mlx"
            for name, entry in header.items():
                tensor = FileTensor(name, path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
                self.tensors[EAGLE_LAYER.sub("layers.0.", WRAPPERS.sub("", name))] = tensor

    def find(self, name: str) -> FileTensor | None:
        self.used.add(name)
        return self.tensors.get(name)


@dataclass(frozen=True, slots=True)
class StoredModule:
    """The tensors that make up one matrix or norm, such as its `weight`, `scales` and `bias`."""

    files: SafetensorsFiles
    name: str
    expert: tuple[int, int] | None = None  # which of how many, if the experts are stacked

    def get(self, part: str) -> FileTensor | None:
        tensor = self.files.find(f"{self.name}.{part}")
        if tensor is None:  # a bare parameter: `up_proj`, `up_proj_scale_inv` and `up_proj_bias`
            tensor = self.files.find(self.name + f"_{part}".removeprefix("_weight"))
        return tensor.unstacked(*self.expert) if tensor and self.expert else tensor

    def __getitem__(self, part: str) -> FileTensor:
        if tensor := self.get(part):
            return tensor
        raise ModelError(f"The checkpoint lacks some of its weights, such as {self.name}.{part}.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot read {path.name}: {error}") from error
    except (ValueError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path.name} is damaged or cut short ({error}). Download it again.") from error
