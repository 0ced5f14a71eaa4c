"""The arithmetic of a model, apart from the bookkeeping of its sequences."""

from typing import Any, Protocol

from specdec_core.runner.batch import Batch
from specdec_core.runner.interface import Output
from specdec_core.runner.kv_cache import KvCache, KvShape


class Network(Protocol):
    kv_shape: KvShape
    state_bytes: int  # of one sequence's recurrent state; 0 for a model that only attends

    def forward(self, batch: Batch, cache: KvCache) -> Output:
        """Write the batch's KV, and return the logits of its chosen rows and the hidden states of all."""


def kv_shape_of(config: Any) -> KvShape:
    """From the config of a text model."""
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return KvShape(
        layers=tuple(index for index, kind in enumerate(layer_types) if kind != "linear_attention"),
        num_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
    )
