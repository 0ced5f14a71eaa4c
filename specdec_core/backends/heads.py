"""Networks that guess from a target's hidden states. `models/spec.py` says what each computes.

Each takes a token and the hidden state before it, and gives logits over the target's vocabulary, and the hidden state
for the step after.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvCache, KvShape
from specdec_core.backends.network import Builder, SpecNetwork, Transformer
from specdec_core.models.spec import Assistant, Eagle3, Mtp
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
        self._embed = builder.table("embedding").look_up if "embedding" in weights else target.embed
        self._join_norms = [builder.norm(f"join_norm{index}") for index in range(head.num_join_norms)]
        self._join, self._head = builder.linear("join"), builder.linear("head")
        self._embedding_norm, self._hidden_norm, self._norm = map(
            builder.norm, ("layers.0.attention_norm", "layers.0.hidden_norm", "norm")
        )
        self._stack = builder.stack(spec.named_layers)
        self._token_ids = None
        if head.num_draft_tokens < spec.vocab_size:
            token_ids = _indices(builder, "token_offsets")
            if not head.lists_token_ids:
                token_ids = token_ids + torch.arange(head.num_draft_tokens)
            self._token_ids = _within(token_ids, spec.vocab_size).to(builder.device)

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
        own = self._head(x).float()
        if self._token_ids is None:
            return own
        return own.new_full((len(x), self.builder.spec.vocab_size), UNLISTED_LOGIT).index_copy_(1, self._token_ids, own)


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


HEADS: dict[type, Callable[..., SpecNetwork]] = {Eagle3: Eagle3Head, Assistant: AssistantHead, Mtp: MtpLayer}


def _indices(builder: Builder, name: str) -> torch.Tensor:
    stored = builder.weights.read(name)
    assert isinstance(stored, torch.Tensor)
    return stored.long()


def _within(token_ids: torch.Tensor, vocab_size: int) -> torch.Tensor:
    if not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise ValueError(f"it names tokens outside the vocabulary of {vocab_size}")
    return token_ids
