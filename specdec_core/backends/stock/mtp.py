"""An MTP head that only transformers knows, such as GLM-4.5's."""

from typing import Any

from transformers.modeling_layers import MtpModel

from specdec_core.backends.interface import ForwardBatch, Output
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.stock.network import Paged, StockNetwork, kv_shape_of


class StockMtpNetwork:
    """One decoder layer over `ForwardBatch.hidden` and the next tokens. The embedding and the head are the target's."""

    state_bytes = 0

    def __init__(self, target: StockNetwork) -> None:
        _declare_one_layer(target.model.config.get_text_config())
        self._target = target
        self._head = MtpModel.from_pretrained(target.model).eval().requires_grad_(False)
        target.prepare(self._head.layers)
        if self._head.use_shared_post_norm:
            target.prepare(self._head.shared_post_norm)
        self.kv_shape = kv_shape_of(self._head.config)

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        assert batch.hidden is not None
        device = self._target.device
        hidden = self._head.forward_layer(
            layer_idx=0,
            last_hidden_states=batch.hidden[None],
            position_ids=batch.positions[None].to(device),
            mtp_cache=None,
            input_ids=batch.token_ids[None].to(device),
            paged=Paged(batch, cache, self._target.attend),
        )[0]
        return Output(self._head.shared_head(hidden[batch.logit_rows.to(device)]).float(), hidden)


def _declare_one_layer(config: Any) -> None:
    """Under the names that `MtpModel` reads."""
    config.num_mtp_layers = 1
    if getattr(config, "layer_types", None):
        config.mtp_layer_types = (getattr(config, "mtp_layer_types", None) or ["full_attention"])[:1]
