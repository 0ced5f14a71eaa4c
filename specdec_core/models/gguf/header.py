"""Parses a GGUF header, which has the metadata and each tensor's place, checking every size before it is used."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from specdec_core.errors import ModelError
from specdec_core.models.gguf.metadata import STRING_LENGTH, Metadata, Strings

# Each is several times what any published file has. They bound the time and memory that a false claim can take.
MAX_HEADER_BYTES = 128 << 20
MAX_ARRAY_LENGTH = 1 << 21
MAX_KEYS = 1 << 12
MAX_TENSORS = 1 << 15
MAX_DIMENSIONS = 4

VERSIONS = (2, 3)


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # with the columns last, which is the reverse of the file's order
    path: Path
    offset: int  # bytes from the start of the file

    def num_bytes(self, num_elements: int) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return num_elements // block_size * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: Mapping[str, TensorInfo]


def read_header(files: Sequence[Path]) -> Header:
    """`files` is one file, or the parts of a split one. The first part holds the model's metadata."""
    parts = sorted(map(_read_part, files), key=lambda part: part.metadata.size("split.no", 0, least=0))
    first = parts[0].metadata
    num_parts = first.size("split.count", 1, least=0) or 1  # a file that was merged again says 0
    numbers = [part.metadata.size("split.no", 0, least=0) for part in parts]
    if missing := set(range(num_parts)).difference(numbers):
        raise ModelError(f"{first.file_name} is split in {num_parts}, and part {min(missing) + 1} is missing.")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    num_listed = sum(len(part.tensors) for part in parts)
    num_stated = first.get("split.tensors.count", int, len(tensors))
    if len(parts) != num_parts or not len(tensors) == num_listed == num_stated:
        raise ModelError(f"{first.file_name}: the files are not the parts of one model.")
    return Header(first, tensors)


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_signature(path.name, file.read(8))
        return _Reader(path).header
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except EOFError as error:
        raise ModelError(f"{path.name} is truncated or damaged: {error}. Download it again.") from None
    except (ValueError, KeyError) as error:
        raise ModelError(f"{path.name} is damaged: {error}.") from None


def _check_signature(name: str, start: bytes) -> None:
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{name} is not a GGUF file: it {f'starts with {start!r}' if start else 'is empty'}.")
    if int.from_bytes(start[4:], "big") in VERSIONS and len(start) == 8:
        raise ModelError(f"{name} is a big-endian GGUF file, which is not supported.")
    if (version := int.from_bytes(start[4:], "little")) not in VERSIONS and len(start) == 8:
        raise ModelError(f"{name} has GGUF version {version}. Only versions 2 and 3 are supported.")


class _Reader(GGUFReader):
    """A `GGUFReader` that checks each size before using it, and takes an array in one piece.

    The base class makes numpy views for every element, which for a vocabulary takes seconds and hundreds of megabytes.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tensors: dict[str, TensorInfo] = {}
        super().__init__(path)
        # Copies, so that the file is unmapped when the reader goes.
        values = {key: self._value(field) for key, field in self.fields.items()}
        self.header = Header(Metadata(path.name, values), self._tensors)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        self._check_header_end(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(MAX_KEYS, count, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(MAX_TENSORS, count, "tensors"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        item_type = GGUFValueType(self._get(orig_offs, np.uint32).item())
        length = self._get(orig_offs + 4, np.uint64)
        start, count = orig_offs + 12, _at_most(MAX_ARRAY_LENGTH, length.item(), "items in an array")
        if item_type == GGUFValueType.ARRAY:
            raise ValueError("its header has an array of arrays")
        if item_type == GGUFValueType.STRING:
            items = self._get(start, np.uint8, self._skip_strings(start, count) - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
        return start + items.nbytes - orig_offs, [length, items], [1], [GGUFValueType.ARRAY, item_type]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        start, end = int(start_offs), 0
        for field in fields:
            *_, dimensions, type_number, offset = field.parts
            _at_most(MAX_DIMENSIONS, len(dimensions), f"dimensions for {field.name}")
            if type_number.item() not in GGML_QUANT_SIZES:
                raise ModelError(f"{self._path.name}: {field.name} has the unknown tensor type {type_number.item()}.")
            kind, shape = GGMLQuantizationType(type_number.item()), tuple(reversed(dimensions.tolist()))
            if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
                raise ValueError(f"{field.name} cannot have the shape {shape} in {kind.name}")
            # As llama.cpp demands, each tensor follows the one before. So a wrong type or shape shows as a gap.
            if offset.item() != end + -end % int(self.alignment) or field.name in self._tensors:
                raise ValueError(f"{field.name} does not follow the tensor before it")
            tensor = TensorInfo(name=field.name, type=kind, shape=shape, path=self._path, offset=start + offset.item())
            end = offset.item() + tensor.num_bytes(math.prod(shape))
            self._tensors[field.name] = tensor
        if fields and start + end > len(self.data):
            raise EOFError(f"it has {len(self.data):,} bytes, and its tensors need {start + end:,}")

    def _skip_strings(self, offset: int, count: int) -> int:
        data = self.data.data[:MAX_HEADER_BYTES]
        last = len(data) - STRING_LENGTH.size
        for _ in range(count):
            if offset > last:
                self._check_header_end(offset + STRING_LENGTH.size)
            offset += STRING_LENGTH.size + STRING_LENGTH.unpack_from(data, offset)[0]
        return offset

    def _check_header_end(self, end: int) -> None:
        _at_most(MAX_HEADER_BYTES, end, "bytes for itself")
        if end > len(self.data):
            raise EOFError(f"it ends within its header, after {len(self.data):,} bytes")

    @staticmethod
    def _value(field: ReaderField) -> Any:
        content = field.parts[-1]
        match field.types:
            case [GGUFValueType.ARRAY, GGUFValueType.STRING]:
                return Strings(content.tobytes(), field.parts[-2].item())
            case [GGUFValueType.ARRAY, _]:
                return content.copy()
            case [GGUFValueType.FLOAT32]:
                return float(str(content[0]))  # 1e-05 as it was written, and not 9.99999974e-06
            case _:
                return field.contents()


def _at_most(limit: int, count: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"its header claims {int(count):,} {what}")
    return int(count)
