"""Where each of our tensors may lie among those of a safetensors checkpoint."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from specdec_core.models.families import shapes
from specdec_core.models.families.family import Family, Source
from specdec_core.models.families.shapes import Shape
from specdec_core.models.spec import Attention, Experts, Layer, ModelSpec

NAME = re.compile(r"(?P<prefix>(?:layers|mtp)\.\d+\.|)(?:experts\.(?P<expert>\d+)\.)?(?P<rest>.*)")


@dataclass(frozen=True, kw_only=True, slots=True)
class Place:
    """Our rows are `num_runs` runs of the stored ones, evenly spaced. The first starts at `first_row`."""

    source: Source
    module: str  # the stored name in full, without wrappers or `.weight`
    expert: tuple[int, int] | None  # which of how many, if the experts are stacked
    shape: Shape  # of our tensor
    num_stored_rows: int
    first_row: int
    num_runs: int

    def stored_rows(self, rows: range) -> Iterator[slice]:
        length, stride = self.shape[0] // self.num_runs, self.num_stored_rows // self.num_runs
        for run in range(rows.start // length, -(-rows.stop // length)):
            shift = self.first_row + run * (stride - length)
            yield slice(shift + max(rows.start, run * length), shift + min(rows.stop, (run + 1) * length))


class Scope:
    """Tensors whose stored names share a prefix."""

    def __init__(
        self, prefix: str, sources: Sequence[Source], known: Mapping[str, Shape], layer: Layer | None = None
    ) -> None:
        self._prefix = prefix
        self._known = known
        self._num_heads = layer.attention.num_heads if layer and isinstance(layer.attention, Attention) else 1
        self._num_experts = layer.mlp.num_experts if layer and isinstance(layer.mlp, Experts) else 0
        self._sources = [(source, names) for source in sources if known.keys() >= set(names := source.holds.split())]

    def places(self, name: str, expert: int | None) -> Iterator[Place]:
        for source, names in self._sources:
            if name in names and (expert is None or expert < self._num_experts):
                heights = [self._known[each][0] for each in names]
                num_runs = self._num_heads if source.is_by_head else 1
                yield Place(
                    source=source,
                    module=self._prefix + source.stored.format(expert=expert),
                    expert=None if expert is None or "{expert}" in source.stored else (expert, self._num_experts),
                    shape=self._known[name],
                    num_stored_rows=sum(heights),
                    first_row=sum(heights[: names.index(name)]) // num_runs,
                    num_runs=num_runs,
                )


class Layout:
    def __init__(self, spec: ModelSpec, family: Family) -> None:
        def scope(prefix: str, layer: Layer) -> Scope:
            return Scope(prefix, family.sources, shapes.layer_shapes(spec, layer), layer)

        self._scopes = {"": [Scope("", family.sources, shapes.outer_shapes(spec))]}  # by the prefix of our names
        for index, layer in enumerate(spec.layers):
            self._scopes[f"layers.{index}."] = [scope(f"{family.layer_prefix}.{index}.", layer)]
        shared = Scope("mtp.", family.mtp_sources, shapes.mtp_shapes(spec))
        for index, layer in enumerate(spec.mtp_layers):
            self._scopes[f"mtp.{index}."] = [scope(f"mtp.{family.layer_prefix}.{index}.", layer), shared]

    def places(self, name: str) -> Iterator[Place]:
        """In the order to try them. There are none for a tensor that the spec does not call for."""
        if match := NAME.fullmatch(name):
            expert = int(match["expert"]) if match["expert"] else None
            for scope in self._scopes.get(match["prefix"], ()):
                yield from scope.places(match["rest"] if expert is None else f"experts.{match['rest']}", expert)
