"""A whole model, and its MTP layer."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F

from specdec_core.backends import recurrent
from specdec_core.backends.attention import Attend
from specdec_core.backends.eager.layers import Context, Layer
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.ops import Ops
from specdec_core.backends.interface import ForwardBatch, Output
from specdec_core.backends.kv_cache import KvCache, KvShape
from specdec_core.models import spec as specs
from specdec_core.weights.interface import Weights


class Decoder:
    """Layers, by the prefix of their tensors, and the norm after them."""

    def __init__(self, layers: Mapping[str, specs.Layer], norm_name: str, load: Loader) -> None:
        self.kv_shape = KvShape.of(list(layers.values()))
        self._layers = [Layer(layer, i, load.under(prefix)) for i, (prefix, layer) in enumerate(layers.items())]
        self._norm = load.norm(norm_name)
        self._residual_scale = load.spec.residual_scale
        ropes = {layer.attention.rope for layer in layers.values() if isinstance(layer.attention, specs.Attention)}
        self._frequencies = {rope: torch.tensor(rope.frequencies, device=load.device) for rope in ropes if rope}

    def __call__(self, x: torch.Tensor, batch: ForwardBatch, cache: KvCache, attend: Attend, ops: Ops) -> torch.Tensor:
        """Overwrites `x`."""
        positions = batch.positions.to(x.device)[:, None]
        radians = {rope: positions * frequencies for rope, frequencies in self._frequencies.items()}
        angles = {rope: (turn.cos() * rope.scale, turn.sin() * rope.scale) for rope, turn in radians.items()}
        context = Context(batch, cache, angles, attend, ops)
        update = torch.zeros_like(x)
        for layer in self._layers:
            update = layer(x, update, context)
        return ops.add_and_norm(x, update, self._residual_scale, self._norm)


class EagerNetwork:
    """Without experts or a delta net, a forward reads no tensor on the host, so a CUDA graph can capture it."""

    def __init__(self, load: Loader, attend: Attend, ops: Ops) -> None:
        self.spec = spec = load.spec
        self.attend = attend
        self.ops = ops
        self._load = load
        self._embedding = load.matrix("embedding")
        self._positions = load.matrix("positions") if spec.num_positions else None
        if spec.is_tied and not load.kernel.takes_stored:
            self._head = load.kernel.linear(self._embedding, None)
        else:
            self._head = load.linear("embedding" if spec.is_tied else "head")
        self._decoder = Decoder({f"layers.{i}": layer for i, layer in enumerate(spec.layers)}, "norm", load)
        self.kv_shape = self._decoder.kv_shape
        self.state_bytes = recurrent.state_bytes(spec)

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        return self.output(self._decoder(self.embed(batch), batch, cache, self.attend, self.ops), batch)

    def embed(self, batch: ForwardBatch) -> torch.Tensor:
        device = self._embedding.device
        x = F.embedding(batch.token_ids.to(device), self._embedding) * self.spec.embedding_scale
        return x if self._positions is None else x + F.embedding(batch.positions.to(device), self._positions)

    def output(self, hidden: torch.Tensor, batch: ForwardBatch) -> Output:
        logits = self._head(hidden.index_select(0, batch.logit_rows.to(hidden.device))).float()
        return Output(logits if self.spec.logit_scale == 1 else logits * self.spec.logit_scale, hidden)

    def mtp_network(self, weights: Weights) -> "MtpNetwork":
        return MtpNetwork(self, replace(self._load, weights=weights))


class MtpNetwork:
    """The first MTP layer, over `ForwardBatch.hidden` and the next tokens."""

    state_bytes = 0

    def __init__(self, target: EagerNetwork, load: Loader) -> None:
        self._target = target
        self._embedding_norm = load.norm("mtp.0.embedding_norm")
        self._hidden_norm = load.norm("mtp.0.hidden_norm")
        self._join = load.linear("mtp.0.join")
        self._decoder = Decoder({"mtp.0": target.spec.mtp_layers[0]}, "mtp.0.norm", load)
        self.kv_shape = self._decoder.kv_shape

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        assert batch.hidden is not None
        target, ops = self._target, self._target.ops
        halves = [ops.norm(target.embed(batch), self._embedding_norm), ops.norm(batch.hidden, self._hidden_norm)]
        x = self._join(torch.cat(halves, dim=-1))
        return target.output(self._decoder(x, batch, cache, target.attend, ops), batch)
