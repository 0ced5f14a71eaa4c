"""Has the kernels' threads load a matrix straight from its file. See csrc/loading.h."""

import ctypes
import os

import torch

from specdec_core.backends.cpu import library, structs
from specdec_core.weights import disk
from specdec_core.weights.quantise import GROUP_SIZE

# `GgufType` in gguf_blocks.h, and for a quantised type the bytes of a block.
PLAIN_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
BLOCK_TYPES = {
    "Q4_0": (2, 18),
    "Q4_1": (3, 20),
    "Q5_0": (6, 22),
    "Q5_1": (7, 24),
    "Q8_0": (8, 34),
    "Q2_K": (10, 84),
    "Q3_K": (11, 110),
    "Q4_K": (12, 144),
    "Q5_K": (13, 176),
    "Q6_K": (14, 210),
    "IQ4_NL": (20, 18),
}


def load_from_file(w: structs.Matrix, extent: disk.Extent, num_threads: int) -> bool:
    """Fill the panels of `w`. False if the kernels cannot read this format, or found the file damaged."""
    if extent.block_type in BLOCK_TYPES:
        gguf_type, block_bytes = BLOCK_TYPES[extent.block_type]
        row_bytes = w.num_inputs // w.block_size * block_bytes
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
