"""The fields of a config.json, checked as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specdec_core.errors import ModelError
from specdec_core.models.layers import Activation

# Far above any real model's. A damaged config must fail before a loop or an allocation trusts it.
MAX_COUNT = 2**31 - 1
MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096
MAX_NUMBER = 1e30

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class UnknownVariant(Exception):
    """The config may be sound, but a `ModelSpec` cannot express it."""


@dataclass(frozen=True)
class Config:
    """Reads the fields of a config, and raises `ModelError` for a bad one. A null field counts as absent."""

    fields: Mapping[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def count(self, name: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise invalid(name, value, f"a whole number from {least} to {most}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        return positive(name, self.get(name, default))

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.get(name, default)) not in (False, True):
            raise invalid(name, value, "true or false")
        return bool(value)

    def section(self, name: str) -> Mapping[str, Any]:
        if not isinstance(value := self.get(name, {}), Mapping):
            raise invalid(name, value, "an object")
        return value

    def entries(self, name: str, length: int | None = None) -> list[Any]:
        if not isinstance(value := self.get(name, []), list | tuple):
            raise invalid(name, value, "a list")
        if length is not None and len(value) != length:
            raise invalid(name, value, f"a list of {length} entries")
        return list(value)

    def activation(self, name: str) -> Activation:
        if (activation := ACTIVATIONS.get(str(self.get(name)))) is None:
            raise UnknownVariant
        return activation

    @property
    def num_layers(self) -> int:
        return self.count("num_hidden_layers", most=MAX_LAYERS)

    def layers_of_type(self, layer_type: str, default: list[bool]) -> list[bool]:
        """Whether each layer has this type and not full attention."""
        if self.get("layer_types") is None:
            return default
        layer_types = self.entries("layer_types", self.num_layers)
        if any(each not in (layer_type, "full_attention") for each in layer_types):
            raise UnknownVariant
        return [each == layer_type for each in layer_types]

    def all_layers_but_every(self, name: str) -> list[bool]:
        """False for each layer whose number, counted from 1, is a multiple of the field's value."""
        return [(index + 1) % self.count(name) != 0 for index in range(self.num_layers)]


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 / MAX_NUMBER <= value <= MAX_NUMBER:
        raise invalid(name, value, "a positive number")
    return float(value)


def invalid(name: str, value: Any, expected: str) -> ModelError:
    found = "missing" if value is None else f"{value!r:.60}"
    return ModelError(f"The model's config is not valid: `{name}` is {found}, and must be {expected}.")
