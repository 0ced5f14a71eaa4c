"""Holds a model's tensors against its spec, from the headers alone."""

from collections.abc import Iterable

from specdec_core.errors import ModelError
from specdec_core.models.families.shapes import Shape
from specdec_core.weights.interface import Weights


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
