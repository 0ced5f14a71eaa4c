"""Decoder layers on the native kernels, in as few calls as possible: Python's overhead would double a draft's step."""

import ctypes
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch

from specdec_core.backends import recurrent
from specdec_core.backends.cpu import attention, library, structs
from specdec_core.backends.cpu.callbacks import Callbacks
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvCache
from specdec_core.models.layers import Attention, Layer, Recurrent


class NativeStack:
    """Implements `DecoderStack`. `rules` has each recurrent layer's kernel, and `owner` keeps the weights alive."""

    def __init__(
        self,
        specs: Sequence[Layer],
        layers: ctypes.Array,
        rules: Mapping[int, recurrent.Recurrence],
        callbacks: Callbacks,
        num_threads: int,
        owner: object,
    ) -> None:
        self._specs, self.layers, self._rules = specs, layers, rules
        self.callbacks, self._num_threads, self._owner = callbacks, num_threads, owner
        self._cuts = {0, len(specs), *rules}  # a call ends before each recurrent layer, whose state Python keeps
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
        kv, view, tapped = self.view_cache(cache), attention.view_batch(batch, layer_inputs), {}
        for first, end in pairwise(sorted(self._cuts.union(taps))):
            if first in taps:
                tapped[first] = x.clone()
            given = attention_input if first == 0 else None
            if first in self._rules:
                given = self._run_recurrence(first, x, batch)
            library.call("layers", self._num_threads, self.layers, kv, first, end, view, x, given)
            self.callbacks.check()
        return tapped

    def view_cache(self, cache: KvCache) -> ctypes.Array:
        if self._cache_view is None or self._cache_view[0] is not cache:
            views = (structs.KvLayer * len(self._specs))()
            for index, layer in enumerate(self._specs):
                if isinstance(mixer := layer.mixer, Attention):
                    views[index] = attention.view_layer(cache[index if mixer.kv_layer is None else mixer.kv_layer])
            self._cache_view = cache, views
        return self._cache_view[1]

    def _run_recurrence(self, index: int, hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        mixer = self._specs[index].mixer
        assert isinstance(mixer, Recurrent)
        inputs = hidden.new_empty(len(hidden), mixer.input_size)
        library.call("recurrent_inputs", self._num_threads, self.layers[index], hidden, inputs, len(hidden))
        return recurrent.advance(batch, index, mixer, inputs, self._rules[index])
