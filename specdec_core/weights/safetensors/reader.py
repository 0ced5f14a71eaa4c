"""Our tensors, found among a checkpoint's by its family's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from specdec_core.errors import ModelError
from specdec_core.models.families import family_of, spec_of
from specdec_core.models.families.family import Transform
from specdec_core.models.families.layout import Location, TensorLocator
from specdec_core.models.families.quantisation import scheme_of
from specdec_core.models.layers import Attention
from specdec_core.weights.checks import INERT_TENSORS, unused_tensor
from specdec_core.weights.disk import Extent
from specdec_core.weights.interface import ALL_ROWS
from specdec_core.weights.matrices import Stored, as_tensor, map_rows
from specdec_core.weights.safetensors.files import SafetensorsFiles, StoredModule
from specdec_core.weights.safetensors.formats import WEIGHT_PARTS, ReadRows, open_plain, open_weight

COMPARED_ROWS = 1024  # at a time, of a head and an embedding
PLAIN_DTYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class OpenTensor:
    location: Location
    read_rows: ReadRows  # of the stored tensor
    transform: Transform | None = None

    def read(self, rows: range) -> Stored:
        first_row = self.location.first_row
        if self.location.num_groups == 1 or not rows:
            return self.read_rows(slice(first_row + rows.start, first_row + rows.start + len(rows)))
        indices = torch.from_numpy(self.location.stored_rows(rows))
        first, last = int(indices.min()), int(indices.max())
        return map_rows(lambda tensor: tensor[indices - first], self.read_rows(slice(first, last + 1)))


class SafetensorsWeights:
    """`Weights` from the files and the config.json of a known family.

    As in transformers, a tied model may store either the embedding or the head, and one that stores two that differ
    is not tied after all: it has a `head`.
    """

    def __init__(self, paths: Sequence[Path], config: Mapping[str, Any]) -> None:
        spec, known = spec_of(config), family_of(config)
        if spec is None or known is None:
            raise ModelError(f"A model of type {config.get('model_type')!r} like this one is not of a known family.")
        self.spec = spec
        self._family, self._config = known
        self._locator = TensorLocator(spec, self._family, self._config)
        self._scheme = scheme_of(config)
        self._files = SafetensorsFiles(paths)
        self._is_mlx = self._files.written_by_mlx or (self._scheme is not None and self._scheme.method == "mlx")
        self._located: dict[str, OpenTensor | None] = {}
        if spec.is_tied and self._locate("embedding") is None:
            self._located["embedding"], self._located["head"] = self._locate("head"), None

    def __contains__(self, name: str) -> bool:
        return self._locate(name) is not None and (name != "head" or self._has_own_head)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._require(name).location.shape

    def read(self, name: str, rows: slice = ALL_ROWS) -> Stored:
        located = self._require(name)
        stored = located.read(range(located.location.shape[0])[rows])
        if located.transform == "add_one":
            return 1 + as_tensor(stored).float()
        if located.transform == "negative_exp":
            return -as_tensor(stored).float().exp()
        return as_tensor(stored) if name == "positions" else stored

    def extent(self, name: str) -> Extent | None:
        located = self._require(name)
        location = located.location
        tensor = StoredModule(self._files, location.module, location.expert).get("weight")
        is_as_stored = location.num_groups == 1 and not (located.transform or location.source.is_transposed)
        return tensor.extent(location.first_row) if is_as_stored and tensor and tensor.dtype in PLAIN_DTYPES else None

    def refuse_unused(self) -> None:
        """Raise `ModelError` if a layer or a table that we run has a tensor that nothing has asked for.

        Call this after `check_tensors`. Other parts of a checkpoint, such as a vision tower, are not looked at.
        """
        layers = {f"{self._family.layer_prefix}.{index}.": layer for index, layer in enumerate(self.spec.layers)}
        tables = [
            f"{location.module}." for name in self.spec.outer_tensors() for location in self._locator.locations(name)
        ]
        shared_kv = tuple(  # checkpoints keep these for layers that read another layer's KV
            f"{prefix}self_attn.{module}."
            for prefix, layer in layers.items()
            if isinstance(layer.mixer, Attention) and not layer.mixer.has_own_kv
            for module in ("k_proj", "v_proj", "k_norm")
        )
        for name in self.spec.outer_tensors():  # with the optional ones
            self._locate(name)
        for name in sorted(self._files.tensors.keys() - self._files.used):
            if not name.startswith((*layers, *tables)) or name.startswith(shared_kv) or INERT_TENSORS.search(name):
                continue
            tensor = self._files.tensors[name]
            if not (name.endswith((".bias", "_zero_point")) and tensor.is_zero()):  # some quantisers write zeros
                raise unused_tensor(tensor.name)

    @cached_property
    def _has_own_head(self) -> bool:
        chunks = (slice(start, start + COMPARED_ROWS) for start in range(0, self.spec.vocab_size, COMPARED_ROWS))
        pairs = ([as_tensor(self.read(name, rows)).float() for name in ("head", "embedding")] for rows in chunks)
        return not self.spec.is_tied or any(not head.equal(embedding) for head, embedding in pairs)

    def _require(self, name: str) -> OpenTensor:
        if located := self._locate(name):
            return located
        raise ModelError(f"The checkpoint lacks some of its weights, such as {name}.")

    def _locate(self, name: str) -> OpenTensor | None:
        if name not in self._located:
            weight = name.removesuffix(".bias")
            self._located[name] = self._find_weight(name) if name == weight else self._find_bias(weight)
        return self._located[name]

    def _find_weight(self, name: str) -> OpenTensor | None:
        for location in self._locator.locations(name):
            module, source = StoredModule(self._files, location.module, location.expert), location.source
            if source.is_index and (tensor := module.get("weight")):
                return OpenTensor(location, tensor.expect(["I32", "I64"], location.shape).read)
            if any(module.get(part) for part in WEIGHT_PARTS):
                shape = (location.num_stored_rows, *location.shape[1:])
                is_transposed = source.is_transposed and not self._is_mlx
                read_rows = open_weight(module, shape, self._scheme, is_transposed=is_transposed)
                is_transformed = source.transform == "add_one" and self._is_mlx and self._family.mlx_adds_ones
                return OpenTensor(location, read_rows, None if is_transformed else source.transform)
        return None

    def _find_bias(self, weight: str) -> OpenTensor | None:
        """A weight's bias. The config decides whether it has one, since some quantisers store zeros for all."""
        if (located := self._locate(weight)) is None:
            return None
        location, stated = located.location, located.location.source.bias
        if not (self._config.flag(stated) if isinstance(stated, str) else stated):
            return None
        bias = StoredModule(self._files, location.module, location.expert)["bias"]
        return OpenTensor(replace(location, shape=location.shape[:1]), open_plain(bias, (location.num_stored_rows,)))
