"""An MTP head that only transformers knows, such as GLM-4.5's."""

from typing import Any

from transformers.modeling_layers import MtpModel

from specdec_core.backends.from_transformers.network import Paged, TransformersNetwork, kv_shape_of
from specdec_core.backends.interface import ForwardBatch, Output
from specdec_core.backends.kv_cache import KvCache, KvShape


def mtp_layers(target: TransformersNetwork, num_layers: int) -> list["TransformersMtpLayer"]:
    config = target.model.config.get_text_config()
    config.num_mtp_layers = num_layers  # under the names that `MtpModel` reads
    if getattr(config, "layer_types", None) and not getattr(config, "mtp_layer_types", None):
        config.mtp_layer_types = ["full_attention"] * num_layers
    head = MtpModel.from_pretrained(target.model).eval().requires_grad_(False)
    target.prepare(head.layers)
    if head.use_shared_post_norm:
        target.prepare(head.shared_post_norm)
    return [TransformersMtpLayer(target, head, index) for index in range(num_layers)]


class TransformersMtpLayer:
    """One decoder layer over `ForwardBatch.hidden` and the next tokens. The embedding and the head are the target's."""

    state_bytes = 0

    def __init__(self, target: TransformersNetwork, head: Any, index: int) -> None:
        self._target, self._head, self._index = target, head, index
        shape = kv_shape_of(head.config)
        self.kv_shapes = [KvShape((index,), shape.num_heads, shape.head_dim)]

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        assert batch.hidden is not None
        device = self._target.device
        hidden = self._head.forward_layer(
            layer_idx=self._index,
            last_hidden_states=batch.hidden[None],
            position_ids=batch.positions[None].to(device),
            mtp_cache=None,
            input_ids=batch.token_ids[None].to(device),
            paged=Paged(batch, cache, self._target.attend),
        )[0]
        return Output(self._head.shared_head(hidden[batch.logit_rows.to(device)]).float(), hidden)
