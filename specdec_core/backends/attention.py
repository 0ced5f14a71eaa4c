"""Paged attention in plain torch. It runs anywhere, and is the reference for the fast kernels."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F

from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import PAGE_SIZE, KvLayer

# (batch, layer, queries, keys, values, scale, window[, sinks]) -> output. It first stores any keys and values.
# All are [num_tokens, heads, head_dim], and `sinks` is [heads]. A token sees `window` tokens, itself included, or all.
Attend = Callable[..., torch.Tensor]


def attend(
    batch: ForwardBatch,
    layer: KvLayer,
    queries: torch.Tensor,
    keys: torch.Tensor | None,
    values: torch.Tensor | None,
    scale: float,
    window: int,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    device, (slots, table) = queries.device, batch.pagings[layer.group]
    if keys is not None and values is not None:
        layer.write(slots.to(device), keys, values)
    queries = layer.rotate(queries).transpose(0, 1)
    outputs = []
    for index, (start, end) in enumerate(pairwise(batch.starts.tolist())):
        pages = table[index if batch.table_rows is None else int(batch.table_rows[index])]
        positions = batch.positions[start:end].cpu()
        first_page = max(0, int(positions[0]) + 1 - window) // PAGE_SIZE if window else 0
        distance = positions[:, None] - torch.arange(first_page * PAGE_SIZE, int(positions[-1]) + 1)
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        stored = layer.read(pages[first_page : int(positions[-1]) // PAGE_SIZE + 1].to(device))
        keys, values = (x[None, :, : visible.shape[1]].to(queries.dtype) for x in stored)
        mask = visible.to(device)
        if sinks is not None:  # one more key and value, of zeros, whose score comes from the mask
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
            scores = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat([scores, sinks[:, None, None].expand(-1, end - start, 1)], dim=2).to(queries.dtype)
        own = queries[None, :, start:end]
        outputs.append(F.scaled_dot_product_attention(own, keys, values, mask, scale=scale, enable_gqa=True)[0])
    return layer.unrotate(torch.cat(outputs, dim=1).transpose(0, 1))


def apply_rope(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate [num_tokens, heads, head_dim] by angles whose cosines and sines are [num_tokens, num_pairs]."""
    cos, sin, num_pairs = cos[:, None], sin[:, None], cos.shape[-1]
    first, second, rest = heads.float().tensor_split([num_pairs, 2 * num_pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)
