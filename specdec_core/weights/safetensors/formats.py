"""Tells a module's format from its tensors, and opens it."""

from collections.abc import Callable

import torch

from specdec_core.models.families.quantisation import Scheme
from specdec_core.models.families.shapes import Shape
from specdec_core.weights.matrices import Stored
from specdec_core.weights.safetensors.files import FLOATS, FileTensor, Module

ReadRows = Callable[[slice], Stored]

WEIGHT_PARTS = ("weight", "qweight", "weight_packed")  # a module that is stored has one of these


def open_weight(module: Module, shape: Shape, scheme: Scheme | None, *, is_transposed: bool) -> ReadRows:
    return open_plain(module["weight"], shape, is_transposed=is_transposed)


def open_plain(tensor: FileTensor, shape: Shape, *, is_transposed: bool = False) -> ReadRows:
    tensor = tensor.expect(list(FLOATS), shape[::-1] if is_transposed else shape)
    read = tensor.read_transposed if is_transposed else tensor.read
    return (lambda rows: read(rows).to(torch.float32)) if tensor.dtype == "F64" else read
