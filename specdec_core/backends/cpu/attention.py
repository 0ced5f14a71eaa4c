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
    keys: torch.Tensor | None,
    values: torch.Tensor | None,
    scale: float,
    window: int,
) -> torch.Tensor:
    output = torch.empty(queries.shape, dtype=torch.float32)
    options = structs.Attention(queries.shape[1], window, scale, keys is None)
    if keys is None or values is None:
        keys = values = queries.new_empty(len(queries), *layer.vector_shape)
    qkv = torch.cat([queries, keys, values], dim=1).float().contiguous()
    library.call("attention", torch.get_num_threads(), options, view_layer(layer), view_batch(batch), qkv, output)
    return output


def view_batch(batch: ForwardBatch, layer_inputs: torch.Tensor | None = None) -> structs.Batch:
    address, tensors = library.address, (batch.positions, batch.starts, batch.table_rows, layer_inputs)
    sizes = (batch.positions.shape[0], batch.starts.shape[0] - 1, 0 if layer_inputs is None else layer_inputs.stride(0))
    pagings = tuple((address(slots), address(table), table.stride(0)) for slots, table in batch.pagings)
    return structs.Batch(*map(address, tensors), *sizes, pagings)


def view_layer(layer: KvLayer) -> structs.KvLayer:
    tensors = (layer.keys, layer.values, layer.key_scales, layer.value_scales, layer.rotation, layer.unrotation)
    sizes = (*layer.vector_shape, structs.FORMATS[layer.keys.dtype], layer.group)
    return structs.KvLayer(*map(library.address, tensors), library.address(layer.levels), *sizes)
