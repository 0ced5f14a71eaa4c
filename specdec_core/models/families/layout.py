"""Where each of our tensors may lie among those of a safetensors checkpoint."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from specdec_core.models.families.config import Config
from specdec_core.models.families.family import Family, Source
from specdec_core.models.layers import Layer
from specdec_core.models.layers.base import Shape, Tensors
from specdec_core.models.spec import ModelSpec

NAME = re.compile(r"(?P<prefix>(?:layers|mtp)\.\d+\.|)(?:experts\.(?P<expert>\d+)\.)?(?P<rest>.*)")


@dataclass(frozen=True, kw_only=True, slots=True)
class Location:
    """Where one of our tensors is stored, perhaps together with others."""

    source: Source
    module: str  # the stored name in full, without wrappers or `.weight`
    expert: tuple[int, int] | None  # which of how many, if the experts are stacked
    shape: Shape  # of our tensor
    sections: tuple[int, ...]  # the heights of the stored tensor's parts, such as its queries, keys and values
    first_row: int  # of ours, once the sections lie one after another
    num_groups: int  # the stored rows are so many groups, each with an equal share of every section

    @property
    def num_stored_rows(self) -> int:
        return sum(self.sections)

    def stored_rows(self, rows: range) -> np.ndarray:
        """The indices of these rows of ours in the stored tensor."""
        groups = np.arange(self.num_stored_rows).reshape(self.num_groups, -1)
        sections = np.split(groups, np.cumsum(self.sections[:-1], dtype=int) // self.num_groups, axis=1)
        return np.concatenate(sections, axis=None)[self.first_row + rows.start : self.first_row + rows.stop]


class _Scope:
    """Tensors whose stored names share a prefix."""

    def __init__(self, prefix: str, sources: Sequence[Source], tensors: Tensors, config: Config) -> None:
        self._prefix, self._tensors, self._config = prefix, tensors, config
        self._sources = [(each, names) for each in sources if tensors.keys() >= set(names := each.holds.split())]

    def locations(self, name: str, expert: int | None) -> Iterator[Location]:
        for source, names in self._sources:
            if name not in names or (expert is not None and expert >= self._tensors[name].num_experts):
                continue
            tensor, held = self._tensors[name], [self._tensors[each] for each in names]
            sections = [size for each in held for size in [split.size for split in each.splits] or each.shape[:1]]
            is_stacked = "{expert}" not in source.stored
            yield Location(
                source=source,
                module=self._prefix + source.stored.format(expert=expert),
                expert=(expert, tensor.num_experts) if expert is not None and is_stacked else None,
                shape=tensor.shape,
                sections=tuple(sections),
                first_row=sum(each.shape[0] for each in held[: names.index(name)]),
                num_groups=self._config.count(source.interleaved_by) if source.interleaved_by else 1,
            )


class TensorLocator:
    """Maps our tensors' names to the places where a family's checkpoints may store them."""

    def __init__(self, spec: ModelSpec, family: Family, config: Config) -> None:
        def scope(prefix: str, layer: Layer) -> _Scope:
            return _Scope(prefix, family.sources, spec.layer_tensors(layer), config)

        self._scopes = {"": [_Scope("", family.sources, spec.outer_tensors(), config)]}  # by the prefix of our names
        for index, layer in enumerate(spec.layers):
            self._scopes[f"layers.{index}."] = [scope(f"{family.layer_prefix}.{index}.", layer)]
        shared = _Scope("mtp.", family.mtp_sources, spec.mtp_tensors(), config)
        for index, layer in enumerate(spec.mtp_layers):
            self._scopes[f"mtp.{index}."] = [scope(f"mtp.{family.layer_prefix}.{index}.", layer), shared]

    def locations(self, name: str) -> Iterator[Location]:
        """In the order to try them. There are none for a tensor that the spec does not call for."""
        if match := NAME.fullmatch(name):
            expert = int(match["expert"]) if match["expert"] else None
            for scope in self._scopes.get(match["prefix"], ()):
                yield from scope.locations(match["rest"] if expert is None else f"experts.{match['rest']}", expert)
