"""The native back end's `Parts`: structs for the kernels, built a slice of a tensor at a time."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.backends.cpu.callbacks import Callbacks
from specdec_core.backends.cpu.library import Buffer
from specdec_core.backends.cpu.linear import multiply
from specdec_core.backends.cpu.packing import Allocate, Arena, PackedMatrix
from specdec_core.backends.cpu.stack import NativeStack
from specdec_core.backends.cpu.streaming import Streamer
from specdec_core.backends.expert_cache import ExpertCache
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.network import Function, Table
from specdec_core.backends.ranks import Ranks
from specdec_core.models.spec import Attention, DeltaNet, Experts, Layer, Mlp, ModelSpec, Rope
from specdec_core.weights.interface import Weights, read_float32, read_optional


def supports(spec: ModelSpec) -> bool:
    layers = (*spec.layers, *spec.mtp_layers)
    head_dims = [size for layer in layers for size in _head_dims(layer)]
    sizes = [
        spec.hidden_size,
        spec.layer_input_size,
        *head_dims,
        *(size for each in layers for size in _mlp_sizes(each)),
    ]
    fits = all(size % structs.MAX_LANES == 0 for size in sizes) and max(head_dims) <= structs.MAX_HEAD_DIM
    return fits and library.is_available()


class NativeParts:
    """Computes in float32. With `dtype` bfloat16, the inputs of bfloat16 weights are rounded to that first."""

    device = torch.device("cpu")

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        dtype: torch.dtype,
        num_threads: int,
        ranks: Ranks | None = None,
        experts: ExpertCache | None = None,
    ) -> None:
        self.spec, self.weights, self.ranks = spec, weights, ranks
        self._dtype, self._num_threads, self._expert_cache = dtype, num_threads, experts
        self._owned: list[Buffer | PackedMatrix] = []  # all that the structs point to
        self._arena, self._callbacks = Arena(), Callbacks()
        self._ranks = self._keep(self._callbacks.view_ranks(ranks)) if ranks else None
        self._streamer = experts and Streamer(experts, weights, self._pack, self._callbacks)
        self._ropes: dict[Rope | None, structs.Rope] = {None: structs.Rope()}

    def of(self, spec: ModelSpec, weights: Weights) -> "NativeParts":
        if not supports(spec):
            raise ValueError(f"the native kernels need its sizes to be multiples of {structs.MAX_LANES}")
        return NativeParts(spec, weights, self._dtype, self._num_threads, self.ranks, self._expert_cache)

    def place(self, batch: ForwardBatch) -> ForwardBatch:
        return batch

    def linear(self, name: str) -> Function:
        return self.table(name).project

    def normaliser(self, name: str) -> Function:
        norm = self._norm(name)

        def normalise(x: torch.Tensor) -> torch.Tensor:
            y = torch.empty(x.shape, dtype=torch.float32)
            library.call("norm", self._num_threads, norm, x.contiguous(), y, len(x))
            return y

        return normalise

    def table(self, name: str, *, is_head: bool = False) -> Table:
        matrix = self._pack(name, self._arena.take)
        num_rows, size = matrix.struct.num_outputs, matrix.struct.num_inputs

        def look_up(ids: torch.Tensor) -> torch.Tensor:
            listed = ids.tolist()
            if not 0 <= min(listed) <= max(listed) < num_rows:  # C would read whatever lies there
                raise IndexError(f"an id lies outside the table of {num_rows}")
            rows = torch.empty(len(listed), size, dtype=torch.float32)
            library.call("embed", self._num_threads, matrix.struct, ids, rows, len(listed))
            return rows

        return Table(look_up, partial(multiply, matrix, num_threads=self._num_threads))

    def stack(self, layers: Mapping[str, Layer]) -> NativeStack:
        built = (structs.Layer * len(layers))(*(self._layer(layer, prefix) for prefix, layer in layers.items()))
        return NativeStack(list(layers.values()), built, self._callbacks, self._num_threads, self)

    def _layer(self, layer: Layer, prefix: str) -> structs.Layer:
        norms = ["attention_norm", "mlp_norm", *(["attention_post_norm", "mlp_post_norm"] * layer.has_post_norms)]
        fields: dict[str, Any] = {name: self._norm(prefix + name) for name in norms}
        if isinstance(layer.attention, Attention):
            fields |= self._attention(layer.attention, prefix)
        else:
            fields |= self._delta_net(layer.attention, prefix)
        fields["output"] = self._matrix(prefix + "output", self._ranks)
        if isinstance(layer.mlp, Experts):
            fields["routing"] = self._routing(layer.mlp, prefix)
        dense, under = (layer.mlp.shared, "shared.") if isinstance(layer.mlp, Experts) else (layer.mlp, "")
        if dense:
            fields["mlp"] = self._mlp(dense, prefix + under, self._ranks)
        if self.spec.layer_input_size:
            fields |= {name: self._matrix(prefix + name) for name in ("input_gate", "input_down")}
            fields["input_norm"] = self._norm(prefix + "input_norm")
        scale = float(read_float32(self.weights, prefix + "output_scale")) if layer.has_output_scale else 1.0
        return structs.Layer(**fields, residual_scale=self.spec.residual_scale, output_scale=scale)

    def _attention(self, attention: Attention, prefix: str) -> dict[str, Any]:
        if (rope := attention.rope) and rope not in self._ropes:
            frequencies = torch.tensor(rope.frequencies, dtype=torch.float32)
            self._ropes[rope] = structs.Rope(self._keep(frequencies), len(frequencies), rope.scale, rope.shift)
        only_reads = attention.kv_layer is not None
        matrices = {name: self._matrix(prefix + name) for name in dict.fromkeys(attention.projections)}
        fields: dict[str, Any] = {
            "projections": tuple(matrices[name] for name in attention.projections),
            "attention": structs.Attention(attention.num_heads, attention.window, attention.scale, only_reads),
            "rope": self._ropes[rope],
        }
        if attention.has_head_norms:
            fields |= {f"{name}_norm": self._norm(f"{prefix}{name}_norm") for name in attention.projections[:2]}
        if attention.has_value_norm:
            ones = torch.ones(attention.head_dim)
            fields["value_norm"] = structs.Norm(self._keep(ones), None, len(ones), False, self.spec.norm_eps)
        if attention.has_output_gate:
            fields["output_gate"] = self._matrix(prefix + "output_gate")
        return fields

    def _delta_net(self, net: DeltaNet, prefix: str) -> dict[str, Any]:
        conv, rate, step = (read_float32(self.weights, f"{prefix}delta_{name}") for name in ("conv", "rate", "step"))
        vectors = (self._keep(each) for each in (conv.T.contiguous(), rate, step))
        sizes = (net.num_key_heads, net.num_value_heads, net.key_dim, net.value_dim, net.conv_size)
        return {
            "projections": tuple(self._matrix(f"{prefix}delta_{name}") for name in ("qkv", "beta", "alpha")),
            "output_gate": self._matrix(prefix + "output_gate"),
            "delta_net": structs.DeltaNet(*vectors, self._norm(prefix + "delta_norm"), *sizes),
        }

    def _routing(self, spec: Experts, prefix: str) -> structs.Routing:
        experts = (structs.Mlp * spec.num_experts)()
        for index in spec.own:
            streamed = structs.Mlp(is_gelu=spec.expert.activation == "gelu_tanh")
            experts[index] = streamed if self._streamer else self._mlp(spec.expert, f"{prefix}experts.{index}.")
        routing = structs.Routing(self._keep(experts), self._matrix(prefix + "router"))
        routing.num_routed, routing.renormalises = spec.num_routed, spec.renormalises
        routing.ranks, routing.rank = self._ranks, spec.own.start
        if self._streamer and spec.own:
            routing.fetch = self._streamer.layer(prefix, spec.expert.matrices, spec.own, experts)
        if spec.has_own_norms:
            routing.router_norm = self._norm(prefix + "router_norm", self.spec.hidden_size**-0.5)
            names = ("experts_norm", "experts_post_norm", "shared_post_norm")
            routing.norm, routing.post_norm, routing.shared_post_norm = (self._norm(prefix + name) for name in names)
            routing.scales = self._keep(read_float32(self.weights, prefix + "expert_scales"))
        elif spec.shared:
            routing.shared_router = self._matrix(prefix + "shared_router")
        return routing

    def _mlp(self, mlp: Mlp, prefix: str, ranks: int | None = None) -> structs.Mlp:
        matrices = {name: self._matrix(prefix + name, ranks if name == "down" else None) for name in mlp.matrices}
        return structs.Mlp(**matrices, is_gelu=mlp.activation == "gelu_tanh")

    def _norm(self, name: str, factor: float = 1.0) -> structs.Norm:
        weight, bias = read_float32(self.weights, name) * factor, read_optional(self.weights, f"{name}.bias")
        is_centred = self.spec.norm == "layer"
        return structs.Norm(self._keep(weight), self._keep(bias), len(weight), is_centred, self.spec.norm_eps)

    def _matrix(self, name: str, ranks: int | None = None) -> structs.Matrix:
        self._owned.append(matrix := self._pack(name, self._arena.take))
        matrix.struct.ranks = ranks
        return matrix.struct

    def _pack(self, name: str, allocate: Allocate) -> PackedMatrix:
        bias = read_optional(self.weights, f"{name}.bias")
        return PackedMatrix(partial(self.weights.read, name), self.weights.shape(name), bias, allocate, self._dtype)

    def _keep(self, buffer: Buffer | None) -> int | None:
        if buffer is not None:
            self._owned.append(buffer)
        return library.address(buffer)


def _head_dims(layer: Layer) -> tuple[int, ...]:
    net = layer.attention
    return (net.key_dim, net.value_dim) if isinstance(net, DeltaNet) else (net.head_dim,)


def _mlp_sizes(layer: Layer) -> Iterator[int]:
    mlps = (layer.mlp.expert, layer.mlp.shared) if isinstance(layer.mlp, Experts) else (layer.mlp,)
    return (mlp.size for mlp in mlps if mlp)
