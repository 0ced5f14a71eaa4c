import gguf
import numpy as np
import pytest
import torch

from specdec_core.weights.gguf.blocks import BLOCK_TYPES, decode

# Memory over the file's size. Multipliers widen to a byte, and a codebook's indices to a code for each weight.
GROWTH = {"Q2_K": 1.2, "MXFP4": 1.18, "NVFP4": 1.12, "TQ1_0": 1.23, "IQ3_S": 1.26, "IQ3_XXS": 1.43, "IQ2_S": 1.42}
GROWTH |= {"IQ2_XS": 1.57, "IQ2_XXS": 1.64, "IQ1_S": 1.73, "IQ1_M": 2.08}


def finite_blocks(name, shape):
    """Random bytes, in blocks that hold no huge number or NaN, with what `gguf` dequantises them to."""
    kind = gguf.GGMLQuantizationType[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = shape[0] * shape[1] // block_size
    blocks = np.random.default_rng(0).integers(256, size=(4 * count + 16, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        weights = gguf.quants.dequantize(blocks, kind)
    kept = np.flatnonzero(np.abs(weights).max(1) < 1e9)[:count]
    return decode(blocks[kept].reshape(shape[0], -1), kind), torch.from_numpy(weights[kept].reshape(shape))


def test_every_type_that_the_gguf_package_dequantises_is_known():
    assert {kind.name for kind in gguf.quants._type_traits} == {*BLOCK_TYPES, "BF16"}


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("shape", [(1, 256), (7, 768)])
def test_a_type_equals_the_gguf_packages_dequantisation(name, shape):
    matrix, expected = finite_blocks(name, shape)
    assert torch.equal(matrix.dequantise(), expected)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_slice_may_have_no_rows(name):
    kind = gguf.GGMLQuantizationType[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    assert decode(np.zeros((0, block_bytes), np.uint8), kind).shape == (0, block_size)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_matrix_is_little_larger_than_its_blocks(name):
    matrix, _ = finite_blocks(name, (4, 512))
    assert 2 ** (matrix.bits - 1) <= int(matrix.codes.max()) < 2**matrix.bits
    scales = [each for each in (matrix.scales, matrix.offsets) if each]
    parts = [part for each in scales for part in (each.blocks, each.multipliers) if part is not None]
    assert all(part.is_contiguous() for part in (matrix.codes, *parts))
    num_bytes = matrix.codes.numel() * matrix.bits / 8 + sum(part.nbytes for part in parts)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert num_bytes <= matrix.codes.numel() / block_size * block_bytes * GROWTH.get(name, 1.04)
