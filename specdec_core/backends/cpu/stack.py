"""Layers on the native kernels. They are one call: through Python, half of a draft's step is overhead."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch

from specdec_core.backends import recurrent
from specdec_core.backends.cpu import attention, library, structs
from specdec_core.backends.cpu.callbacks import Callbacks
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvCache
from specdec_core.models.spec import Attention, DeltaNet, Layer


class NativeStack:
    """Implements `Stack`. `owner` keeps alive all that the structs point to."""

    def __init__(
        self, specs: Sequence[Layer], layers: ctypes.Array, callbacks: Callbacks, num_threads: int, owner: object
    ) -> None:
        self._specs, self._layers, self._callbacks, self._owner = specs, layers, callbacks, owner
        self._num_threads = num_threads
        # A call ends before each delta net, whose state is kept in Python.
        self._cuts = {0, len(specs), *(i for i, layer in enumerate(specs) if isinstance(layer.attention, DeltaNet))}
        self._cache_view: tuple[KvCache, ctypes.Array] | None = None

    def __call__(
        self,
        x: torch.Tensor,
        batch: ForwardBatch,
        cache: KvCache,
        *,
        taps: Sequence[int] = (),
        layer_inputs: torch.Tensor | None = None,
        attention_input: torch.Tensor | None = None,
    ) -> Mapping[int, torch.Tensor]:
        kv, view, tapped = self._view(cache), attention.view_batch(batch, layer_inputs), {}
        for first, end in pairwise(sorted(self._cuts.union(taps))):
            if first in taps:
                tapped[first] = x.clone()
            net, given = self._specs[first].attention, None if first else attention_input
            if isinstance(net, DeltaNet):
                given = self._delta_net(first, net, x, batch)
            library.call("layers", self._num_threads, self._layers, kv, first, end, view, x, given)
            self._callbacks.check()
        return tapped

    def _view(self, cache: KvCache) -> ctypes.Array:
        if self._cache_view is None or self._cache_view[0] is not cache:
            views = (structs.KvLayer * len(self._specs))()
            for index, layer in enumerate(self._specs):
                if isinstance(net := layer.attention, Attention):
                    views[index] = attention.view_layer(cache[index if net.kv_layer is None else net.kv_layer])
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
