import gguf
import pytest
import torch

from specdec_core.models.gguf.layout import INTEGER_TYPES
from specdec_core.weights.gguf.blocks import decode
from tests.gguf_files import random_blocks


@pytest.mark.parametrize("kind", INTEGER_TYPES)
@pytest.mark.parametrize("shape", [(1, 256), (7, 768)])
def test_a_type_equals_the_gguf_packages_dequantisation(kind, shape):
    blocks = random_blocks(kind, shape)
    expected = torch.from_numpy(gguf.quants.dequantize(blocks.data, blocks.type))
    assert torch.equal(decode(blocks.data, blocks.type).dequantise(), expected)


@pytest.mark.parametrize("kind", INTEGER_TYPES)
def test_a_matrix_is_hardly_larger_than_its_blocks(kind):
    blocks = random_blocks(kind, (4, 512))
    matrix = decode(blocks.data, blocks.type)
    assert matrix.codes.max() == 2**matrix.bits - 1
    scales = [each for each in (matrix.scales, matrix.offsets) if each]
    parts = [part for each in scales for part in (each.blocks, each.multipliers) if part is not None]
    assert all(part.is_contiguous() for part in (matrix.codes, *parts))
    num_bytes = matrix.codes.numel() * matrix.bits / 8 + sum(part.nbytes for part in parts)
    assert num_bytes <= blocks.data.nbytes * (1.2 if kind == "Q2_K" else 1.04)  # multipliers widen to a byte
