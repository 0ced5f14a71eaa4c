"""One rank's slice of a model's weights."""

from collections.abc import Sequence

from specdec_core.models.sharding import Shard
from specdec_core.models.spec import ModelSpec
from specdec_core.weights.disk import Extent
from specdec_core.weights.interface import ALL_ROWS, Weights
from specdec_core.weights.matrices import Stored, concatenate

TABLES = ("embedding", "head", "layer_embedding")  # a head keeps its own whole, since they are small


class ShardedWeights:
    """Implements `Weights`. `spec` is that of the whole model."""

    def __init__(self, weights: Weights, spec: ModelSpec, shard: Shard) -> None:
        self._weights = weights
        tables = () if spec.drafts_as else TABLES
        self._runs: dict[str, Sequence[range]] = {name: [shard.of_table(spec.vocab_size)] for name in tables}
        for prefix, layer in (spec.named_layers | spec.named_mtp_layers).items():
            self._runs |= {prefix + name: shard.rows(each.splits) for name, each in spec.layer_tensors(layer).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def shape(self, name: str) -> tuple[int, ...]:
        shape, runs = self._weights.shape(name), self._runs.get(name.removesuffix(".bias"))
        return (sum(map(len, runs)), *shape[1:]) if runs else shape

    def read(self, name: str, rows: slice = ALL_ROWS) -> Stored:
        if not (runs := self._runs.get(name.removesuffix(".bias"))):
            return self._weights.read(name, rows)
        start, stop, _ = rows.indices(self.shape(name)[0])
        parts = []
        for run in runs:
            if wanted := run[max(start, 0) : max(stop, 0)]:
                parts.append(self._weights.read(name, slice(wanted.start, wanted.stop)))
            start, stop = start - len(run), stop - len(run)
        return concatenate(parts)

    def extent(self, name: str) -> Extent | None:
        return None if self._runs.get(name) else self._weights.extent(name)
