"""Finds each tensor of a `ModelSpec` in a GGUF file, by the names and orders that `models/layers/` gives.

llama.cpp's converter has already done what `ModelSpec` asks of the values, such as adding the 1 to Gemma's norms.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from specdec_core.errors import ModelError
from specdec_core.models.gguf.architectures import architecture_of
from specdec_core.models.gguf.header import Header, TensorInfo
from specdec_core.models.layers.base import Shape, Tensors
from specdec_core.models.spec import ModelSpec

FLOAT_TYPES = ("F32", "F16", "BF16")
INTEGER_TYPES = (  # those that `weights/gguf/blocks.py` decodes
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
)


@dataclass(frozen=True, slots=True)
class StoredRows:
    """The rows of a file's tensor that make one of ours. A stack of experts counts as one tall matrix."""

    tensor: TensorInfo
    shape: Shape  # ours
    first_row: int = 0
    row_order: np.ndarray | None = None  # as in `GgufOrder`, counted from `first_row`
    head_order: np.ndarray | None = None


def locate_tensors(header: Header, spec: ModelSpec) -> dict[str, StoredRows]:
    """By our names. Raises `ModelError` for a tensor that is missing, misshapen or of a type that is not supported."""
    architecture, found = architecture_of(header.metadata), {}

    def add(prefix: str, gguf_prefix: str, tensors: Tensors) -> None:
        renamed = architecture.tensor_names
        tensors = {name: replace(each, gguf=renamed.get(each.gguf, each.gguf)) for name, each in tensors.items()}
        found.update({prefix + name: rows for name, rows in _locate(header, gguf_prefix, tensors)})

    absent = {name for name in spec.optional_tensors if spec.outer_tensors()[name].gguf not in header.tensors}
    add("", "", {name: tensor for name, tensor in spec.outer_tensors().items() if name not in absent})
    for index, (prefix, layer) in enumerate((spec.named_layers | spec.named_mtp_layers).items()):
        add(prefix, f"blk.{index}.", spec.layer_tensors(layer))
        for name, order in layer.mixer.gguf_orders(architecture.convention).items():
            for each in found.keys() & {prefix + name, f"{prefix}{name}.bias"}:
                heads = None if each.endswith(".bias") else order.heads
                found[each] = replace(found[each], row_order=order.rows, head_order=heads)
    for prefix in spec.named_mtp_layers:
        add(prefix, f"blk.{len(spec.layers)}.", spec.mtp_tensors())
    return found


def _locate(header: Header, prefix: str, tensors: Tensors) -> Iterator[tuple[str, StoredRows]]:
    heights: Counter[str] = Counter()
    for tensor in tensors.values():
        heights[tensor.gguf] += tensor.shape[0]
    for name, tensor in tensors.items():
        stored_name, parts = tensor.gguf, [tensor.gguf]
        fused = [each.gguf for each in tensors.values() if each.gguf_fused == tensor.gguf_fused]
        if prefix + tensor.gguf_fused in header.tensors and any(prefix + n not in header.tensors for n in fused):
            stored_name, parts = tensor.gguf_fused, list(dict.fromkeys(fused))
        first_row, height = sum(heights[n] for n in parts[: parts.index(tensor.gguf)]), sum(heights[n] for n in parts)

        stack = (tensor.num_experts,) if tensor.num_experts else ()
        weight, bias = _find(header, prefix + stored_name, (*stack, height, *tensor.shape[1:])), None
        bias_name = prefix + stored_name.removesuffix("weight") + "bias"
        if tensor.may_have_bias and bias_name in header.tensors:
            bias = _find(header, bias_name, (*stack, height), is_matrix=False)
        for index, each in enumerate(tensor.names(name)):
            yield each, StoredRows(weight, tensor.shape, first_row + index * height)
            if bias:
                yield f"{each}.bias", StoredRows(bias, tensor.shape[:1], first_row + index * height)


def _find(header: Header, name: str, shape: Shape, *, is_matrix: bool = True) -> TensorInfo:
    metadata = header.metadata
    if (tensor := header.tensors.get(name)) is None:
        raise ModelError(f"{metadata.file_name} has no tensor {name}.")
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise metadata.invalid(name, f"of shape {tensor.shape}, where the header's sizes make it {shape}")
    may_be_quantised = is_matrix and len(shape) > 1 and shape[-1] > 1
    if name == "d2t" and tensor.type.name == "I64":  # an EAGLE-3 head's token ids
        return tensor
    if tensor.type.name not in FLOAT_TYPES + (INTEGER_TYPES if may_be_quantised else ()):
        raise ModelError(
            f"{metadata.file_name}: {name} has the type {tensor.type.name}, which is not "
            f"supported. A matrix may be in {', '.join(FLOAT_TYPES + INTEGER_TYPES)}."
        )
    return tensor
