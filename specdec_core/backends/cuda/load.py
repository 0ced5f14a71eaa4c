"""Choosing how a model runs on a GPU. Each slower way that it falls back to comes with a note for the operator."""

import dataclasses
import logging
from typing import Any

import torch

from specdec_core.backends import attention as reference
from specdec_core.backends.cuda.graphs import GraphedNetwork, Record
from specdec_core.backends.cuda.padding import BUCKETS
from specdec_core.backends.interface import Network, kv_shape_of
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer
from specdec_core.backends.stock.network import StockNetwork
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.models.support import HYBRID_FAMILIES, TESTED_FAMILIES, has_experts, rope_limit
from specdec_core.runner.batch import pack
from specdec_core.runner.interface import Feed
from specdec_core.runner.paged import PagedRunner
from specdec_core.settings import ModelSettings

logger = logging.getLogger(__name__)

GRAPH_BYTES = 256 << 20  # for the graphs themselves and their activations, apart from logits
TRIAL_TOLERANCE = 0.1  # far above the rounding of bfloat16, and far below the effect of one wrong key


def build_network(
    model: Any, checkpoint: Checkpoint, settings: ModelSettings, device: torch.device
) -> tuple[Network, str, tuple[str, ...]]:
    """From a model on the host. Returns the network, the name of its kernels, and notes."""
    config = checkpoint.text_config
    try:
        _try_kernels(config, model.dtype, settings.kv_dtype, device)
    except Exception as error:  # Triton has many kinds: it may be missing, find no C compiler, or not know the card
        logger.debug("The Triton kernels failed", exc_info=True)
        note = f"Attention runs in plain torch, without CUDA graphs: the Triton kernels failed ({_brief(error)})."
        return StockNetwork(model.to(device), reference.attend, device), "torch", (note,)

    from specdec_core.backends.cuda import attention, fused

    is_fused = fused.supports(model)
    if obstacle := _obstacle_to_graphs(model, checkpoint, is_fused):
        note = f"This model runs eagerly, without CUDA graphs, because of {obstacle}."
        return StockNetwork(model.to(device), attention.attend, device), "triton", (note,)
    network = fused.FusedNetwork(model, device) if is_fused else _capturable(model, attention.attend, device)
    return GraphedNetwork(network, config, checkpoint.context_length, model.dtype, device), "triton", ()


def kv_budget_bytes(free_bytes: int, checkpoint: Checkpoint, network: Network) -> int:
    """What is free, less the room for what comes after the cache: the graphs, or an MTP head and its own cache."""
    config, later_bytes = checkpoint.text_config, 0
    if isinstance(network, GraphedNetwork):
        later_bytes += GRAPH_BYTES + 2 * BUCKETS[-1] * config.vocab_size * torch.float32.itemsize
    if checkpoint.has_mtp_head:
        later_bytes += 2 * checkpoint.weight_bytes // config.num_hidden_layers
        later_bytes += free_bytes // (len(network.kv_shape.layers) + 1)
    return max(free_bytes - later_bytes, free_bytes // 2)


def capture_graphs(runner: PagedRunner, record: Record) -> None:
    """Give a new runner its graphs, and say in its info how that went."""
    if not isinstance(runner.network, GraphedNetwork):
        return
    info = runner.info
    try:
        runner.network.capture(runner.cache, record)
    except RuntimeError as error:
        logger.debug("The capture failed", exc_info=True)
        note = f"This model runs eagerly: its CUDA graphs could not be captured ({_brief(error)})."
        runner.info = dataclasses.replace(info, notes=(*info.notes, note))
    else:
        runner.info = dataclasses.replace(info, kernel=f"{info.kernel}+graphs")


def _capturable(model: Any, attend: reference.Attend, device: torch.device) -> StockNetwork:
    model.config.pad_token_id = None  # or GPT-2 fetches its input from the device, to warn if that token is in it
    return StockNetwork(model.to(device), attend, device)


def _obstacle_to_graphs(model: Any, checkpoint: Checkpoint, is_fused: bool) -> str | None:
    """A graph replays fixed kernels, so a forward must not look at its data to choose them."""
    config = checkpoint.text_config
    if config.model_type in HYBRID_FAMILIES:
        return "its recurrent layers"
    if has_experts(config):
        return "its mixture of experts"
    if config.model_type not in TESTED_FAMILIES or not type(model).__module__.startswith("transformers.models."):
        return "code that is not known to be safe to capture"
    if checkpoint.has_mtp_head:
        return "its MTP head, which shares the modules of the transformers model"
    if rope_limit(config) and not is_fused:
        return "a RoPE that checks the positions on the host"
    return None


def _try_kernels(config: Any, dtype: torch.dtype, kv_dtype: str, device: torch.device) -> None:
    """Hold the attention kernels to plain torch, on this card and in this model's shapes."""
    from specdec_core.backends.cuda import attention

    shape = kv_shape_of(config)
    batch = pack([Feed("long", [0] * (PAGE_SIZE + 1)), Feed("short", [0])], [0, 0], [[2, 0], [1]])
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(len(batch.slots), num_heads, shape.head_dim, generator=generator).to(device, dtype)
        for num_heads in (config.num_attention_heads, shape.num_heads, shape.num_heads)
    ]
    storage = str(dtype).removeprefix("torch.") if kv_dtype == "auto" else kv_dtype
    ours, expected = (
        attend(batch, KvLayer(shape, storage, 3, device), inputs[0], inputs[1], inputs[2], shape.head_dim**-0.5, 0)
        for attend in (attention.attend, reference.attend)
    )
    if not torch.allclose(ours, expected, rtol=0, atol=TRIAL_TOLERANCE):
        raise ArithmeticError("their result differs from torch's")


def _brief(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
