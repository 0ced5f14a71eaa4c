"""The eager back end's `Builder`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from specdec_core.backends.eager.layers import EagerLayer
from specdec_core.backends.eager.loader import ForwardContext, Loader
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.network import Embedding, Function
from specdec_core.backends.transfer import to_device
from specdec_core.models.layers import Attention, Layer
from specdec_core.models.spec import ModelSpec
from specdec_core.weights.interface import Weights


class EagerBuilder:
    def __init__(self, loader: Loader) -> None:
        self.spec, self.weights, self.ranks, self.device = loader.spec, loader.weights, loader.ranks, loader.device
        self.loader = loader
        self.has_separate_experts = False  # which wait for the device, so that no graph can hold them

    def for_model(self, spec: ModelSpec, weights: Weights) -> "EagerBuilder":
        return EagerBuilder(replace(self.loader, spec=spec, weights=weights))

    def to_device(self, batch: ForwardBatch) -> ForwardBatch:
        return to_device(self.with_states(batch), self.device)

    def with_states(self, batch: ForwardBatch) -> ForwardBatch:
        return self.loader.kernels.recurrence.prepare(batch) if batch.recurrent else batch

    def linear(self, name: str) -> Function:
        return self.loader.linear(name)

    def norm(self, name: str) -> Function:
        norm, kernels = self.loader.norm(name), self.loader.kernels
        return lambda x: kernels.ops.norm(x, norm)

    def embedding(self, name: str, *, is_head: bool = False) -> Embedding:
        loader = self.loader
        if loader.is_packed(name):
            packed = loader.packed(name)
            return Embedding(packed.rows, lambda x: loader.kernels.multiply(packed, x))
        rows = loader.matrix(name)
        project: Function = partial(F.linear, weight=rows)
        if is_head:
            project = loader.linear(name) if loader.kernel.takes_stored else loader.kernel.linear(rows, None)
        return Embedding(partial(F.embedding, weight=rows), project)

    def stack(self, layers: Mapping[str, Layer]) -> "EagerStack":
        stack = EagerStack(layers, self.loader)
        self.has_separate_experts |= any(layer.mlp.waits_for_device for layer in stack.layers)
        return stack


class EagerStack:
    """Implements `DecoderStack`."""

    def __init__(self, layers: Mapping[str, Layer], loader: Loader) -> None:
        self.layers = [
            EagerLayer(layer, index, loader.under(prefix)) for index, (prefix, layer) in enumerate(layers.items())
        ]
        self._residual_scale = loader.spec.residual_scale
        ropes = {layer.mixer.rope for layer in layers.values() if isinstance(layer.mixer, Attention)}
        self._frequencies = {rope: torch.tensor(rope.frequencies, device=loader.device) for rope in ropes if rope}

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
        radians = {rope: (batch.positions[:, None] + rope.shift) * each for rope, each in self._frequencies.items()}
        angles = {rope: (angle.cos() * rope.scale, angle.sin() * rope.scale) for rope, angle in radians.items()}
        context, update, tapped = ForwardContext(batch, cache, angles, layer_inputs), None, {}
        for index, layer in enumerate(self.layers):
            if index in taps:
                tapped[index] = x.clone() if update is None else x.add(update, alpha=self._residual_scale)
            update = layer(x, update, context, None if index else attention_input)
        if update is not None:
            x.add_(update, alpha=self._residual_scale)
        return tapped
