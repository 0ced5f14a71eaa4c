"""Where each of our tensors may lie among those of a safetensors checkpoint."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from specdec_core.models.families.family import Family, Source
from specdec_core.models.layers import Layer
from specdec_core.models.layers.base import Shape, Tensors
from specdec_core.models.spec import ModelSpec

NAME = re.compile(r"(?P<prefix>(?:layers|mtp)\.\d+\.|)(?:experts\.(?P<expert>\d+)\.)?(?P<rest>.*)")


@dataclass(frozen=True, kw_only=True, slots=True)
class Location:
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

    def __init__(self, prefix: str, sources: Sequence[Source], tensors: Tensors) -> None:
        self._prefix, self._tensors = prefix, tensors
        self._sources = [(each, names) for each in sources if tensors.keys() >= set(names := each.holds.split())]

    def locations(self, name: str, expert: int | None) -> Iterator[Location]:
        for source, names in self._sources:
            if name not in names or (expert is not None and expert >= self._tensors[name].num_experts):
                continue
            tensor, heights = self._tensors[name], [self._tensors[each].shape[0] for each in names]
            num_runs = tensor.splits[0].num_units if source.is_by_head else 1
            is_stacked = "{expert}" not in source.stored
            yield Location(
                source=source,
                module=self._prefix + source.stored.format(expert=expert),
                expert=(expert, tensor.num_experts) if expert is not None and is_stacked else None,
                shape=tensor.shape,
                num_stored_rows=sum(heights),
                first_row=sum(heights[: names.index(name)]) // num_runs,
                num_runs=num_runs,
            )


class Layout:
    def __init__(self, spec: ModelSpec, family: Family) -> None:
        def scope(prefix: str, layer: Layer) -> Scope:
            return Scope(prefix, family.sources, spec.layer_tensors(layer))

        self._scopes = {"": [Scope("", family.sources, spec.outer_tensors())]}  # by the prefix of our names
        for index, layer in enumerate(spec.layers):
            self._scopes[f"layers.{index}."] = [scope(f"{family.layer_prefix}.{index}.", layer)]
        shared = Scope("mtp.", family.mtp_sources, spec.mtp_tensors())
        for index, layer in enumerate(spec.mtp_layers):
            self._scopes[f"mtp.{index}."] = [scope(f"mtp.{family.layer_prefix}.{index}.", layer), shared]

    def locations(self, name: str) -> Iterator[Location]:
        """In the order to try them. There are none for a tensor that the spec does not call for."""
        if match := NAME.fullmatch(name):
            expert = int(match["expert"]) if match["expert"] else None
            for scope in self._scopes.get(match["prefix"], ()):
                yield from scope.locations(match["rest"] if expert is None else f"experts.{match['rest']}", expert)
