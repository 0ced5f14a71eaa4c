"""The native attention kernel, and the views of a batch and a cache that it takes."""

import torch

from specdec_core.backends.cpu import library
from specdec_core.backends.cpu.library import address
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvLayer, KvShape


def supports(shape: KvShape) -> bool:
    return shape.head_dim % library.PANEL == 0 and shape.head_dim <= library.MAX_HEAD_DIM


def attend(
    batch: ForwardBatch,
    layer: KvLayer,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    window: int,
) -> torch.Tensor:
    output = torch.empty(queries.shape, dtype=torch.float32)
    options = library.Attention(queries.shape[1], window, scale)
    qkv = torch.cat([queries, keys, values], dim=1).float().contiguous()
    library.call("attention", options, view_layer(layer), view_batch(batch), qkv, output)
    return output


def view_batch(batch: ForwardBatch) -> library.Batch:
    tensors = (batch.positions, batch.slots, batch.starts, batch.page_table)
    return library.Batch(*map(address, tensors), len(batch.positions), *batch.page_table.shape)


def view_layer(layer: KvLayer) -> library.KvLayer:
    tensors = (layer.keys, layer.values, layer.key_scales, layer.value_scales, layer.rotation, layer.unrotation)
    sizes = (*layer.vector_shape, library.FORMATS[layer.keys.dtype])
    return library.KvLayer(*map(address, tensors), address(layer.levels), *sizes)
