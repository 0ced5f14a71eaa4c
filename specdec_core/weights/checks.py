"""Checks a model's tensors against its spec, from the headers alone."""

import re
from collections.abc import Iterable

from specdec_core.errors import ModelError
from specdec_core.models.layers.base import Shape
from specdec_core.weights.interface import Weights

# Tensors that do not change what a model computes: RoPE tables and causal masks, which follow from the config, a packed
# matrix's shape, and the scales for quantising activations or the KV cache, which we keep in higher precision.
INERT_TENSORS = re.compile(
    r"\.(inv_freq|cos_cached|sin_cached|attn\.(masked_)?bias|weight_shape"
    r"|(input|output|activation|q|k|v|kv|prob)_(scale(_ub)?|zero_point))$"
)


def check_tensors(weights: Weights, shapes: Iterable[tuple[str, Shape]]) -> None:
    """Raises `ModelError` for the first tensor that is missing or has another shape, or whose bias has."""
    for name, shape in shapes:
        if name not in weights:
            raise ModelError(f"The checkpoint lacks some of its weights, such as {name}.")
        for each, expected in ((name, shape), (f"{name}.bias", shape[:1])):
            if each in weights and (found := tuple(weights.shape(each))) != expected:
                raise wrong_shape(each, found, expected)


def wrong_shape(name: str, found: Shape, expected: Shape) -> ModelError:
    return ModelError(f"{name} has the shape {list(found)}, where the model's config calls for {list(expected)}.")


def unused_tensor(name: str) -> ModelError:
    return ModelError(
        f"The checkpoint has the tensor {name}, which its config does not call for. Without it the output would be "
        "wrong, so either config.json is incomplete, or this kind of model or quantisation is not supported."
    )
