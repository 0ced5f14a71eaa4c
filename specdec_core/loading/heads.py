"""Heads that draft from the target's hidden states, each layer of one as a runner beside the target's."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from specdec_core.backends import heads
from specdec_core.backends.interface import Network, Output
from specdec_core.backends.network import Transformer
from specdec_core.errors import ModelError
from specdec_core.loading import gpu
from specdec_core.loading.plan import BITS
from specdec_core.loading.selftest import opened
from specdec_core.models.checkpoint import Checkpoint, num_mtp_layers
from specdec_core.runner.interface import ForwardInput
from specdec_core.runner.paged import PagedRunner
from specdec_core.settings import DrafterName
from specdec_core.weights.load import open_shard

logger = logging.getLogger(__name__)


class HeadLayer(Protocol):
    """The part of `Runner` that a head needs. A feed has the hidden state before each of its tokens."""

    has_kv: bool  # if not, it reads the target's, and takes one token at a time

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int: ...

    def length(self, sequence_id: str) -> int: ...

    def reserve(self, sequence_id: str, length: int) -> bool: ...

    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output: ...

    def truncate(self, sequence_id: str, length: int) -> None: ...

    def close(self, sequence_id: str) -> None: ...


class KvReader:
    """A `HeadLayer` over the target's sequence of the same id. It keeps nothing."""

    has_kv = False

    def __init__(self, network: Network, target: PagedRunner) -> None:
        self.network, self._target = network, target

    def open(self, sequence_id: str, reusable_ids: Sequence[int] = (), cache_salt: str = "") -> int:
        return len(reusable_ids)

    def length(self, sequence_id: str) -> int:
        return 0

    def reserve(self, sequence_id: str, length: int) -> bool:
        return True

    @torch.inference_mode()
    def forward(self, inputs: Sequence[ForwardInput], *, keep_hidden: bool = False) -> Output:
        return self.network.forward(self._target.batch_for_kv_reader(inputs), self._target.cache)

    def truncate(self, sequence_id: str, length: int) -> None:
        pass

    def close(self, sequence_id: str) -> None:
        pass


def load_heads(target: PagedRunner, model: Checkpoint, head: Checkpoint | None) -> dict[DrafterName, list[HeadLayer]]:
    """A head that was asked for must work. The model's own MTP layers are left out with a note if they do not."""
    loaded: dict[DrafterName, list[HeadLayer]] = {}
    if head:
        try:
            loaded["head"] = _runners(target, [_head_network(target, head)])
        except Exception as error:
            raise ModelError(f"{head.name} cannot be run: {error}") from error
    if model.has_mtp_head:
        try:
            loaded["mtp"] = _runners(target, _mtp_networks(target, model))
        except Exception as error:
            logger.warning(note := f"Going on without MTP. The MTP head of {model.name} cannot be run: {error}")
            target.add_notes(note)
    return loaded


def _head_network(target: PagedRunner, head: Checkpoint) -> Network:
    model = _transformer(target)
    builder = model.builder.of(
        *open_shard(head, _quantization(target), model.builder.ranks.shard if model.builder.ranks else None)
    )
    return heads.HEADS[type(builder.spec.drafts_as)](model, builder, builder.spec.drafts_as)


def _mtp_networks(target: PagedRunner, checkpoint: Checkpoint) -> Sequence[Network]:
    if checkpoint.spec is None:
        from specdec_core.backends.from_transformers.mtp import mtp_layers  # imports transformers

        return mtp_layers(target.network, num_mtp_layers(checkpoint.text_config))  # type: ignore[arg-type]
    model = _transformer(target)
    builder = model.builder.of(model.spec, model.builder.weights)
    return [heads.MtpLayer(model, builder, index) for index in range(len(model.spec.mtp_layers))]


def _transformer(target: PagedRunner) -> Transformer:
    network = getattr(target.network, "inner", target.network)
    assert isinstance(network, Transformer)
    return network


def _quantization(target: PagedRunner) -> Any:
    """A head's precision cannot change the output, so it is no finer than its target's."""
    own = target.info.quantization
    return own if own in BITS or own == "none" else "int8"


def _runners(target: PagedRunner, networks: Sequence[Network]) -> list[HeadLayer]:
    """Each has room for as many tokens as the target, and is tried on the target's states of one token."""
    runners: list[HeadLayer] = []
    with opened(target, gpu.TRIAL_ID):
        hidden = target.forward([ForwardInput(gpu.TRIAL_ID, [0], num_logits=0)], keep_hidden=True).hidden
        for network in networks:
            runner: PagedRunner | KvReader = KvReader(network, target)
            if network.kv_shapes:
                page_bytes = sum(shape.page_bytes(target.info.kv_dtype) for shape in network.kv_shapes)
                info, budget_bytes = replace(target.info, notes=()), target.usage().num_pages * page_bytes
                runner = PagedRunner(network, info, target.device, budget_bytes, prefix_cache=target.has_prefix_cache)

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
