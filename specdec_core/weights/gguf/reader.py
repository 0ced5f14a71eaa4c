"""Rows of a GGUF file's tensors, in our order. They are read and not mapped, so none stay in the process's memory."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from specdec_core.errors import ModelError
from specdec_core.models.gguf.header import TensorInfo
from specdec_core.models.gguf.layout import StoredRows
from specdec_core.models.gguf.model import GgufModel
from specdec_core.weights.disk import Extent, read_into
from specdec_core.weights.gguf.blocks import decode
from specdec_core.weights.interface import ALL_ROWS
from specdec_core.weights.matrices import IntegerMatrix, Stored

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64}


class GgufWeights:
    """Implements `Weights`. Any thread may call it."""

    def __init__(self, model: GgufModel) -> None:
        self._sources = model.stored

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def shape(self, name: str) -> tuple[int, ...]:
        return self._source(name).shape

    def read(self, name: str, rows: slice = ALL_ROWS) -> Stored:
        source = self._source(name)
        tensor, order = source.tensor, source.row_order
        indices = np.arange(*rows.indices(source.shape[0])) if order is None else order[rows].astype(np.int64)
        raw = _read_rows(tensor, source.first_row + indices, tensor.num_bytes(math.prod(source.shape[1:])))
        column_order = None
        if (heads := source.head_order) is not None:
            head_dim = source.shape[1] // len(heads)
            if tensor.num_bytes(head_dim) * len(heads) == raw.shape[1]:  # a head is whole blocks, which can be moved
                raw = raw.reshape(len(raw), len(heads), raw.shape[1] // len(heads)).take(heads, 1).reshape(raw.shape)
            else:
                column_order = torch.arange(source.shape[1]).view(-1, head_dim)[heads.argsort()].flatten()
        if dtype := DTYPES.get(tensor.type.name):
            return torch.from_numpy(raw.view(f"i{dtype.itemsize}")).view(dtype).view(len(raw), *source.shape[1:])
        matrix = replace(decode(raw, tensor.type), column_order=column_order)
        _check_scales(tensor, matrix)
        return matrix

    def extent(self, name: str) -> Extent | None:
        source = self._source(name)
        tensor, dtype = source.tensor, DTYPES.get(source.tensor.type.name)
        if source.head_order is not None:
            return None
        offset = tensor.offset + source.first_row * tensor.num_bytes(source.shape[1])
        return Extent(tensor.path, offset, dtype or torch.uint8, None if dtype else tensor.type.name, source.row_order)

    def _source(self, name: str) -> StoredRows:
        if name not in self._sources:
            raise ModelError(f"{self._sources['norm'].tensor.path.name} has no tensor for {name}.")
        return self._sources[name]


def _read_rows(tensor: TensorInfo, indices: np.ndarray, row_bytes: int) -> np.ndarray:
    """uint8 [rows, row_bytes], with one read for each stretch of rows that are neighbours in the file."""
    stored = np.sort(indices)
    rows = np.empty((len(stored), row_bytes), np.uint8)
    starts = np.flatnonzero(np.diff(stored, prepend=-2) != 1).tolist()
    try:
        for start, end in pairwise([*starts, len(stored)]):
            if not read_into(tensor.path, tensor.offset + int(stored[start]) * row_bytes, rows[start:end]):
                raise ModelError(f"{tensor.path.name} is truncated: it ends within {tensor.name}.")
    except OSError as error:
        raise ModelError(f"Cannot read {tensor.path}: {error.strerror}.") from error
    return rows if np.array_equal(stored, indices) else rows[stored.searchsorted(indices)]


def _check_scales(tensor: TensorInfo, matrix: IntegerMatrix) -> None:
    for scales in filter(None, (matrix.scales, matrix.offsets)):
        if not scales.blocks.isfinite().all():
            raise ModelError(f"{tensor.path.name} is damaged: {tensor.name} has a scale that is not a number.")
