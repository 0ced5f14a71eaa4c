"""A whole model, put together from the matrices, norms and layers that a back end's `Builder` loads.

All arithmetic in this module is elementwise, so it keeps a back end's batch invariance.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from specdec_core.backends.interface import ForwardBatch, Output, TokenSuppressor
from specdec_core.backends.kv_cache import KvCache, KvShape
from specdec_core.backends.ranks import Ranks
from specdec_core.models.layers import Layer
from specdec_core.models.spec import ModelSpec
from specdec_core.weights.interface import Weights

Function = Callable[[torch.Tensor], torch.Tensor]  # from rows to rows; it does not change its input


class Embedding(NamedTuple):
    look_up: Function  # ids to rows
    project: Function  # rows to their products with all of the table's


class DecoderStack(Protocol):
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
        """Run the layers on `x`, in place. Returns copies of it as it entered the tapped layers.

        `layer_inputs` is [tokens, layers, size]. The first layer's attention reads `attention_input` in place of x.
        """


class Builder(Protocol):
    """Loads the tensors of one spec. With `ranks`, they are this rank's shard."""

    spec: ModelSpec
    weights: Weights
    ranks: Ranks | None
    device: torch.device

    def linear(self, name: str) -> Function: ...

    def norm(self, name: str) -> Function: ...

    def embedding(self, name: str, *, is_head: bool = False) -> Embedding: ...

    def stack(self, layers: Mapping[str, Layer]) -> DecoderStack:
        """Load decoder layers, given by the prefix of their tensors' names."""

    def to_device(self, batch: ForwardBatch) -> ForwardBatch:
        """Move a batch to where the layers need it."""

    def for_model(self, spec: ModelSpec, weights: Weights) -> "Builder":
        """A builder of the same back end for another spec, such as a head's."""


class SpecNetwork(ABC):
    """A `Network` in three steps, so that a CUDA graph can hold the middle one."""

    builder: Builder
    kv_shapes: Sequence[KvShape] = ()
    state_bytes = 0
    input_size = 0  # of a row of `ForwardBatch.hidden`, once prepared

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        return batch

    @abstractmethod
    def body(self, batch: ForwardBatch, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        """Two rows for each token: the input of `logits`, and the hidden state that a head reads."""

    @abstractmethod
    def logits(self, x: torch.Tensor) -> torch.Tensor: ...

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        batch = self.builder.to_device(self.prepare(batch))
        x, hidden = self.body(batch, cache)
        return Output(self.logits(x.index_select(0, batch.logit_rows)), hidden)


class Transformer(SpecNetwork):
    """A language model. Its hidden states are the last norm's outputs, or the inputs of the layers in `taps`."""

    def __init__(self, builder: Builder, taps: Sequence[int] = (), suppressed_ids: Sequence[int] = ()) -> None:
        self.builder = builder
        self.spec = spec = builder.spec
        self.kv_shapes = KvShape.of(spec.layers)
        self.state_bytes = spec.state_bytes
        self._taps = taps
        self._suppress = TokenSuppressor(suppressed_ids, builder.device)
        self._stack = builder.stack(spec.named_layers)
        self._norm = builder.norm("norm")
        self._embedding = self._vocabulary("embedding", is_head=spec.is_tied)
        self._head = self._embedding.project if spec.is_tied else self._whole_logits(builder.linear("head"))
        self._positions = builder.embedding("positions") if spec.num_positions else None
        if spec.layer_input_size:
            self._layer_embedding = self._vocabulary("layer_embedding")
            self._layer_projection = builder.linear("layer_projection")
            self._layer_norm = builder.norm("layer_norm")

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        x = self._embedding.look_up(token_ids)
        return x if self.spec.embedding_scale == 1 else x.mul_(self.spec.embedding_scale)

    def body(self, batch: ForwardBatch, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.embed(batch.token_ids)
        if self._positions:
            x += self._positions.look_up(batch.positions)
        layer_inputs = self._layer_inputs(batch.token_ids, x) if self.spec.layer_input_size else None
        tapped = self._stack(x, batch, cache, taps=self._taps, layer_inputs=layer_inputs)
        last = self._norm(x)
        return last, torch.cat([tapped.get(index, x) for index in self._taps], dim=1) if self._taps else last

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self._finish_logits(self.raw_logits(x))

    def raw_logits(self, x: torch.Tensor) -> torch.Tensor:
        """The head's outputs, before any scale or cap."""
        return self._head(x).float()

    def _finish_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Scale, cap and suppress the head's outputs, in place."""
        return self._suppress(scale_and_cap(logits, self.spec))

    def _layer_inputs(self, token_ids: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        size = self.spec.layer_input_size
        projected = self._layer_norm(self._layer_projection(x).mul_(self.spec.hidden_size**-0.5).view(-1, size))
        own = self._layer_embedding.look_up(token_ids).mul_(math.sqrt(size)).view(-1, size)
        return projected.add_(own).mul_(math.sqrt(0.5)).view(len(x), -1, size)

    def _vocabulary(self, name: str, *, is_head: bool = False) -> Embedding:
        table, ranks = self.builder.embedding(name, is_head=is_head), self.builder.ranks
        if ranks is None:
            return table
        held = ranks.shard.of_table(self.spec.vocab_size)

        def look_up(ids: torch.Tensor) -> torch.Tensor:
            rows = table.look_up((ids - held.start).clamp_(0, len(held) - 1))
            return ranks.all_reduce(rows.masked_fill_((ids // len(held) != ranks.shard.rank)[:, None], 0))

        return Embedding(look_up, self._whole_logits(table.project))

    def _whole_logits(self, project: Function) -> Function:
        if (ranks := self.builder.ranks) is None:
            return project
        count = len(ranks.shard.of_table(self.spec.vocab_size))

        def whole(x: torch.Tensor) -> torch.Tensor:
            logits, before_last = ranks.all_gather(project(x)), self.spec.vocab_size - count
            is_even = logits.shape[1] == self.spec.vocab_size
            return logits if is_even else torch.cat([logits[:, :before_last], logits[:, -count:]], dim=1)

        return whole


def scale_and_cap(logits: torch.Tensor, spec: ModelSpec) -> torch.Tensor:
    """Apply a spec's `logit_scale` and `logit_cap`, in place."""
    if spec.logit_scale != 1:
        logits *= spec.logit_scale
    if spec.logit_cap:
        # A vector's tail may take other code than its body, so on a CPU each row goes alone.
        for rows in logits.div_(spec.logit_cap) if logits.is_cpu else [logits.div_(spec.logit_cap)]:
            rows.tanh_().mul_(spec.logit_cap)
    return logits
