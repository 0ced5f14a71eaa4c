"""The list of a GPU's fast paths, and the trial of attention for a model that runs on transformers' code."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from specdec_core.backends import attention as reference
from specdec_core.backends.interface import ForwardBatch, Paging
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer, KvShape
from specdec_core.models.layers import Experts
from specdec_core.models.spec import ModelSpec

FLASH_GENERATION = 8  # the oldest cards that flash attention runs on
GROUPED_MM_GENERATIONS = (9, 10)  # on all others, torch falls back to a loop that waits for the device
TRIAL_TOLERANCE = 0.1  # far above the rounding of bfloat16, and far below the effect of one wrong key


class FastPath(NamedTuple):
    """A replacement for one field of `Kernels`. It builds on the earlier paths for that field, and needs them on."""

    title: str
    field: str
    load: Callable[[], Any]  # imports Triton, so it may fail
    load_for_trial: Callable[[], Any] | None = None  # if the trial's batches are too narrow to reach the path


def fast_paths(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Iterator[FastPath]:
    """The paths that suit this model and this card, in the order in which they are tried."""

    def module(name: str) -> Any:
        return importlib.import_module(f"{__package__}.{name}")

    def with_grouped_mm(**options: int) -> Any:
        return functools.partial(module("wide_matmul").multiply_grouped, **options)

    generation = _generation(device)
    yield FastPath("attention", "attend", lambda: module("attention").attend)
    if generation >= FLASH_GENERATION and dtype.itemsize == 2:
        yield FastPath("flash attention in prefill", "attend", lambda: module("wide_attention").attend)
    yield FastPath("norms, RoPE, gates and routing", "ops", lambda: module("ops").FusedOps())
    yield FastPath("quantised products and experts", "multiply", lambda: module("matmul").multiply)
    yield FastPath("cuBLAS in prefill", "multiply", lambda: module("wide_matmul").multiply)
    has_experts = any(isinstance(layer.mlp, Experts) for layer in spec.layers)
    if has_experts and generation in GROUPED_MM_GENERATIONS and dtype == torch.bfloat16:
        yield FastPath("grouped_mm in prefill", "multiply", with_grouped_mm, lambda: with_grouped_mm(min_rows=1))
    if spec.state_bytes:
        yield FastPath("recurrent layers", "recurrence", lambda: module("recurrent").FusedRecurrence(spec, device))


def _generation(device: torch.device) -> int:
    """The major number of a card's compute capability: 9 for sm_90."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def checked_attention(
    shape: KvShape, num_heads: int, dtype: torch.dtype, kv_dtype: str, device: torch.device
) -> reference.Attend:
    """The Triton attention. Raises unless it agrees with plain torch on this card and in this model's shapes."""
    from specdec_core.backends.cuda import attention

    # One sequence fills page 2 and runs on into page 0. Another has one token, in page 1.
    positions = torch.tensor([*range(PAGE_SIZE + 1), 0])
    slots = torch.tensor([*range(2 * PAGE_SIZE, 3 * PAGE_SIZE), 0, PAGE_SIZE])
    batch = ForwardBatch(
        token_ids=torch.zeros_like(positions),
        positions=positions,
        starts=torch.tensor([0, PAGE_SIZE + 1, PAGE_SIZE + 2]),
        logit_rows=positions[:0],
        pagings=[Paging(slots, torch.tensor([[2, 0], [1, 0]], device=device))],
        table_rows=torch.arange(2),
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
        raise ArithmeticError("its result differs from torch's")
    return attention.attend
