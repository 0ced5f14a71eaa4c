"""Networks that guess from a target's hidden states. `models/spec.py` says what each computes.

Each takes a token and the hidden state before it, and gives logits over the target's vocabulary, and the hidden state
for the step after.
"""

from dataclasses import replace

import torch

from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvCache, KvShape
from specdec_core.backends.network import Parts, SpecNetwork, Transformer, named_layers
from specdec_core.models.spec import Assistant, Eagle3
from specdec_core.weights.interface import read_float32

UNLISTED_LOGIT = -1e4  # for a token that the head does not know; finite, since a grammar may allow no other


class MtpLayer(SpecNetwork):
    def __init__(self, target: Transformer, parts: Parts, index: int) -> None:
        prefix, layer = f"mtp.{index}.", parts.spec.mtp_layers[index]
        self.parts, self.kv_shapes, self.input_size = parts, KvShape.of([layer]), parts.spec.hidden_size
        self._target = target
        self._embedding_norm, self._hidden_norm, self._norm = (
            parts.normaliser(prefix + name) for name in ("embedding_norm", "hidden_norm", "norm")
        )
        self._join = parts.linear(prefix + "join")
        self._stack = parts.stack({prefix: layer})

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
    def __init__(self, target: Transformer, parts: Parts, head: Eagle3) -> None:
        spec, weights = parts.spec, parts.weights
        self.parts, self.kv_shapes, self.input_size = parts, KvShape.of(spec.layers), spec.hidden_size
        self._head_spec = head
        self._embed = parts.table("embedding").look_up if "embedding" in weights else target.embed
        self._join_norms = [parts.normaliser(f"join_norm{index}") for index in range(head.num_join_norms)]
        self._join, self._head = parts.linear("join"), parts.linear("head")
        self._embedding_norm, self._hidden_norm, self._norm = map(
            parts.normaliser, ("layers.0.attention_norm", "layers.0.hidden_norm", "norm")
        )
        self._stack = parts.stack(named_layers(spec))
        self._token_ids = None
        if head.num_draft_tokens < spec.vocab_size:
            token_ids = torch.arange(head.num_draft_tokens) + _indices(parts, "token_offsets")
            self._token_ids = _within(token_ids, spec.vocab_size).to(parts.device)

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        """The target's states are several side by side, and the head's own is one."""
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
        return own.new_full((len(x), self.parts.spec.vocab_size), UNLISTED_LOGIT).index_copy_(1, self._token_ids, own)


class AssistantHead(SpecNetwork):
    """It has no KV. Its cache and its batches are the target's, with one token at each sequence's last place."""

    def __init__(self, target: Transformer, parts: Parts, head: Assistant) -> None:
        self.parts, self.input_size = parts, head.target_hidden_size
        self._target, self._head_spec = target, head
        self._join, self._unjoin, self._norm = parts.linear("join"), parts.linear("unjoin"), parts.normaliser("norm")
        self._stack = parts.stack(named_layers(parts.spec))
        name = "head" if "head" in parts.weights else "embedding"
        self._head = parts.linear("centroids" if head.num_clusters else name)
        if head.num_clusters:
            order = _within(_indices(parts, "token_order"), parts.spec.vocab_size)
            self._clusters = order.view(head.num_clusters, -1).to(parts.device)
            self._rows = read_float32(parts.weights, name).to(parts.device)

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


def _indices(parts: Parts, name: str) -> torch.Tensor:
    stored = parts.weights.read(name)
    assert isinstance(stored, torch.Tensor)
    return stored.long()


def _within(token_ids: torch.Tensor, vocab_size: int) -> torch.Tensor:
    if not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise ValueError(f"it names tokens outside the vocabulary of {vocab_size}")
    return token_ids
