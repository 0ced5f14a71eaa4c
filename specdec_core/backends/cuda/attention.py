"""Attention by the Triton kernels: the same few launches whatever the batch holds, and no wait for the device."""

import functools

import torch
from triton import cdiv, next_power_of_2

from specdec_core.backends.cuda import attention_kernels as kernels
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvLayer
from specdec_core.backends.transfer import to_device

MIN_BLOCK = 16  # the shortest side of a product that tensor cores take
MAX_BLOCK = 64
BLOCK_BYTES = 16 << 10  # larger blocks of queries, keys and values overflow the shared memory of the smaller cards
MAX_SPLITS = 32  # a merge holds all of them in registers
PROGRAMS_PER_PROCESSOR = 2  # with one, a processor idles while its program waits for memory


def attend(
    batch: ForwardBatch,
    layer: KvLayer,
    queries: torch.Tensor,
    keys: torch.Tensor | None,
    values: torch.Tensor | None,
    scale: float,
    window: int,
) -> torch.Tensor:
    """An `Attend` that also takes padded batches."""
    batch = to_device(batch, queries.device)
    slots = batch.pagings[layer.group].slots
    for x, pool, scales in ((keys, layer.keys, layer.key_scales), (values, layer.values, layer.value_scales)):
        if x is None:
            continue
        if scales is not None:
            x, x_scales = layer.quantise(layer.rotate(x))
            _store(x_scales[..., None], slots, scales[..., None])
        _store(x, slots, pool)
    return layer.unrotate(_attend_stored(batch, layer, layer.rotate(queries), scale, window))


def _store(x: torch.Tensor, slots: torch.Tensor, pool: torch.Tensor) -> None:
    num_tokens, num_heads, num_channels = x.shape
    kernels.store[num_tokens, num_heads](
        x, x.stride(), slots, pool, pool.stride(), num_channels, next_power_of_2(num_channels), num_warps=1
    )


def _attend_stored(
    batch: ForwardBatch, layer: KvLayer, queries: torch.Tensor, scale: float, window: int
) -> torch.Tensor:
    width, num_heads, head_dim = queries.shape
    num_kv_heads, num_sequences = layer.vector_shape[0], len(batch.starts) - 1
    group, table = num_heads // num_kv_heads, batch.pagings[layer.group].table
    channels = max(MIN_BLOCK, next_power_of_2(head_dim))
    block = min(MAX_BLOCK, max(MIN_BLOCK, BLOCK_BYTES // (channels * queries.itemsize)))
    rows = max(MIN_BLOCK, next_power_of_2(group), min(block, next_power_of_2(width * group)))
    # The fewest tiles that this width can hold are those of one sequence, and they too must fill the card.
    num_programs = cdiv(width, rows // group) * num_kv_heads
    num_splits = min(MAX_SPLITS, cdiv(PROGRAMS_PER_PROCESSOR * _num_processors(queries.device), num_programs))

    partials = queries.new_empty((width, num_heads, num_splits, head_dim), dtype=torch.float32)
    log_weights = partials.new_empty((width, num_heads, num_splits))
    kernels.attend_split[width, num_kv_heads, num_splits](
        *(queries, queries.stride()),
        *(layer.keys, layer.keys.stride(), layer.key_scales),
        *(layer.values, layer.values.stride(), layer.value_scales),
        layer.levels,
        *(batch.positions, batch.starts, num_sequences, table, table.stride(0)),
        *(partials, log_weights, float(scale)),
        WINDOW=window,
        GROUP=group,
        HEAD_DIM=head_dim,
        ROWS=rows,
        KEYS=block,
        CHANNELS=channels,
        num_stages=2,
    )
    output = queries.new_empty(queries.shape)
    kernels.merge_splits[width, num_heads](
        partials, log_weights, batch.starts, num_sequences, output, num_splits, head_dim, MAX_SPLITS, channels
    )
    return output


@functools.cache
def _num_processors(device: torch.device) -> int:
    """Off a GPU, Triton's interpreter runs the programs one by one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
