"""A checkpoint's multi-token-prediction head, as a runner of its own beside the target's."""

from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_layers import MtpModel

from specdec_core.backends.interface import ForwardBatch, Output, kv_shape_of
from specdec_core.backends.kv_cache import KvCache
from specdec_core.backends.stock import kernels
from specdec_core.backends.stock.network import Paged, StockNetwork
from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.runner.interface import Feed, Runner
from specdec_core.runner.paged import PagedRunner
from specdec_core.runner.selftest import opened


class MtpNetwork:
    """One decoder layer over `Feed.hidden` and the next tokens. The embedding and the output head are the target's."""

    state_bytes = 0

    def __init__(self, head: MtpModel, target: StockNetwork) -> None:
        self.head = head
        self.target = target
        self.kv_shape = kv_shape_of(head.config)

    def forward(self, batch: ForwardBatch, cache: KvCache) -> Output:
        assert batch.hidden is not None
        device = self.target.device
        hidden = self.head.forward_layer(
            layer_idx=0,
            last_hidden_states=batch.hidden[None],
            position_ids=batch.positions[None].to(device),
            mtp_cache=None,
            input_ids=batch.token_ids[None].to(device),
            paged=Paged(batch, cache, self.target.attend),
        )[0]
        return Output(self.head.shared_head(hidden[batch.logit_rows.to(device)]).float(), hidden)


def load_mtp_runner(target: Runner, checkpoint: Checkpoint) -> PagedRunner:
    """The head of the model that `target` runs, with room for as many tokens."""
    if not (isinstance(target, PagedRunner) and isinstance(target.network, StockNetwork)):
        raise ModelError(f"The MTP head of {checkpoint.name} cannot be run beside this kind of runner.")
    try:
        network = MtpNetwork(_read_head(target.network, target), target.network)
        budget_bytes = target.usage().num_pages * network.kv_shape.page_bytes(target.info.kv_dtype)
        info = replace(target.info, notes=())
        head = PagedRunner(network, info, target.device, budget_bytes, prefix_cache=target.has_prefix_cache)
        _try_once(head, checkpoint.text_config.hidden_size)
    except Exception as error:  # a head only guesses, so no fault in it should cost the service
        raise ModelError(f"The MTP head of {checkpoint.name} cannot be run: {error}") from error
    return head


def _read_head(network: StockNetwork, target: Runner) -> MtpModel:
    _declare_one_layer(network.model.config.get_text_config())
    head = MtpModel.from_pretrained(network.model).eval().requires_grad_(False)
    if network.device.type == "cpu" and target.info.dtype == "float32":
        kernels.use_kernel(head, target.info.kernel)
    head.layers.to(network.device)
    return head


def _declare_one_layer(config: Any) -> None:
    """Under the names that `MtpModel` reads, which Qwen3.5's config lacks."""
    config.num_mtp_layers = 1
    if getattr(config, "layer_types", None):
        config.mtp_layer_types = (getattr(config, "mtp_layer_types", None) or ["full_attention"])[:1]


def _try_once(head: PagedRunner, hidden_size: int) -> None:
    hidden = torch.ones(1, hidden_size, dtype=getattr(torch, head.info.dtype), device=head.device)
    with opened(head, "trial"):
        if not head.forward([Feed("trial", [0], hidden=hidden)]).logits.isfinite().all():
            raise ValueError("its logits are not finite")
