"""Attention for prefill: a long chunk's pages are gathered, and go to torch's flash attention.

Paged flash attention would need pages of 256 tokens. The batch's other sequences keep the Triton kernels.
"""

from itertools import groupby

import torch
from triton import cdiv

from specdec_core.backends.cuda import attention, attention_kernels
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvLayer
from specdec_core.backends.transfer import to_device

MIN_TOKENS = 128  # of one sequence in one forward. With fewer, gathering its pages costs more than it saves
MAX_HEAD_DIM = 256  # flash attention's limit. It also needs a multiple of 8
GATHER_BYTES = 128 << 20  # of keys, and as much of values. A longer context takes its KV heads a few at a time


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
    """An `Attend`. Inside a CUDA graph the host does not know the sequences' lengths, so Triton takes them all."""
    batch, head_dim = to_device(batch, queries.device), queries.shape[2]
    if batch.host is None or head_dim > MAX_HEAD_DIM or head_dim % 8:
        return attention.attend(batch, layer, queries, keys, values, scale, window, sinks)
    attention.write_kv(batch, layer, keys, values)
    queries, starts, outputs = layer.rotate(queries), batch.host.starts.tolist(), []
    for is_long, run in groupby(range(len(starts) - 1), lambda index: starts[index + 1] - starts[index] >= MIN_TOKENS):
        indices = list(run)
        if is_long:
            for index in indices:
                pages, own = batch.pagings[layer.group].table[index], queries[starts[index] : starts[index + 1]]
                position = int(batch.host.positions[starts[index]])
                outputs.append(_flash(layer, pages, own, position, scale, window, sinks))
        else:
            sequences = range(indices[0], indices[-1] + 1)
            own = queries[starts[sequences.start] : starts[sequences.stop]]
            outputs.append(attention.attend_to_pages(batch, sequences, layer, own, scale, window, sinks))
    return layer.unrotate(_concatenate(outputs, dim=0))


def _flash(
    layer: KvLayer,
    pages: torch.Tensor,
    queries: torch.Tensor,
    position: int,
    scale: float,
    window: int,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The attention of one sequence's chunk, whose first token is at `position`."""
    (num_tokens, num_heads, head_dim), num_kv_heads = queries.shape, layer.vector_shape[0]
    visible = range(max(0, position + 1 - window) if window else 0, position + num_tokens)
    step = max(1, GATHER_BYTES // (len(visible) * head_dim * queries.itemsize))
    group, outputs = num_heads // num_kv_heads, []
    for first in range(0, num_kv_heads, step):
        heads = range(first, min(first + step, num_kv_heads))
        query_heads = slice(heads.start * group, heads.stop * group)
        # The operator behind torch's `varlen_attn`. Its causal mask lines the last query up with the last key, where
        # that of `scaled_dot_product_attention` lines up the first ones.
        output, log_weights, *_ = torch.ops.aten._flash_attention_forward(
            queries[None, :, query_heads],
            *_gather(layer, pages, visible, heads, queries.dtype),
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=num_tokens,
            max_k=len(visible),
            dropout_p=0.0,
            is_causal=not window,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1 if window else -1,
            window_size_right=0,
        )
        if sinks is not None:  # the keys keep this share of the softmax
            output *= (log_weights[0].T - sinks[query_heads]).sigmoid()[..., None]
        outputs.append(output[0])
    return _concatenate(outputs, dim=1)


def _gather(layer: KvLayer, pages: torch.Tensor, positions: range, heads: range, dtype: torch.dtype) -> torch.Tensor:
    """The keys and the values at these positions, as [2, 1, positions, heads, head_dim]."""
    num_kv_heads, head_dim = layer.vector_shape
    channels, block = attention.block_shape(head_dim, dtype.itemsize)
    both = pages.new_empty((2, 1, len(positions), len(heads), head_dim), dtype=dtype)
    for pool, scales, output in ((layer.keys, layer.key_scales, both[0]), (layer.values, layer.value_scales, both[1])):
        attention_kernels.gather[cdiv(positions.stop, block) - positions.start // block, len(heads)](
            *(pool, pool.stride(), scales, layer.levels),
            *(pages, positions.start, positions.stop, heads.start, output),
            *(num_kv_heads, head_dim, block, channels),
        )
    return both


def _concatenate(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    """As `torch.cat`, without its copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=dim)
