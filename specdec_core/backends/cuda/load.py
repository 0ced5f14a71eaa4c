"""Choosing how a model runs on a GPU. Each slower way that it falls back to comes with a note for the operator."""

import logging

import torch

from specdec_core.backends import attention as reference
from specdec_core.backends.cuda.graphs import GraphedNetwork, Record
from specdec_core.backends.cuda.padding import BUCKETS
from specdec_core.backends.eager.loader import Loader
from specdec_core.backends.eager.network import EagerNetwork
from specdec_core.backends.eager.ops import Ops
from specdec_core.backends.interface import ForwardBatch, Network
from specdec_core.backends.kv_cache import PAGE_SIZE, KvCache, KvLayer, KvShape
from specdec_core.models.checkpoint import Checkpoint
from specdec_core.models.spec import Attention, DeltaNet, Experts, ModelSpec

logger = logging.getLogger(__name__)

GRAPH_BYTES = 256 << 20  # for the graphs themselves and their activations, apart from logits
TRIAL_TOLERANCE = 0.1  # far above the rounding of bfloat16, and far below the effect of one wrong key
EAGER_NOTE = "This model runs eagerly, without CUDA graphs, because of {}."


def build_network(load: Loader, context_length: int, kv_dtype: str) -> tuple[Network, str, tuple[str, ...]]:
    """Returns the network, the name of its kernels, and notes."""
    spec = load.spec
    num_heads = next(layer.attention.num_heads for layer in spec.layers if isinstance(layer.attention, Attention))
    if fault := attention_fault(KvShape.of(spec.layers), num_heads, load.dtype, kv_dtype, load.device):
        return EagerNetwork(load, reference.attend, Ops()), "torch", (fault,)

    from specdec_core.backends.cuda import attention, fused  # these need Triton

    network = EagerNetwork(load, attention.attend, fused.FusedOps())
    if obstacle := _obstacle_to_graphs(spec):
        return network, "triton", (EAGER_NOTE.format(obstacle),)
    return GraphedNetwork(network, context_length, load.dtype, load.device), "triton", ()


def attention_fault(
    shape: KvShape, num_heads: int, dtype: torch.dtype, kv_dtype: str, device: torch.device
) -> str | None:
    """A note, unless the Triton attention agrees with plain torch on this card and in this model's shapes."""
    try:
        _try_attention(shape, num_heads, dtype, kv_dtype, device)
    except Exception as error:  # Triton has many kinds: it may be missing, find no C compiler, or not know the card
        logger.debug("The Triton kernels failed", exc_info=True)
        return f"Attention runs in plain torch, without CUDA graphs: the Triton kernels failed ({_brief(error)})."
    return None


def capture_fault(network: GraphedNetwork, cache: KvCache, record: Record) -> str | None:
    """Capture the graphs. Returns a note if that fails."""
    try:
        network.capture(cache, record)
    except RuntimeError as error:
        logger.debug("The capture failed", exc_info=True)
        return f"This model runs eagerly: its CUDA graphs could not be captured ({_brief(error)})."
    return None


def kv_budget_bytes(free_bytes: int, checkpoint: Checkpoint, network: Network) -> int:
    """What is free, less the room for what comes after the cache: the graphs, and an MTP head with its own cache."""
    later_bytes = 0
    if isinstance(network, GraphedNetwork):
        later_bytes += GRAPH_BYTES + 2 * BUCKETS[-1] * checkpoint.vocab_size * torch.float32.itemsize
    if checkpoint.has_mtp_head:
        num_layers = len(checkpoint.spec.layers if checkpoint.spec else network.kv_shape.layers)
        later_bytes += 2 * torch.cuda.memory_allocated() // num_layers  # twice a layer of the weights now on the card
        later_bytes += free_bytes // (len(network.kv_shape.layers) + 1)
    return max(free_bytes - later_bytes, free_bytes // 2)


def _obstacle_to_graphs(spec: ModelSpec) -> str | None:
    """A graph replays fixed kernels, so a forward must not look at its data to choose them."""
    if any(isinstance(layer.attention, DeltaNet) for layer in spec.layers):
        return "its recurrent layers"
    if any(isinstance(layer.mlp, Experts) for layer in spec.layers):
        return "its mixture of experts"
    return None


def _try_attention(shape: KvShape, num_heads: int, dtype: torch.dtype, kv_dtype: str, device: torch.device) -> None:
    from specdec_core.backends.cuda import attention

    # One sequence fills page 2 and runs on into page 0. Another has one token, in page 1.
    positions = torch.tensor([*range(PAGE_SIZE + 1), 0])
    batch = ForwardBatch(
        token_ids=torch.zeros_like(positions),
        positions=positions,
        slots=torch.tensor([*range(2 * PAGE_SIZE, 3 * PAGE_SIZE), 0, PAGE_SIZE]),
        starts=torch.tensor([0, PAGE_SIZE + 1, PAGE_SIZE + 2]),
        page_table=torch.tensor([[2, 0], [1, 0]]),
        logit_rows=positions[:0],
    )
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (
        torch.randn(len(positions), count, shape.head_dim, generator=generator).to(device, dtype)
        for count in (num_heads, shape.num_heads, shape.num_heads)
    )
    ours, expected = (
        attend(batch, KvLayer(shape, kv_dtype, 3, device), queries, keys, values, shape.head_dim**-0.5, 0)
        for attend in (attention.attend, reference.attend)
    )
    if not torch.allclose(ours, expected, rtol=0, atol=TRIAL_TOLERANCE):
        raise ArithmeticError("their result differs from torch's")


def _brief(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
