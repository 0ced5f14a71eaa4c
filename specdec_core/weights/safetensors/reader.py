"""Our tensors, found among a checkpoint's by its family's names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from specdec_core.errors import ModelError
from specdec_core.models.families import family_of, shapes, spec_of
from specdec_core.models.families.family import Source, Transform
from specdec_core.models.families.quantisation import scheme_of
from specdec_core.models.spec import Attention, Experts, Layer
from specdec_core.weights.interface import ALL_ROWS
from specdec_core.weights.matrices import Fp8Matrix, Scales, Stored
from specdec_core.weights.safetensors.files import Files, Module
from specdec_core.weights.safetensors.formats import WEIGHT_PARTS, ReadRows, open_plain, open_weight

NAME = re.compile(r"(?:(?P<stack>layers|mtp)\.(?P<layer>\d+)\.(?:experts\.(?P<expert>\d+)\.)?)?(?P<rest>.+)")
COMPARED_ROWS = 1024  # at a time, of a head and an embedding


@dataclass(frozen=True, kw_only=True, slots=True)
class Located:
    """Our rows are runs of `run_rows` stored ones. The first starts at `first_row`, and each next `stride` later."""

    read_rows: ReadRows
    shape: shapes.Shape
    first_row: int
    run_rows: int
    stride: int
    transform: Transform | None

    def stored_rows(self, rows: range) -> Iterator[slice]:
        for run in range(rows.start // self.run_rows, -(-rows.stop // self.run_rows)):
            shift = self.first_row + run * (self.stride - self.run_rows)
            start, stop = max(rows.start, run * self.run_rows), min(rows.stop, (run + 1) * self.run_rows)
            yield slice(shift + start, shift + stop)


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
        self._scheme = scheme_of(config)
        self._files = Files(paths)
        self._is_mlx = self._files.written_by_mlx or (self._scheme is not None and self._scheme.method == "mlx")
        self._sources: dict[str, list[Source]] = {}
        for source in self._family.sources:
            for name in source.holds.split():
                self._sources.setdefault(name, []).append(source)
        self._located: dict[str, Located | None] = {}
        if spec.is_tied and self._locate("embedding") is None:
            self._located["embedding"], self._located["head"] = self._locate("head"), None

    def __contains__(self, name: str) -> bool:
        return self._locate(name) is not None and (name != "head" or self._has_own_head)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._require(name).shape

    def read(self, name: str, rows: slice = ALL_ROWS) -> Stored:
        located = self._require(name)
        runs = list(located.stored_rows(range(located.shape[0])[rows])) or [slice(0, 0)]
        stored = _concatenate([located.read_rows(run) for run in runs])
        if located.transform == "add_one":
            return 1 + _float32(stored)
        if located.transform == "negative_exp":
            return -_float32(stored).exp()
        return _float32(stored) if name == "positions" and not isinstance(stored, torch.Tensor) else stored

    @cached_property
    def _has_own_head(self) -> bool:
        chunks = (slice(start, start + COMPARED_ROWS) for start in range(0, self.spec.vocab_size, COMPARED_ROWS))
        return not self.spec.is_tied or any(
            not _float32(self.read("head", rows)).equal(_float32(self.read("embedding", rows))) for rows in chunks
        )

    def _require(self, name: str) -> Located:
        if located := self._locate(name):
            return located
        raise ModelError(f"The checkpoint lacks some of its weights, such as {name}.")

    def _locate(self, name: str) -> Located | None:
        if name not in self._located:
            self._located[name] = self._search(name.removesuffix(".bias"), is_bias=name.endswith(".bias"))
        return self._located[name]

    def _search(self, name: str, *, is_bias: bool) -> Located | None:
        if not (match := NAME.fullmatch(name)):
            return None
        key, prefix, layer, known = match["rest"], "", None, shapes.outer_shapes(self.spec)
        if match["stack"]:
            is_mtp, index = match["stack"] == "mtp", int(match["layer"])
            if index >= len(layers := self.spec.mtp_layers if is_mtp else self.spec.layers):
                return None
            layer = layers[index]
            if is_mtp and key in shapes.mtp_shapes(self.spec):  # a checkpoint's MTP layers share these
                key, known = f"mtp.{key}", {f"mtp.{key}": shapes.mtp_shapes(self.spec)[key]}
            else:
                prefix = f"{'mtp.' if is_mtp else ''}{self._family.layer_prefix}.{index}."
                known = shapes.layer_shapes(self.spec, layer)
        expert = None
        if match["expert"]:
            if not (layer and isinstance(layer.mlp, Experts) and int(match["expert"]) < layer.mlp.num_experts):
                return None
            key, expert = f"experts.{key}", (int(match["expert"]), layer.mlp.num_experts)
        for source in self._sources.get(key, ()):
            module = Module(self._files, prefix + source.stored, expert)
            if expert and "{expert}" in source.stored:
                module = Module(self._files, module.name.format(expert=expert[0]))
            if known.keys() >= set(source.holds.split()) and any(module.get(part) for part in WEIGHT_PARTS):
                if is_bias and not (self._config.flag(source.bias) if isinstance(source.bias, str) else source.bias):
                    return None
                return self._open(module, source, key, known, layer, is_bias=is_bias)
        return None

    def _open(
        self,
        module: Module,
        source: Source,
        key: str,
        known: Mapping[str, shapes.Shape],
        layer: Layer | None,
        *,
        is_bias: bool,
    ) -> Located:
        parts = source.holds.split()
        heights = [known[part][0] for part in parts]
        if is_bias:
            shape, read_rows = known[key][:1], open_plain(module["bias"], (sum(heights),))
        else:
            shape, is_transposed = known[key], source.is_transposed and not self._is_mlx
            read_rows = open_weight(module, (sum(heights), *shape[1:]), self._scheme, is_transposed=is_transposed)
        num_runs = 1
        if source.is_by_head and layer and isinstance(layer.attention, Attention):
            num_runs = layer.attention.num_heads
        is_done = is_bias or (source.transform == "add_one" and self._is_mlx and self._family.mlx_adds_ones)
        return Located(
            read_rows=read_rows,
            shape=shape,
            first_row=sum(heights[: parts.index(key)]) // num_runs,
            run_rows=shape[0] // num_runs,
            stride=sum(heights) // num_runs,
            transform=None if is_done else source.transform,
        )


def _float32(stored: Stored) -> torch.Tensor:
    return stored.float() if isinstance(stored, torch.Tensor) else stored.dequantise()


def _concatenate(parts: list[Any]) -> Stored:
    """Slices of one tensor, which have one form."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat(parts)
    if isinstance(first, Fp8Matrix):
        values, scales = torch.cat([part.values for part in parts]), torch.cat([part.scales for part in parts])
        return replace(first, values=values, scales=scales)
    return replace(
        first,
        codes=torch.cat([part.codes for part in parts]),
        scales=Scales(torch.cat([part.scales.blocks for part in parts])),
        offsets=first.offsets and Scales(torch.cat([part.offsets.blocks for part in parts])),
    )
