"""Any transformers model, running its own code around our attention."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from specdec_core.backends.attention import Attend
from specdec_core.backends.interface import ForwardBatch, Output, kv_shape_of
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.stock.delta_net import RaggedDeltaNet
from specdec_core.errors import ModelError

ATTENTION = "specdec"  # our function's name among transformers' attention implementations


@dataclass(frozen=True, slots=True)
class Paged:
    """Travels through the model's layers as the keyword `paged`."""

    batch: ForwardBatch
    cache: KvCache
    attend: Attend


class StockNetwork:
    """The batch goes in as one row of tokens. Only attention and recurrence know where a sequence ends."""

    def __init__(self, model: Any, attend: Attend, device: torch.device) -> None:
        self.model = model
        self.attend = attend
        self.device = device
        self.kv_shape = kv_shape_of(model.config.get_text_config())
        self.state_bytes = 0
        for layer in [module for module in model.modules() if hasattr(module, "linear_attn")]:
            layer.linear_attn = RaggedDeltaNet(layer.linear_attn)
            self.state_bytes += layer.linear_attn.state_bytes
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
        return Output(logits[0].float(), self._hidden)

    def _keep_hidden(self, _module: Any, _inputs: Any, output: Any) -> None:
        self._hidden = output[0][0]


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
