"""Has the kernels' threads load a matrix straight from its file. See csrc/loading.h."""

import ctypes
import os

import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.weights import disk
from specdec_core.weights.quantise import GROUP_SIZE

# Those of `GgufType` in gguf_blocks.h.
PLAIN_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
BLOCK_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL")


def load_from_file(w: structs.Matrix, extent: disk.Extent, num_threads: int) -> bool:
    """Fill the panels of `w`. False if the kernels cannot read this format, or found the file damaged."""
    if extent.block_type in BLOCK_TYPES:
        import gguf  # only a GGUF file pays for this import

        kind = gguf.GGMLQuantizationType[extent.block_type]
        gguf_type, row_bytes = int(kind), w.num_inputs // w.block_size * gguf.GGML_QUANT_SIZES[kind][1]
    elif extent.block_type is None and w.num_inputs % GROUP_SIZE == 0:
        gguf_type, row_bytes = PLAIN_TYPES[extent.dtype], w.num_inputs * extent.dtype.itemsize
    else:
        return False
    path = ctypes.create_string_buffer(os.fsencode(extent.path))
    order = None if extent.row_order is None else torch.tensor(extent.row_order, dtype=torch.int64)
    rows = structs.FileRows(library.address(path), library.address(order), extent.offset, row_bytes, gguf_type)
    library.call("load_matrix", num_threads, w, rows)
    disk.count_read(w.num_outputs * row_bytes)
    return not rows.has_failed
