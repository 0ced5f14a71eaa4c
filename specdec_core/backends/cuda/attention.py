"""Paged attention by the Triton kernels: the same four launches for any batch, and no wait for the device."""

import functools

import torch
from triton import next_power_of_2

from specdec_core.backends.cuda import attention_kernels as kernels
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvLayer
from specdec_core.backends.transfer import to_device

MIN_BLOCK = 16  # the shortest side of a product that tensor cores take
MAX_BLOCK = 64
BLOCK_BYTES = 16 << 10  # larger blocks of queries, keys and values overflow the shared memory of the smaller cards
MAX_ROWS = 32  # of queries in a tile. More overflow the registers
MAX_SPLITS = 32  # of one tile's keys. The merge holds all of them in registers
PROGRAMS_PER_PROCESSOR = 4  # with few, a multiprocessor idles while its programs wait for memory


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
    """An `Attend` that also takes padded batches."""
    batch = to_device(batch, queries.device)
    write_kv(batch, layer, keys, values)
    all_sequences = range(len(batch.starts) - 1)
    return layer.unrotate(attend_to_pages(batch, all_sequences, layer, layer.rotate(queries), scale, window, sinks))


def write_kv(batch: ForwardBatch, layer: KvLayer, keys: torch.Tensor | None, values: torch.Tensor | None) -> None:
    """Store the batch's keys and values in their pages, unless the layer only reads another's."""
    slots = batch.pagings[layer.group].slots
    for x, pool, scales in ((keys, layer.keys, layer.key_scales), (values, layer.values, layer.value_scales)):
        if x is None:
            continue
        if scales is not None:
            x, x_scales = layer.quantise(layer.rotate(x))
            _store(x_scales[..., None], slots, scales[..., None])
        _store(x, slots, pool)


def attend_to_pages(
    batch: ForwardBatch,
    sequences: range,
    layer: KvLayer,
    queries: torch.Tensor,
    scale: float,
    window: int,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The attention of some neighbouring sequences of a batch. `queries` begins at the first one's first token."""
    width, num_heads, head_dim = queries.shape
    num_kv_heads, starts = layer.vector_shape[0], batch.starts[sequences.start :]
    group, table = num_heads // num_kv_heads, batch.pagings[layer.group].table[sequences.start :]
    channels, block = block_shape(head_dim, queries.itemsize)
    rows = max(MIN_BLOCK, next_power_of_2(group), min(MAX_ROWS, block, next_power_of_2(width * group)))
    num_programs = min(PROGRAMS_PER_PROCESSOR * _num_processors(queries.device), width * num_kv_heads * MAX_SPLITS)
    # Room for the partial results of so many tokens and splits that every program can have a full tile.
    capacity = min(width * MAX_SPLITS, max(width, num_programs * (rows // group) // num_kv_heads))

    partials = queries.new_empty((capacity, num_heads, head_dim), dtype=torch.float32)
    log_weights, num_splits = partials.new_empty((capacity, num_heads)), partials.new_empty(1, dtype=torch.int32)
    kernels.attend_splits[(num_programs,)](
        *(queries, queries.stride()),
        *(layer.keys, layer.key_scales, layer.values, layer.value_scales, layer.levels),
        *(batch.positions, starts, len(sequences), table, table.stride(0)),
        *(partials, log_weights, num_splits, capacity, float(scale)),
        KEY_STRIDES=layer.keys.stride(),
        VALUE_STRIDES=layer.values.stride(),
        WINDOW=window,
        KV_HEADS=num_kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        MAX_SPLITS=MAX_SPLITS,
        ROWS=rows,
        KEYS=block,
        CHANNELS=channels,
        num_warps=8 if channels > 256 else 4,  # with fewer, the largest heads overflow the registers
        num_stages=2,
    )
    output = queries.new_empty(queries.shape)
    kernels.merge_splits[width, num_heads](
        partials, log_weights, num_splits, starts, len(sequences), sinks, output, head_dim, MAX_SPLITS, channels
    )
    return output


def block_shape(head_dim: int, itemsize: int) -> tuple[int, int]:
    """The channels and the keys that a program holds at once."""
    channels = max(MIN_BLOCK, next_power_of_2(head_dim))
    return channels, min(MAX_BLOCK, max(MIN_BLOCK, BLOCK_BYTES // (channels * itemsize)))


def _store(x: torch.Tensor, slots: torch.Tensor, pool: torch.Tensor) -> None:
    num_tokens, num_heads, num_channels = x.shape
    kernels.store[num_tokens, num_heads](
        x, x.stride(), slots, pool, pool.stride(), num_channels, next_power_of_2(num_channels), num_warps=1
    )


@functools.cache
def _num_processors(device: torch.device) -> int:
    """Off a GPU, Triton's interpreter runs the programs one by one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
