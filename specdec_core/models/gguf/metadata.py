"""The keys and values of a GGUF header, each checked as it is taken."""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from specdec_core.errors import ModelError

T = TypeVar("T")

STRING_LENGTH = struct.Struct("<Q")
MAX_SIZE = 1 << 20  # of a layer, a head or the like: far above any model's


@dataclass(frozen=True)
class Strings:
    """An array of strings as the file packs it. As Python objects, a vocabulary would take five times the memory."""

    packed: bytes
    count: int

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            start = end + STRING_LENGTH.size
            end = start + STRING_LENGTH.unpack_from(self.packed, end)[0]
            yield self.packed[start:end].decode()


@dataclass(frozen=True)
class Metadata:
    """A header's values. A key with no default must be there. In a key, `{arch}` stands for the architecture."""

    file_name: str
    values: Mapping[str, Any]
    read_keys: set[str] = field(default_factory=set, compare=False)  # those that `get` has been asked for

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self.values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self.read_keys.add(self._full(key))
        value = self.values.get(self._full(key), default)
        if value is None:
            raise ModelError(f"{self.file_name} has no {self._full(key)} in its header.")
        if not isinstance(value, kind):
            raise self.invalid(key, "of the wrong type")
        return value

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        if not least <= (value := self.get(key, int, default)) <= most:
            raise self.invalid(key, f"{value}, and not from {least} to {most}")
        return value

    def factor(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(key, float, default)) < math.inf:
            raise self.invalid(key, f"{value}, and not a positive number")
        return value

    def numbers(self, key: str, count: int) -> list[Any]:
        if len(array := self.get(key, np.ndarray)) != count:
            raise self.invalid(key, f"of length {len(array)}, and not {count}")
        return array.tolist()

    def strings(self, key: str) -> list[str]:
        try:
            return list(self.get(key, Strings, Strings(b"", 0)))
        except UnicodeDecodeError:
            raise self.invalid(key, "not UTF-8") from None

    def invalid(self, key: str, what: str) -> ModelError:
        return ModelError(f"{self.file_name} is damaged: {self._full(key)} is {what}.")

    def _full(self, key: str) -> str:
        return key.replace("{arch}", str(self.values.get("general.architecture")))
