"""A `ModelSpec` on the native kernels. Its layers are one call: through Python, half of a draft's step is overhead.

Whatever Python does to the numbers here is exact or elementwise, so a row's logits keep their bits at any width.
"""

import ctypes
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise

import torch

from specdec_core.backends import recurrent
from specdec_core.backends.cpu import attention, library, structs
from specdec_core.backends.cpu.linear import multiply
from specdec_core.backends.cpu.loader import Loader
from specdec_core.backends.cpu.packing import PackedMatrix
from specdec_core.backends.interface import ForwardBatch, Output
from specdec_core.backends.kv_cache import KvCache, KvShape
from specdec_core.models.spec import DeltaNet, Experts, Layer, ModelSpec
from specdec_core.weights.interface import Weights


def supports(spec: ModelSpec) -> bool:
    layers = (*spec.layers, *spec.mtp_layers)
    head_dims = [size for layer in layers for size in _head_dims(layer)]
    sizes = [spec.hidden_size, *head_dims, *(size for layer in layers for size in _mlp_sizes(layer))]
    fits = all(size % structs.MAX_LANES == 0 for size in sizes) and max(head_dims) <= structs.MAX_HEAD_DIM
    return fits and library.is_available()


class NativeNetwork:
    """Computes in float32. With `dtype` bfloat16, the inputs of bfloat16 weights are rounded to that first."""

    def __init__(self, spec: ModelSpec, weights: Weights, dtype: torch.dtype, num_threads: int) -> None:
        self.spec = spec
        self.num_threads = num_threads
        self.kv_shape = KvShape.of(spec.layers)
        self.state_bytes = recurrent.state_bytes(spec)
        self._dtype = dtype
        loader = Loader(spec, weights, dtype)
        layers = {f"layers.{index}.": layer for index, layer in enumerate(spec.layers)}
        self._stack = _Stack(loader, layers, "norm", num_threads)
        self._embedding = loader.packed("embedding")
        self._head = self._embedding if spec.is_tied else loader.packed("head")
        self._positions = loader.packed("positions") if spec.num_positions else None
        self.is_quantised = loader.is_quantised

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        hidden = self.embed(batch.token_ids)
        if self._positions:
            hidden += self._look_up(self._positions, batch.positions)
        self._stack.run(hidden, batch, cache)
        return self.output(hidden, batch)

    def mtp_network(self, weights: Weights) -> "NativeMtpNetwork":
        return NativeMtpNetwork(self, Loader(self.spec, weights, self._dtype))

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        hidden = self._look_up(self._embedding, token_ids)
        return hidden if self.spec.embedding_scale == 1 else hidden.mul_(self.spec.embedding_scale)

    def output(self, hidden: torch.Tensor, batch: ForwardBatch) -> Output:
        logits = multiply(self._head, hidden.index_select(0, batch.logit_rows), self.num_threads)
        return Output(logits if self.spec.logit_scale == 1 else logits.mul_(self.spec.logit_scale), hidden)

    def _look_up(self, table: PackedMatrix, ids: torch.Tensor) -> torch.Tensor:
        listed = ids.tolist()
        if not 0 <= min(listed) <= max(listed) < table.struct.num_outputs:  # C would read whatever lies there
            raise IndexError(f"an id lies outside the table of {table.struct.num_outputs}")
        rows = torch.empty(len(listed), self.spec.hidden_size, dtype=torch.float32)
        library.call("embed", self.num_threads, table.struct, ids, rows, len(listed))
        return rows


class NativeMtpNetwork:
    """The model's first MTP layer, over `ForwardBatch.hidden` and the next tokens."""

    state_bytes = 0

    def __init__(self, target: NativeNetwork, loader: Loader) -> None:
        layer = target.spec.mtp_layers[0]
        self.kv_shape = KvShape.of([layer])
        self._target = target
        self._norms = [loader.norm("mtp.0.embedding_norm"), loader.norm("mtp.0.hidden_norm")]
        self._join = loader.packed("mtp.0.join")
        self._stack = _Stack(loader, {"mtp.0.": layer}, "mtp.0.norm", target.num_threads)

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        assert batch.hidden is not None
        num_threads = self._target.num_threads
        halves = torch.stack([self._target.embed(batch.token_ids), batch.hidden.float()])
        for norm, half in zip(self._norms, halves, strict=True):
            library.call("norm", num_threads, norm, half, half, len(half))
        hidden = multiply(self._join, halves.transpose(0, 1).flatten(1), num_threads)
        self._stack.run(hidden, batch, cache)
        return self._target.output(hidden, batch)


class _Stack:
    """Layers, by the prefix of their names, and the norm after them."""

    def __init__(self, loader: Loader, layers: Mapping[str, Layer], norm: str, num_threads: int) -> None:
        self._specs = list(layers.values())
        self._layers = (structs.Layer * len(layers))(*(loader.layer(layer, prefix) for prefix, layer in layers.items()))
        self._norm = loader.norm(norm)
        self._owned = loader.owned
        self._num_threads = num_threads
        # A call ends before each delta net, whose state is kept in Python.
        cuts = [index for index, layer in enumerate(self._specs) if index == 0 or isinstance(layer.attention, DeltaNet)]
        self._spans = list(pairwise([*cuts, len(layers)]))
        self._cache_view: tuple[KvCache, ctypes.Array] | None = None

    def run(self, hidden: torch.Tensor, batch: ForwardBatch, cache: KvCache) -> None:
        """In place."""
        kv, view = self._view(cache), attention.view_batch(batch)
        for first, end in self._spans:
            net = self._specs[first].attention
            heads = self._delta_net(first, net, hidden, batch) if isinstance(net, DeltaNet) else None
            library.call("layers", self._num_threads, self._layers, kv, first, end, view, hidden, heads)
        library.call("norm", self._num_threads, self._norm, hidden, hidden, view.num_tokens)

    def _view(self, cache: KvCache) -> ctypes.Array:
        if self._cache_view is None or self._cache_view[0] is not cache:
            views = (structs.KvLayer * len(self._specs))()
            for index, layer in cache.items():
                views[index] = attention.view_layer(layer)
            self._cache_view = cache, views
        return self._cache_view[1]

    def _delta_net(self, index: int, net: DeltaNet, hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        inputs = hidden.new_empty(len(hidden), net.conv_dim + 2 * net.num_value_heads)
        library.call("delta_inputs", self._num_threads, self._layers[index], hidden, inputs, len(hidden))
        rule, positions = partial(self._delta_rule, index, net), batch.positions.tolist()
        spans = zip(batch.recurrent, pairwise(batch.starts.tolist()), strict=True)
        return torch.cat(
            [recurrent.advance(step, index, net, positions[a], inputs[a:b], rule) for step, (a, b) in spans]
        )

    def _delta_rule(
        self, index: int, net: DeltaNet, inputs: torch.Tensor, matrix: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        state = (
            inputs.new_zeros(1, net.num_value_heads, net.key_dim, net.value_dim) if matrix is None else matrix.clone()
        )
        heads = inputs.new_empty(len(inputs) - (net.conv_size - 1), net.num_value_heads * net.value_dim)
        library.call("delta_rule", self._num_threads, self._layers[index].delta_net, inputs, state, heads, len(heads))
        return heads, state


def _head_dims(layer: Layer) -> tuple[int, ...]:
    net = layer.attention
    return (net.key_dim, net.value_dim) if isinstance(net, DeltaNet) else (net.head_dim,)


def _mlp_sizes(layer: Layer) -> Iterator[int]:
    mlps = (layer.mlp.expert, layer.mlp.shared) if isinstance(layer.mlp, Experts) else (layer.mlp,)
    return (mlp.size for mlp in mlps if mlp)
