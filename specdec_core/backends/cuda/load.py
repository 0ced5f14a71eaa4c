"""A GPU's fast kernels, and the trial of attention for a model that runs on transformers' code."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from specdec_core.backends import attention as reference
from specdec_core.backends.interface import ForwardBatch, Paging
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer, KvShape
from specdec_core.models.spec import ModelSpec

TRIAL_TOLERANCE = 0.1  # far above the rounding of bfloat16, and far below the effect of one wrong key


class FastPath(NamedTuple):
    title: str
    field: str  # of `Kernels`
    load: Callable[[], Any]  # imports Triton, so it may fail


def fast_paths(spec: ModelSpec, device: torch.device) -> Iterator[FastPath]:
    def module(name: str) -> Any:
        return importlib.import_module(f"{__package__}.{name}")

    yield FastPath("attention", "attend", lambda: module("attention").attend)
    yield FastPath("norms, RoPE and gates", "ops", lambda: module("fused").FusedOps())
    yield FastPath("quantised products and experts", "multiply", lambda: module("matmul").multiply)
    if spec.state_bytes:
        yield FastPath("recurrent layers", "recurrence", lambda: module("recurrent").FusedRecurrence(spec, device))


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
