"""The native back end's `Builder`: structs for the kernels, built a slice of a tensor at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from specdec_core.backends.cpu import attention as native_attention
from specdec_core.backends.cpu import library, structs
from specdec_core.backends.cpu.callbacks import Callbacks
from specdec_core.backends.cpu.library import Buffer
from specdec_core.backends.cpu.linear import multiply
from specdec_core.backends.cpu.packing import Allocate, Arena, PackedMatrix
from specdec_core.backends.cpu.recurrent import RULES
from specdec_core.backends.cpu.stack import NativeStack
from specdec_core.backends.cpu.streaming import Streamer
from specdec_core.backends.expert_cache import ExpertCache
from specdec_core.backends.interface import ForwardBatch, Output
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.network import Embedding, Function, Transformer
from specdec_core.backends.ranks import Ranks
from specdec_core.models.layers import Attention, Block, Experts, Layer, Mlp, Recurrent, Rope
from specdec_core.models.spec import ModelSpec
from specdec_core.weights.interface import Weights, read_float32, read_optional


def supports(spec: ModelSpec) -> bool:
    layers = (*spec.layers, *spec.mtp_layers)
    blocks = {block for layer in layers for block in (layer.mixer, layer.mlp)}
    head_dims = [size for block in blocks for size in block.head_dims]
    inner_sizes = [size for block in blocks for size in block.inner_sizes]
    sizes = [spec.hidden_size, spec.layer_input_size, *head_dims, *inner_sizes]
    fits = all(size % structs.MAX_LANES == 0 for size in sizes) and max(head_dims) <= structs.MAX_HEAD_DIM
    return fits and library.is_available()


class NativeBuilder:
    """Loads weights for the C kernels, which compute in float32.

    With `dtype` bfloat16, the inputs of bfloat16 weights are rounded to that first.
    """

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
        self._dtype, self.num_threads, self._expert_cache = dtype, num_threads, experts
        self._owned: list[Buffer | PackedMatrix] = []  # all that the structs point to
        self._arena, self._callbacks = Arena(), Callbacks()
        self._ranks = self._keep(self._callbacks.view_ranks(ranks)) if ranks else None
        self._streamer = experts and Streamer(experts, weights, self._pack, self._callbacks)
        self.outer_structs: dict[str, Any] = {}  # of the tables and norms outside the layers, by name
        self._ropes: dict[Rope | None, structs.Rope] = {None: structs.Rope()}

    def for_model(self, spec: ModelSpec, weights: Weights) -> "NativeBuilder":
        if not supports(spec):
            raise ValueError(f"the native kernels need its sizes to be multiples of {structs.MAX_LANES}")
        return NativeBuilder(spec, weights, self._dtype, self.num_threads, self.ranks, self._expert_cache)

    def to_device(self, batch: ForwardBatch) -> ForwardBatch:
        return batch

    def linear(self, name: str) -> Function:
        return self.embedding(name).project

    def norm(self, name: str) -> Function:
        self.outer_structs[name] = norm = self.norm_struct(name)

        def normalise(x: torch.Tensor) -> torch.Tensor:
            y = torch.empty(x.shape, dtype=torch.float32)
            library.call("norm", self.num_threads, norm, x.contiguous(), y, len(x))
            return y

        return normalise

    def embedding(self, name: str, *, is_head: bool = False) -> Embedding:
        matrix = self._pack(name, self._arena.take)
        self.outer_structs[name] = matrix.struct
        num_rows, size = matrix.struct.num_outputs, matrix.struct.num_inputs

        def look_up(ids: torch.Tensor) -> torch.Tensor:
            rows = torch.empty(_count_valid_ids(ids, num_rows), size, dtype=torch.float32)
            library.call("embed", self.num_threads, matrix.struct, ids, rows, len(rows))
            return rows

        return Embedding(look_up, partial(multiply, matrix, num_threads=self.num_threads))

    def stack(self, layers: Mapping[str, Layer]) -> NativeStack:
        specs, rules = list(layers.values()), {}
        built = (structs.Layer * len(layers))(*(self._layer(layer, prefix) for prefix, layer in layers.items()))
        for index, (prefix, layer) in enumerate(layers.items()):
            if isinstance(layer.mixer, Recurrent):
                rules[index] = rule = RULES[type(layer.mixer)](layer.mixer, prefix, self)
                built[index].gate_is_silu = rule.has_silu_gate
        return NativeStack(specs, built, rules, self._callbacks, self.num_threads, self)

    def float32(self, name: str, *, transposed: bool = False) -> int | None:
        tensor = read_float32(self.weights, name)
        return self._keep(tensor.T.contiguous() if transposed else tensor)

    def _layer(self, layer: Layer, prefix: str) -> structs.Layer:
        norms = ["attention_norm", "mlp_norm"]
        if layer.has_post_norms:
            norms += ["attention_post_norm", "mlp_post_norm"]
        fields: dict[str, Any] = {name: self.norm_struct(prefix + name) for name in norms}
        fields |= self._block(layer.mixer, prefix) | self._block(layer.mlp, prefix)
        for name in ("output_gate", "output"):
            if name in layer.mixer.tensors(self.spec.hidden_size):
                fields[name] = self._matrix(prefix + name, self._ranks if name == "output" else None)
        if self.spec.layer_input_size:
            fields |= {name: self._matrix(prefix + name) for name in ("input_gate", "input_down")}
            fields["input_norm"] = self.norm_struct(prefix + "input_norm")
        scale = float(read_float32(self.weights, prefix + "output_scale")) if layer.has_output_scale else 1.0
        return structs.Layer(**fields, residual_scale=self.spec.residual_scale, output_scale=scale)

    def _block(self, block: Block, prefix: str) -> dict[str, Any]:
        """A block's fields of the layer's struct."""
        match block:
            case Attention():
                return self._attention(block, prefix)
            case Recurrent():
                matrices = tuple(self._matrix(prefix + name) for name in block.input_matrices)
                return {"projections": matrices, "is_recurrent": True}
            case Mlp():
                return {"mlp": self._mlp(block, prefix, self._ranks)}
            case Experts():
                shared = self._mlp(block.shared, prefix + "shared.", self._ranks) if block.shared else structs.Mlp()
                return {"routing": self._routing(block, prefix), "mlp": shared}
        raise TypeError(f"the native kernels have no {type(block).__name__}")

    def _attention(self, attention: Attention, prefix: str) -> dict[str, Any]:
        if (rope := attention.rope) and rope not in self._ropes:
            frequencies = torch.tensor(rope.frequencies, dtype=torch.float32)
            self._ropes[rope] = structs.Rope(self._keep(frequencies), len(frequencies), rope.scale, rope.shift)
        only_reads = not attention.has_own_kv
        matrices = {name: self._matrix(prefix + name) for name in dict.fromkeys(attention.projections)}
        fields: dict[str, Any] = {
            "projections": tuple(matrices[name] for name in attention.projections),
            "attention": structs.Attention(attention.num_heads, attention.window, attention.scale, only_reads),
            "rope": self._ropes[rope],
        }
        if attention.has_sinks:
            fields["attention"].sinks = self.float32(prefix + "sinks")
        if attention.has_head_norms:
            fields |= {f"{name}_norm": self.norm_struct(f"{prefix}{name}_norm") for name in attention.projections[:2]}
        if attention.has_value_norm:
            ones = torch.ones(attention.head_dim)
            fields["value_norm"] = structs.Norm(self._keep(ones), None, len(ones), False, self.spec.norm_eps)
        return fields

    def _routing(self, spec: Experts, prefix: str) -> structs.Routing:
        experts = (structs.Mlp * spec.num_experts)()
        for index in spec.local_experts:
            streamed = _mlp_struct(spec.expert)
            experts[index] = streamed if self._streamer else self._mlp(spec.expert, f"{prefix}experts.{index}.")
        routing = structs.Routing(self._keep(experts), self._matrix(prefix + "router"))
        routing.num_routed, routing.renormalises = spec.num_routed, spec.renormalises
        routing.ranks, routing.rank = self._ranks, spec.local_experts.start
        if self._streamer and spec.local_experts:
            routing.fetch = self._streamer.layer(prefix, spec.expert.matrices, spec.local_experts, experts)
        if spec.has_own_norms:
            routing.router_norm = self.norm_struct(prefix + "router_norm", self.spec.hidden_size**-0.5)
            routing.norm = self.norm_struct(prefix + "experts_norm")
            routing.post_norm = self.norm_struct(prefix + "experts_post_norm")
            routing.shared_post_norm = self.norm_struct(prefix + "shared_post_norm")
            routing.scales = self.float32(prefix + "expert_scales")
        elif spec.shared:
            routing.shared_router = self._matrix(prefix + "shared_router")
        return routing

    def _mlp(self, mlp: Mlp, prefix: str, ranks: int | None = None) -> structs.Mlp:
        matrices = {name: self._matrix(prefix + name, ranks if name == "down" else None) for name in mlp.matrices}
        return _mlp_struct(mlp, **matrices)

    def norm_struct(self, name: str, factor: float = 1.0) -> structs.Norm:
        weight, bias = read_float32(self.weights, name) * factor, read_optional(self.weights, f"{name}.bias")
        is_centred = self.spec.norm == "layer"
        return structs.Norm(self._keep(weight), self._keep(bias), len(weight), is_centred, self.spec.norm_eps)

    def _matrix(self, name: str, ranks: int | None = None) -> structs.Matrix:
        self._owned.append(matrix := self._pack(name, self._arena.take))
        matrix.struct.ranks = ranks
        return matrix.struct

    def _pack(self, name: str, allocate: Allocate) -> PackedMatrix:
        bias = read_optional(self.weights, f"{name}.bias")
        return PackedMatrix(
            partial(self.weights.read, name),
            self.weights.shape(name),
            bias,
            allocate,
            self._dtype,
            extent=self.weights.extent(name),
            num_threads=self.num_threads,
        )

    def _keep(self, buffer: Buffer | None) -> int | None:
        if buffer is not None:
            self._owned.append(buffer)
        return library.address(buffer)


class NativeTransformer(Transformer):
    """Runs a whole forward as one call into C where the model allows that.

    A forward pushes the interpreter out of the processor's caches, so each Python call around it is several times
    slower than usual, and together they would be a sixth of a small draft's step.
    """

    def __init__(self, builder: NativeBuilder, taps: Sequence[int] = (), suppressed_ids: Sequence[int] = ()) -> None:
        super().__init__(builder, taps, suppressed_ids)
        spec, built, self._num_threads = self.spec, builder.outer_structs, builder.num_threads
        self._is_one_call = not (
            taps or builder.ranks or spec.state_bytes or spec.num_positions or spec.layer_input_size
        )
        self._model = structs.Model(built["embedding"], built["embedding" if spec.is_tied else "head"], built["norm"])
        self._model.num_layers, self._model.embedding_scale = len(spec.layers), spec.embedding_scale
        self._cache: KvCache | None = None

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        stack, spec, model = self._stack, self.spec, self._model
        if not self._is_one_call:
            return super().forward(batch, cache)
        assert isinstance(stack, NativeStack)
        if cache is not self._cache:
            self._cache = cache
            model.layers, model.kv = library.address(stack.layers), library.address(stack.view_cache(cache))
        ids, rows, num_logits = batch.token_ids, batch.logit_rows, batch.logit_rows.shape[0]
        hidden = torch.empty(_count_valid_ids(ids, spec.vocab_size), spec.hidden_size, dtype=torch.float32)
        logits = torch.empty(num_logits, spec.vocab_size, dtype=torch.float32)
        view = native_attention.view_batch(batch)
        library.call("forward", self._num_threads, model, view, ids, rows, num_logits, hidden, logits)
        stack.callbacks.check()
        return Output(self._finish_logits(logits), hidden)


def _mlp_struct(mlp: Mlp, **matrices: structs.Matrix) -> structs.Mlp:
    return structs.Mlp(**matrices, is_gelu=mlp.activation == "gelu_tanh", clamp=mlp.clamp, alpha=mlp.alpha)


def _count_valid_ids(ids: torch.Tensor, num_rows: int) -> int:
    """Raises if an id is outside a table, where C would read whatever lies there."""
    listed = ids.tolist()
    if not 0 <= min(listed) <= max(listed) < num_rows:
        raise IndexError(f"an id lies outside the table of {num_rows}")
    return len(listed)
