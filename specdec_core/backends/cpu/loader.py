"""Builds the structs of a model's layers from its spec and its weights, a slice of a tensor at a time."""

from functools import partial
from typing import Any

import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.backends.cpu.library import Buffer
from specdec_core.backends.cpu.packing import Arena, PackedMatrix
from specdec_core.models.spec import Attention, DeltaNet, Experts, Layer, Mlp, ModelSpec, Rope
from specdec_core.weights.interface import Weights, read_float32, read_optional


class Loader:
    """Everything that the structs point to is in `owned`, which must outlive them."""

    def __init__(self, spec: ModelSpec, weights: Weights, dtype: torch.dtype) -> None:
        self.owned: list[Buffer | PackedMatrix] = []
        self.is_quantised = False
        self._spec = spec
        self._weights = weights
        self._dtype = dtype
        self._arena = Arena()
        self._ropes: dict[Rope | None, structs.Rope] = {None: structs.Rope()}

    def packed(self, name: str) -> PackedMatrix:
        weights = self._weights
        bias = read_optional(weights, f"{name}.bias")
        matrix = PackedMatrix(partial(weights.read, name), weights.shape(name), bias, self._arena, self._dtype)
        self.is_quantised |= matrix.struct.format == structs.INTEGER
        self.owned.append(matrix)
        return matrix

    def norm(self, name: str) -> structs.Norm:
        weight, bias = read_float32(self._weights, name), read_optional(self._weights, f"{name}.bias")
        is_centred = self._spec.norm == "layer"
        return structs.Norm(self._keep(weight), self._keep(bias), len(weight), is_centred, self._spec.norm_eps)

    def layer(self, layer: Layer, prefix: str) -> structs.Layer:
        norms = ["attention_norm", "mlp_norm", *(["attention_post_norm", "mlp_post_norm"] * layer.has_post_norms)]
        fields: dict[str, Any] = {name: self.norm(prefix + name) for name in norms}
        if isinstance(layer.attention, Attention):
            fields |= self._attention(layer.attention, prefix)
        else:
            fields |= self._delta_net(layer.attention, prefix)
        fields["output"] = self._matrix(prefix + "output")
        if isinstance(layer.mlp, Experts):
            fields |= self._experts(layer.mlp, prefix)
        else:
            fields["mlp"] = self._mlp(layer.mlp, prefix)
        return structs.Layer(**fields, residual_scale=self._spec.residual_scale)

    def _attention(self, attention: Attention, prefix: str) -> dict[str, Any]:
        if (rope := attention.rope) and rope not in self._ropes:
            frequencies = torch.tensor(rope.frequencies, dtype=torch.float32)
            self._ropes[rope] = structs.Rope(self._keep(frequencies), len(frequencies), rope.scale)
        fields: dict[str, Any] = {
            "projections": tuple(self._matrix(prefix + name) for name in ("query", "key", "value")),
            "attention": structs.Attention(attention.num_heads, attention.window, attention.scale),
            "rope": self._ropes[rope],
        }
        if attention.has_head_norms:
            fields |= {name: self.norm(prefix + name) for name in ("query_norm", "key_norm")}
        if attention.has_output_gate:
            fields["output_gate"] = self._matrix(prefix + "output_gate")
        return fields

    def _delta_net(self, net: DeltaNet, prefix: str) -> dict[str, Any]:
        conv, rate, step = (read_float32(self._weights, f"{prefix}delta_{name}") for name in ("conv", "rate", "step"))
        vectors = (self._keep(each) for each in (conv.T.contiguous(), rate, step))
        sizes = (net.num_key_heads, net.num_value_heads, net.key_dim, net.value_dim, net.conv_size)
        return {
            "projections": tuple(self._matrix(f"{prefix}delta_{name}") for name in ("qkv", "beta", "alpha")),
            "output_gate": self._matrix(prefix + "output_gate"),
            "delta_net": structs.DeltaNet(*vectors, self.norm(prefix + "delta_norm"), *sizes),
        }

    def _experts(self, spec: Experts, prefix: str) -> dict[str, Any]:
        router = self._matrix(prefix + "router")
        each = (self._mlp(spec.expert, f"{prefix}experts.{index}.") for index in range(spec.num_experts))
        experts = self._keep((structs.Mlp * spec.num_experts)(*each))
        routing = structs.Routing(experts, router, num_routed=spec.num_routed, renormalises=spec.renormalises)
        if spec.shared is None:
            return {"routing": routing}
        routing.shared_router = self._matrix(prefix + "shared_router")
        return {"routing": routing, "mlp": self._mlp(spec.shared, prefix + "shared.")}

    def _mlp(self, mlp: Mlp, prefix: str) -> structs.Mlp:
        names = ("up", "gate", "down") if mlp.is_gated else ("up", "down")  # in the order they are read
        matrices = {name: self._matrix(prefix + name) for name in names}
        return structs.Mlp(**matrices, is_gelu=mlp.activation == "gelu_tanh")

    def _matrix(self, name: str) -> structs.Matrix:
        return self.packed(name).struct

    def _keep(self, buffer: Buffer | None) -> int | None:
        if buffer is not None:
            self.owned.append(buffer)
        return library.address(buffer)
