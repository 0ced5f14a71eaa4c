"""A matrix that the kernels load from its file equals the one that is read and packed through Python."""

import numpy as np
import pytest
import torch

from specdec_core.backends.cpu import file_rows, library, packing
from specdec_core.weights.disk import Extent
from specdec_core.weights.gguf.blocks import decode
from specdec_core.weights.matrices import rows_of
from specdec_core.weights.quantise import quantise
from tests.gguf_files import random_blocks

NUM_ROWS = 45
HEADER = b"header!"
ORDER = np.r_[20:45, 0:20:2, 1:20:2]


def write(folder, rows, dtype=torch.uint8, **fields):
    (folder / "weights").write_bytes(HEADER + rows.tobytes())
    return Extent(folder / "weights", len(HEADER), dtype, **fields)


def load(stored, extent):
    """The weights that the kernels load, or None. `stored` gives their form."""
    blank = packing.PackedMatrix(lambda rows: rows_of(stored, rows), stored.shape, None, packing.own_memory)
    blank._panels.zero_()
    if not file_rows.load_from_file(blank.struct, extent, 2):
        return None
    rows = torch.empty(stored.shape)
    library.call("embed", 1, blank.struct, torch.arange(NUM_ROWS), rows, NUM_ROWS)
    return rows


def test_each_gguf_type(kernels, tmp_path):
    for kind in file_rows.BLOCK_TYPES:
        blocks = random_blocks(kind, (NUM_ROWS, 512 if kind.endswith("K") else 288))
        stored = decode(blocks.data, blocks.type)
        assert torch.equal(load(stored, write(tmp_path, blocks.data, block_type=kind)), stored.dequantise())
        reordered = load(stored, write(tmp_path, blocks.data, block_type=kind, row_order=ORDER))
        assert torch.equal(reordered, stored.dequantise()[ORDER])


def test_plain_numbers_as_they_are_and_quantised(kernels, tmp_path):
    weights = 0.05 * torch.randn(NUM_ROWS, 288, generator=torch.Generator().manual_seed(0))
    weights[1], weights[2], weights[3, :2] = 0, 1e-12, torch.tensor([1, -1])
    for dtype in file_rows.PLAIN_TYPES:
        plain = weights.to(dtype)
        extent = write(tmp_path, plain.view(torch.uint8).numpy(), dtype)
        assert torch.equal(load(plain, extent), plain.float())
        for bits in (4, 6, 8):
            stored = quantise(plain, bits)
            assert torch.equal(load(stored, extent._replace(quantise_bits=bits)), stored.dequantise())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e12])
def test_a_number_that_no_scale_holds_is_noticed(own_kernels, tmp_path, value):
    weights = torch.ones(NUM_ROWS, 64)
    stored, weights[40, 3] = quantise(weights, 4), value
    assert load(stored, write(tmp_path, weights.numpy(), torch.float32, quantise_bits=4)) is None


def test_a_damaged_file_is_noticed(own_kernels, tmp_path):
    blocks = random_blocks("Q4_K", (NUM_ROWS, 256))
    stored = decode(blocks.data, blocks.type)
    assert load(stored, write(tmp_path, blocks.data[:-1], block_type="Q4_K")) is None
    assert load(stored, Extent(tmp_path / "missing", 0, torch.uint8, "Q4_K")) is None
    blocks.data.view(np.float16)[40, 1] = np.nan
    assert load(stored, write(tmp_path, blocks.data, block_type="Q4_K")) is None
