"""Any transformers model, running its own code around our attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from specdec_core.backends.attention import Attend
from specdec_core.backends.interface import ForwardBatch, Output, TokenSuppressor
from specdec_core.backends.kv_cache import KvCache, KvShape
from specdec_core.errors import ModelError

ATTENTION = "specdec"  # our function's name among transformers' attention implementations


@dataclass(frozen=True, slots=True)
class Paged:
    """Travels through the model's layers as the keyword `paged`."""

    batch: ForwardBatch
    cache: KvCache
    attend: Attend


class TransformersNetwork:
    """Implements `Network`. The batch goes in as one row of tokens, and only attention tells its sequences apart."""

    state_bytes = 0

    def __init__(
        self,
        model: Any,
        prepare: Callable[[torch.nn.Module], None],
        attend: Attend,
        device: torch.device,
        suppressed_ids: Sequence[int] = (),
    ) -> None:
        """`prepare` gives a module its device, its dtype and its linear layers."""
        prepare(model)
        table = model.get_input_embeddings()
        if hasattr(table, "scalar_embed_scale"):  # Gemma's, which loading rounded to the checkpoint's precision
            table.embed_scale.fill_(table.scalar_embed_scale)
        self.model = model
        self.prepare = prepare
        self.attend = attend
        self.device = device
        self.kv_shapes = [kv_shape_of(model.config.get_text_config())]
        self._suppress = TokenSuppressor(suppressed_ids, device)
        self._hidden = torch.empty(0)
        model.get_decoder().register_forward_hook(self._keep_hidden)

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        logits = self.model(
            input_ids=batch.token_ids[None].to(self.device),
            position_ids=batch.positions[None].to(self.device),
            logits_to_keep=batch.logit_rows.to(self.device),
            use_cache=False,
            paged=Paged(batch, cache, self.attend),
        ).logits
        return Output(self._suppress(logits[0].float()), self._hidden)

    def _keep_hidden(self, _module: Any, _inputs: Any, output: Any) -> None:
        self._hidden = output[0][0]


def kv_shape_of(config: Any) -> KvShape:
    """From the config of a text model."""
    return KvShape(
        layers=tuple(range(config.num_hidden_layers)),
        num_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
    )


def _paged_attention(
    module: Any,
    query: torch.Tensor,  # [1, heads, num_tokens, head_dim], like key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,  # None, unless the model builds a bias of its own
    *,
    paged: Paged | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    layer = paged.cache.get(module.layer_idx) if paged else None
    is_plain = attention_mask is None and options.get("softcap") is None and options.get("s_aux") is None
    if not (paged and layer and is_plain and key.shape == value.shape and key.shape[1::2] == layer.vector_shape):
        raise ModelError(f"{type(module).__name__} is not supported: its attention does not fit the paged KV cache.")
    queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return paged.attend(paged.batch, layer, queries, keys, values, scale, sliding_window or 0)[None].contiguous(), None


AttentionInterface.register(ATTENTION, _paged_attention)
