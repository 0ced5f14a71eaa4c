"""A checkpoint's multi-token-prediction head, as a runner of its own beside the target's."""

from dataclasses import replace
from typing import Any

from specdec_core.backends.interface import Network
from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.runner.interface import Feed, Runner
from specdec_core.runner.paged import PagedRunner
from specdec_core.runner.plan import BITS
from specdec_core.runner.selftest import opened
from specdec_core.weights.load import open_weights


def load_mtp_runner(target: Runner, checkpoint: Checkpoint) -> PagedRunner:
    """The head of the model that `target` runs, with room for as many tokens."""
    if not isinstance(target, PagedRunner):
        raise ModelError(f"The MTP head of {checkpoint.name} cannot be run beside this kind of runner.")
    try:
        network = _build_network(target.network, target.info.quantization, checkpoint)
        budget_bytes = target.usage().num_pages * network.kv_shape.page_bytes(target.info.kv_dtype)
        info = replace(target.info, notes=())
        head = PagedRunner(network, info, target.device, budget_bytes, prefix_cache=target.has_prefix_cache)
        _try_once(target, head)
    except Exception as error:  # a head only guesses, so no fault in it should cost the service
        raise ModelError(f"The MTP head of {checkpoint.name} cannot be run: {error}") from error
    return head


def _build_network(target: Any, quantization: Any, checkpoint: Checkpoint) -> Network:
    if checkpoint.spec is None:
        from specdec_core.backends.stock.mtp import StockMtpNetwork  # imports transformers

        return StockMtpNetwork(target)
    return target.mtp_network(open_weights(checkpoint, quantization if quantization in BITS else "none"))


def _try_once(target: Runner, head: Runner) -> None:
    with opened(target, "trial"), opened(head, "trial"):
        hidden = target.forward([Feed("trial", [0], num_logits=0)], keep_hidden=True).hidden
        if not head.forward([Feed("trial", [0], hidden=hidden)]).logits.isfinite().all():
            raise ValueError("its logits are not finite")
