"""The native attention kernel, and the views of a batch and a cache that it takes."""

import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.backends.interface import ForwardBatch
from specdec_core.backends.kv_cache import KvLayer, KvShape


def supports(shape: KvShape) -> bool:
    return shape.head_dim % structs.MAX_LANES == 0 and shape.head_dim <= structs.MAX_HEAD_DIM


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
    options = structs.Attention(queries.shape[1], window, scale)
    qkv = torch.cat([queries, keys, values], dim=1).float().contiguous()
    library.call("attention", torch.get_num_threads(), options, view_layer(layer), view_batch(batch), qkv, output)
    return output


def view_batch(batch: ForwardBatch) -> structs.Batch:
    tensors = (batch.positions, batch.slots, batch.starts, batch.page_table)
    return structs.Batch(*map(library.address, tensors), batch.positions.shape[0], *batch.page_table.shape)


def view_layer(layer: KvLayer) -> structs.KvLayer:
    tensors = (layer.keys, layer.values, layer.key_scales, layer.value_scales, layer.rotation, layer.unrotation)
    sizes = (*layer.vector_shape, structs.FORMATS[layer.keys.dtype])
    return structs.KvLayer(*map(library.address, tensors), library.address(layer.levels), *sizes)
