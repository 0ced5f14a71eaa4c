"""Networks that guess from a target's hidden states. `models/head_kinds.py` says what each computes.

Each takes a token and the hidden state before it, and gives logits over the target's vocabulary, and the hidden state
for the step after.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from specdec_core.backends.attention import apply_rope
from specdec_core.backends.dflash2 import BlockConvolution, Selector
from specdec_core.backends.interface import ForwardBatch, Network, Output
from specdec_core.backends.kv_cache import PAGE_SIZE, KvCache, KvLayer, KvShape
from specdec_core.backends.network import Builder, Function, SpecNetwork, Transformer, scale_and_cap
from specdec_core.models.head_kinds import Assistant, DFlash, Eagle3, Mtp
from specdec_core.models.layers import Attention
from specdec_core.weights.interface import read_float32

UNLISTED_LOGIT = -1e4  # for a token that the head does not know; finite, since a grammar may allow no other


class MtpLayer(SpecNetwork):
    def __init__(self, target: Transformer, builder: Builder, which: int | Mtp) -> None:
        """`which` is the index of one of the target's own MTP layers, or a head that was published apart."""
        if isinstance(which, Mtp):
            prefix, layer_prefix, layer = "", "layers.0.", builder.spec.layers[0]
        else:
            prefix, layer_prefix, layer = f"mtp.{which}.", f"mtp.{which}.", builder.spec.mtp_layers[which]
        self.builder, self.kv_shapes, self.input_size = builder, KvShape.of([layer]), builder.spec.hidden_size
        self._target = target
        self._embedding_norm, self._hidden_norm, self._norm = (
            builder.norm(prefix + name) for name in ("embedding_norm", "hidden_norm", "norm")
        )
        self._join = builder.linear(prefix + "join")
        self._stack = builder.stack({layer_prefix: layer})

    def body(self, batch: ForwardBatch, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        assert batch.hidden is not None
        halves = [self._embedding_norm(self._target.embed(batch.token_ids)), self._hidden_norm(batch.hidden)]
        x = self._join(torch.cat(halves, dim=1))
        self._stack(x, batch, cache)
        x = self._norm(x)
        return x, x

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self._target.logits(x)


class Eagle3Head(SpecNetwork):
    def __init__(self, target: Transformer, builder: Builder, head: Eagle3) -> None:
        spec, weights = builder.spec, builder.weights
        self.builder, self.kv_shapes, self.input_size = builder, KvShape.of(spec.layers), spec.hidden_size
        self._head_spec = head
        self._embed = builder.embedding("embedding").look_up if "embedding" in weights else target.embed
        self._join_norms = [builder.norm(f"join_norm{index}") for index in range(head.num_join_norms)]
        self._join = builder.linear("join")
        self._embedding_norm, self._hidden_norm, self._norm = map(
            builder.norm, ("layers.0.attention_norm", "layers.0.hidden_norm", "norm")
        )
        self._stack = builder.stack(spec.named_layers)
        self._logits = _own_logits(builder, head)

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        """Project the target's states, which come from several layers, to the size of the head's own."""
        hidden = batch.hidden
        assert hidden is not None
        if hidden.shape[1] == self.input_size:
            return batch
        if norms := self._join_norms:
            hidden = torch.cat([norm(part) for norm, part in zip(norms, hidden.chunk(len(norms), 1), strict=True)], 1)
        return replace(batch, hidden=self._join(hidden))

    def body(self, batch: ForwardBatch, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        assert batch.hidden is not None
        normed = self._hidden_norm(batch.hidden)
        both = torch.cat([self._embedding_norm(self._embed(batch.token_ids)), normed], dim=1)
        x = normed if self._head_spec.normalises_residual else batch.hidden.clone()
        self._stack(x, batch, cache, attention_input=both)
        last = self._norm(x)
        return last, last if self._head_spec.passes_on_norm else x

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self._logits(x)


class AssistantHead(SpecNetwork):
    """Gemma 4's assistant. It attends to the target's KV cache, from each sequence's last position."""

    def __init__(self, target: Transformer, builder: Builder, head: Assistant) -> None:
        self.builder, self.input_size = builder, head.target_hidden_size
        self._target, self._head_spec = target, head
        self._join, self._unjoin, self._norm = builder.linear("join"), builder.linear("unjoin"), builder.norm("norm")
        self._stack = builder.stack(builder.spec.named_layers)
        name = "head" if "head" in builder.weights else "embedding"
        self._head = builder.linear("centroids" if head.num_clusters else name)
        if head.num_clusters:
            order = _within(_indices(builder, "token_order"), builder.spec.vocab_size)
            self._clusters = order.view(head.num_clusters, -1).to(builder.device)
            self._rows = read_float32(builder.weights, name).to(builder.device)

    def body(self, batch: ForwardBatch, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        assert batch.hidden is not None
        x = self._join(torch.cat([self._target.embed(batch.token_ids), batch.hidden], dim=1))
        self._stack(x, batch, cache)
        x = self._norm(x)
        return x, self._unjoin(x)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        scores = self._head(x).float()
        if not self._head_spec.num_clusters:
            return scores
        token_ids = self._clusters[scores.topk(self._head_spec.num_chosen_clusters).indices].flatten(1)
        chosen = torch.bmm(self._rows[token_ids], x.float()[..., None])[..., 0]
        others = (chosen.amin(1, keepdim=True) - 1).expand(-1, len(self._rows))
        return others.scatter(1, token_ids, chosen)


class DFlashHead:
    """Implements `Network`. A forward stores the context's KV, and gives a block of logits for each wanted row.

    It attends in plain torch, since the block sees itself in both directions and never enters the cache. The
    output's `hidden` has the state behind each row of logits, which `selector` reads.
    """

    state_bytes = 0

    def __init__(self, target: Transformer, builder: Builder, head: DFlash) -> None:
        spec, weights = builder.spec, builder.weights
        self.kv_shapes, self.block_size = KvShape.of(spec.layers), head.block_size
        self._spec, self._mask_token_id, self._device = spec, head.mask_token_id, builder.device
        self._embed = builder.embedding("embedding").look_up if "embedding" in weights else target.embed
        self._logits = _own_logits(builder, head) if "head" in weights else target.raw_logits
        self.selector = Selector(builder, head.num_candidates) if head.selector_rank else None
        self._join = builder.linear("join")
        self._context_norm, self._norm = builder.norm("context_norm"), builder.norm("norm")
        self._layers = [_BlockLayer(builder, head, index) for index in range(len(spec.layers))]

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        assert batch.hidden is not None and batch.table_rows is not None
        context, positions = self._context_norm(self._join(batch.hidden)), batch.positions.to(self._device)
        for index, layer in enumerate(self._layers):
            slots = batch.pagings[cache[index].group].slots
            cache[index].write(slots.to(self._device), *layer.keys_and_values(context, positions))
        rows, size = batch.logit_rows, self.block_size
        if not len(rows):
            return Output(context[:0].float(), context[:0])

        ids = F.pad(batch.token_ids[rows, None], (0, size - 1), value=self._mask_token_id)
        x, lengths = self._embed(ids.flatten().to(self._device)), (batch.positions[rows] + 1).tolist()
        table_rows = batch.table_rows[torch.searchsorted(batch.starts, rows, right=True) - 1].tolist()
        for index, layer in enumerate(self._layers):
            table = batch.pagings[cache[index].group].table
            x = layer(x, lengths, [table[row] for row in table_rows], cache[index])
        states = self._norm(x).unflatten(0, (-1, size))[:, 1:].flatten(0, 1)
        return Output(scale_and_cap(self._logits(states), self._spec), states)


class _BlockLayer:
    """One layer of a `DFlashHead`."""

    def __init__(self, builder: Builder, head: DFlash, index: int) -> None:
        prefix, layer = f"layers.{index}.", builder.spec.layers[index]
        spec = layer.mixer
        assert isinstance(spec, Attention) and spec.rope
        self._spec, self._is_causal, self._rope_scale = spec, head.is_causal[index], spec.rope.scale
        self._frequencies = torch.tensor(spec.rope.frequencies, device=builder.device)
        self._linear = {
            name: builder.linear(prefix + name) for name in ("query", "key", "value", "output", "gate", "up", "down")
        }
        self._norm = {name: builder.norm(f"{prefix}{name}_norm") for name in ("attention", "query", "key", "mlp")}
        convolved = ("attention", "mlp") if layer.block_conv else ()
        self._conv = {name: BlockConvolution(builder, f"{prefix}{name}_conv", head.block_size) for name in convolved}

    def __call__(self, x: torch.Tensor, lengths: list[int], pages: list[torch.Tensor], kv: KvLayer) -> torch.Tensor:
        """`x` holds one block for each context, which has that length and those pages."""
        sublayers: dict[str, Function] = {"attention": partial(self._attention, lengths, pages, kv), "mlp": self._mlp}
        for name, sublayer in sublayers.items():
            normed = self._norm[name](x)
            x = x + (self._conv[name].around(sublayer, normed) if self._conv else sublayer(normed))
        return x

    def _attention(
        self, lengths: list[int], pages: list[torch.Tensor], kv: KvLayer, normed: torch.Tensor
    ) -> torch.Tensor:
        size = len(normed) // len(lengths)
        positions = (torch.tensor(lengths)[:, None] + torch.arange(size)).flatten().to(normed.device)
        heads = (self._rotated_heads("query", normed, positions), *self.keys_and_values(normed, positions))
        by_block = [kv.rotate(each).transpose(0, 1).split(size, dim=1) for each in heads]
        blocks = zip(*by_block, lengths, pages, strict=True)
        mixed = torch.cat([self._attend(kv, *block) for block in blocks], dim=1)
        return self._linear["output"](kv.unrotate(mixed.transpose(0, 1)).flatten(1))

    def _mlp(self, normed: torch.Tensor) -> torch.Tensor:
        return self._linear["down"](F.silu(self._linear["gate"](normed)) * self._linear["up"](normed))

    def keys_and_values(self, x: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = self._linear["value"](x).unflatten(1, (-1, self._spec.head_dim))
        return self._rotated_heads("key", x, positions), values

    def _rotated_heads(self, name: str, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        heads = self._norm[name](self._linear[name](x).reshape(-1, self._spec.head_dim)).unflatten(0, (len(x), -1))
        angles = positions[:, None] * self._frequencies
        return apply_rope(heads, angles.cos() * self._rope_scale, angles.sin() * self._rope_scale)

    def _attend(
        self,
        kv: KvLayer,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        length: int,
        pages: torch.Tensor,
    ) -> torch.Tensor:
        """One block's heads, which are [heads, slots, head_dim], over its context and itself."""
        end, window = length + queries.shape[1], self._spec.window or math.inf
        first = int(max(0, length - window + 1)) // PAGE_SIZE * PAGE_SIZE
        stored = kv.read(pages[first // PAGE_SIZE : -(-length // PAGE_SIZE)])
        keys, values = (
            torch.cat([old[:, : length - first].to(new.dtype), new], dim=1)
            for old, new in zip(stored, (keys, values), strict=True)
        )
        distance = torch.arange(length, end)[:, None] - torch.arange(first, end)
        visible = (distance < window) & (distance >= 0) if self._is_causal else distance.abs() < window
        mask, scale = visible.to(queries.device), self._spec.scale
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)


HEADS: dict[type, Callable[..., Network]] = {
    Eagle3: Eagle3Head,
    Assistant: AssistantHead,
    Mtp: MtpLayer,
    DFlash: DFlashHead,
}


def _own_logits(builder: Builder, head: Eagle3 | DFlash) -> Function:
    """Logits over the target's vocabulary, from a `head` matrix that may have rows for only some of its tokens."""
    project, vocab_size = builder.linear("head"), builder.spec.vocab_size
    if head.num_draft_tokens == vocab_size:
        return lambda x: project(x).float()
    token_ids = _indices(builder, "token_offsets")
    if not head.lists_token_ids:
        token_ids = token_ids + torch.arange(head.num_draft_tokens)
    token_ids = _within(token_ids, vocab_size).to(builder.device)

    def logits(x: torch.Tensor) -> torch.Tensor:
        own = project(x).float()
        return own.new_full((len(x), vocab_size), UNLISTED_LOGIT).index_copy_(1, token_ids, own)

    return logits


def _indices(builder: Builder, name: str) -> torch.Tensor:
    stored = builder.weights.read(name)
    assert isinstance(stored, torch.Tensor)
    return stored.long()


def _within(token_ids: torch.Tensor, vocab_size: int) -> torch.Tensor:
    if not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise ValueError(f"it names tokens outside the vocabulary of {vocab_size}")
    return token_ids
