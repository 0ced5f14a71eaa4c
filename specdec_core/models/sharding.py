"""How a model is shared among the ranks of tensor parallelism.

Every matrix is cut between its rows, and each expert goes whole to one rank. So no sum is split: a rank's slice is
one stretch of a file in any format, and the ranks compute the very numbers that one process would. The price is
that `output` and `down` gather their inputs as well as their results.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from specdec_core.errors import ModelError
from specdec_core.models.spec import Attention, DeltaNet, Experts, Layer, Mlp, ModelSpec

MAX_RANKS = 16  # on one machine


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    size: int = 1

    def of(self, count: int) -> range:
        """This rank's part. With fewer than there are ranks, neighbours hold the same one."""
        first = self.rank * count // self.size
        return range(first, first + max(count // self.size, 1))

    def of_table(self, num_rows: int) -> range:
        """Parts of one size. Where that does not come out even, the last overlaps the one before."""
        count = -(-num_rows // self.size)
        first = min(self.rank * count, num_rows - count)
        return range(first, first + count)

    def spec(self, spec: ModelSpec) -> ModelSpec:
        """With this rank's heads, MLP channels and experts."""
        layers, mtp_layers = (tuple(map(self._layer, each)) for each in (spec.layers, spec.mtp_layers))
        return replace(spec, layers=layers, mtp_layers=mtp_layers)

    def rows(self, spec: ModelSpec, layer: Layer) -> dict[str, Sequence[range]]:
        """This rank's runs of rows, for each of a layer's tensors that is cut."""
        net, mlp, prefix = layer.attention, layer.mlp, "shared." * isinstance(layer.mlp, Experts)
        rows: dict[str, Sequence[range]] = {"output": [self.of(spec.hidden_size)]}
        if isinstance(net, Attention):
            rows |= dict.fromkeys(("query", "output_gate"), (_times(self.of(net.num_heads), net.head_dim),))
            rows |= dict.fromkeys(("key", "value"), (_times(self.of(net.num_kv_heads), net.head_dim),))
        else:
            keys, heads = _times(self.of(net.num_key_heads), net.key_dim), self.of(net.num_value_heads)
            values, all_keys = _times(heads, net.value_dim), net.num_key_heads * net.key_dim
            channels = [keys, _after(all_keys, keys), _after(2 * all_keys, values)]
            rows |= {"delta_qkv": channels, "delta_conv": channels, "output_gate": [values]}
            rows |= dict.fromkeys(("delta_beta", "delta_alpha", "delta_rate", "delta_step"), (heads,))
        if dense := mlp.shared if isinstance(mlp, Experts) else mlp:
            rows |= dict.fromkeys((f"{prefix}gate", f"{prefix}up"), (self.of(dense.size),))
            rows[f"{prefix}down"] = rows["output"]
        return rows

    def _layer(self, layer: Layer) -> Layer:
        net, mlp = layer.attention, layer.mlp
        if isinstance(net, Attention):
            net = replace(net, num_heads=len(self.of(net.num_heads)), num_kv_heads=len(self.of(net.num_kv_heads)))
        else:
            num_keys, num_values = len(self.of(net.num_key_heads)), len(self.of(net.num_value_heads))
            net = replace(net, num_key_heads=num_keys, num_value_heads=num_values)
        if isinstance(mlp, Mlp):
            mlp = self._mlp(mlp)
        elif self.size > 1:
            held = range(self.rank, mlp.num_experts, self.size)
            mlp = replace(mlp, held=held, shared=mlp.shared and self._mlp(mlp.shared))
        return replace(layer, attention=net, mlp=mlp)

    def _mlp(self, mlp: Mlp) -> Mlp:
        return replace(mlp, size=mlp.size // self.size)


def possible_sizes(spec: ModelSpec) -> list[int]:
    return [size for size in range(1, MAX_RANKS + 1) if not any(_obstacles(spec, size))]


def check_divides(name: str, spec: ModelSpec | None, size: int) -> None:
    if spec is None:
        raise ModelError(f"{name} is not of a known family, so it cannot run with tensor_parallel.")
    if size not in (sizes := possible_sizes(spec)):
        obstacle = next(_obstacles(spec, size), f"a replica has at most {MAX_RANKS}")
        raise ModelError(
            f"{name} cannot be shared among {size} ranks: {obstacle}. "
            f"tensor_parallel may be {', '.join(map(str, sizes))}."
        )


def _obstacles(spec: ModelSpec, size: int) -> Iterator[str]:
    for layer in {*spec.layers, *spec.mtp_layers}:
        net, dense = layer.attention, layer.mlp.shared if isinstance(layer.mlp, Experts) else layer.mlp
        is_delta = isinstance(net, DeltaNet)
        heads, shared = (
            (net.num_value_heads, net.num_key_heads) if isinstance(net, DeltaNet) else (net.num_heads, net.num_kv_heads)
        )
        counts = {"heads": heads, "hidden channels": spec.hidden_size, "MLP channels": dense.size if dense else 0}
        if size % shared:
            counts["key heads" if is_delta else "KV heads"] = shared
        yield from (f"it has {count} {what}" for what, count in counts.items() if count % size)


def _times(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _after(offset: int, rows: range) -> range:
    return range(offset + rows.start, offset + rows.stop)
