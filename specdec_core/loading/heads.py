"""Loads the heads that draft from a target's hidden states. Each layer of a head gets a runner of its own."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from specdec_core.backends import heads
from specdec_core.backends.interface import Network
from specdec_core.backends.network import Transformer
from specdec_core.errors import ModelError
from specdec_core.loading import gpu
from specdec_core.loading.selftest import opened
from specdec_core.models.checkpoint import Checkpoint, num_mtp_layers
from specdec_core.models.head_kinds import DFlash
from specdec_core.runner.block_head import BlockRunner
from specdec_core.runner.interface import ForwardInput, HeadLayer
from specdec_core.runner.kv_reader import KvReader
from specdec_core.runner.paged import PagedRunner
from specdec_core.settings import DrafterName
from specdec_core.weights.load import open_shard
from specdec_core.weights.quantise import BITS

logger = logging.getLogger(__name__)


def load_heads(
    target: PagedRunner, model: Checkpoint, head: Checkpoint | None, *, head_required: bool = True
) -> dict[DrafterName, list[HeadLayer]]:
    """Raises `ModelError` if a required head cannot run. Any other, such as an MTP layer, is left out with a note."""
    loaded: dict[DrafterName, list[HeadLayer]] = {}
    if head:
        try:
            loaded["head"] = _runners(target, [_head_network(target, head)])
        except Exception as error:
            if head_required:
                raise ModelError(f"{head.name} cannot be run: {error}") from error
            logger.warning(note := f"Going on without the head {head.name}, which cannot be run: {error}")
            target.add_notes(note)
    if model.has_mtp_head:
        try:
            loaded["mtp"] = _runners(target, _mtp_networks(target, model))
        except Exception as error:
            logger.warning(note := f"Going on without MTP. The MTP head of {model.name} cannot be run: {error}")
            target.add_notes(note)
    return loaded


def _head_network(target: PagedRunner, head: Checkpoint) -> Network:
    model = _transformer(target)
    ranks, is_whole = model.builder.ranks, head.spec and isinstance(head.spec.drafts_as, DFlash)  # on every rank
    shard = None if is_whole or not ranks else ranks.shard
    spec, weights = open_shard(head, _quantization(target), shard)
    return heads.HEADS[type(spec.drafts_as)](model, model.builder.for_model(spec, weights), spec.drafts_as)


def _mtp_networks(target: PagedRunner, checkpoint: Checkpoint) -> Sequence[Network]:
    if checkpoint.spec is None:
        from specdec_core.backends.from_transformers.mtp import mtp_layers  # imports transformers

        return mtp_layers(target.network, num_mtp_layers(checkpoint.text_config))  # type: ignore[arg-type]
    model = _transformer(target)
    builder = model.builder.for_model(model.spec, model.builder.weights)
    return [heads.MtpLayer(model, builder, index) for index in range(len(model.spec.mtp_layers))]


def _transformer(target: PagedRunner) -> Transformer:
    network = getattr(target.network, "inner", target.network)
    assert isinstance(network, Transformer)
    return network


def _quantization(target: PagedRunner) -> Any:
    """A head's precision cannot change the output, so it is no finer than its target's."""
    own = target.info.quantization
    return own if own in BITS or own == "none" else "int8"


def _runner_of(network: Network, target: PagedRunner) -> PagedRunner | KvReader:
    if not network.kv_shapes:
        return KvReader(network, target)
    page_bytes = sum(shape.page_bytes(target.info.kv_dtype) for shape in network.kv_shapes)
    info, budget_bytes = replace(target.info, notes=()), target.usage().num_pages * page_bytes
    runner_class = BlockRunner if isinstance(network, heads.DFlashHead) else PagedRunner
    return runner_class(network, info, target.device, budget_bytes, prefix_cache=target.has_prefix_cache)


def _runners(target: PagedRunner, networks: Sequence[Network]) -> list[HeadLayer]:
    """A runner for each network, with room for as many tokens as the target's. Each is tried on one token."""
    runners: list[HeadLayer] = []
    with opened(target, gpu.TRIAL_ID):
        hidden = target.forward([ForwardInput(gpu.TRIAL_ID, [0], num_logits=0)], keep_hidden=True).hidden
        for network in networks:
            runner = _runner_of(network, target)

            def trial(runner: Any = runner, hidden: torch.Tensor | None = hidden) -> torch.Tensor:
                with opened(runner, gpu.TRIAL_ID):
                    return runner.forward([ForwardInput(gpu.TRIAL_ID, [0], hidden=hidden)]).logits

            if not trial().isfinite().all():
                raise ValueError("its logits are not finite")
            if gpu.can_graph(network) and target.record:
                cache = runner.cache if isinstance(runner, PagedRunner) else target.cache
                target.add_notes(*gpu.capture(runner, cache, target.info, target.record, trial, "a head"))
            runners.append(runner)
    return runners
