"""A model from GGUF is the model of its original checkpoint."""

import itertools
import math
import os

import gguf
import numpy as np
import pytest
import torch

from specdec_core.errors import ModelError
from specdec_core.loading.selftest import row_errors
from specdec_core.models.gguf.model import read_gguf
from specdec_core.weights.gguf.reader import GgufWeights
from specdec_core.weights.interface import read_float32
from specdec_core.weights.matrices import IntegerMatrix
from tests import families, gguf_files, tiny
from tests.reference import Reference, mtp_shapes

TOKENS = families.prompt(40)


def opened(files):
    model = read_gguf(files)
    return model.spec, GgufWeights(model)


def names_of(spec, weights):
    names = [name for name, _ in (*spec.shapes(), *mtp_shapes(spec))]
    return names + [f"{name}.bias" for name in names if f"{name}.bias" in weights]


def values(stored):
    return stored.dequantise() if isinstance(stored, IntegerMatrix) else stored.float()


@torch.no_grad()
def assert_computes_as_transformers(files, folder):
    expected = tiny.reference_model(folder)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(Reference(*opened(files)).logits(TOKENS), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", families.TEXT_FAMILIES)
def test_a_family_has_the_tensors_and_logits_of_its_original(tmp_path, family):
    folder = gguf_files.original(family)
    original, contents = families.open_folder(folder), gguf_files.convert(folder)
    whole = contents.write(tmp_path / "whole.gguf")
    assert_computes_as_transformers(whole, folder)
    for files in (whole, contents.fused().write(tmp_path / "fused.gguf", split_max_tensors=10)):
        spec, weights = opened(files)
        assert names_of(spec, weights) == [name for name in names_of(original.spec, original) if name in original]
        for name in names_of(spec, weights):
            assert weights.shape(name) == original.shape(name)
            torch.testing.assert_close(weights.read(name), read_float32(original, name), msg=name)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    ],
)
def test_scaled_rope_comes_from_the_header(tmp_path, rope):
    folder = tiny.save(tiny.build("qwen3", rope_parameters=dict(rope)), tmp_path / "original")
    assert_computes_as_transformers(gguf_files.convert(folder).write(tmp_path / "model.gguf"), folder)


@pytest.mark.parametrize(("kind", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_sixteen_bits_stay_sixteen(tmp_path, kind, dtype):
    folder = gguf_files.original("llama")
    _, weights = opened(gguf_files.convert(folder).write(tmp_path / "model.gguf", kind))
    expected = families.open_folder(folder).read("layers.1.key").to(dtype)
    torch.testing.assert_close(weights.read("layers.1.key"), expected, atol=0, rtol=0)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Models whose rows are whole blocks of 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    net = {"linear_num_value_heads": 8, "linear_value_head_dim": 32, "moe_intermediate_size": 256}
    models = {"llama": families.build("llama", **sizes), "hybrid": families.build("qwen3_5_moe", **sizes, **net)}
    return {name: tiny.save(model, tmp_path_factory.mktemp(name)) for name, model in models.items()}


@pytest.mark.parametrize(("model", "kind"), [("llama", "Q6_K"), ("hybrid", "Q4_K"), ("hybrid", "Q5_1")])
def test_quantised_rows_and_columns_are_reordered_as_plain_ones_are(tmp_path, wide, model, kind):
    quantised, plain = gguf_files.convert(wide[model]), gguf_files.convert(wide[model])
    for seed, (name, tensor) in enumerate(plain.tensors.items()):
        if gguf_files.is_quantisable(name, tensor, gguf.GGMLQuantizationType[kind]):
            blocks = quantised.tensors[name] = gguf_files.random_blocks(kind, tensor.shape, seed)
            plain.tensors[name] = gguf.quants.dequantize(blocks.data, blocks.type)
    spec, weights = opened(quantised.write(tmp_path / "quantised.gguf"))
    _, expected = opened(plain.write(tmp_path / "plain.gguf"))

    for name in names_of(spec, weights):
        for rows in (slice(None), slice(3, 101), slice(150, 10_000), slice(0, 0)):
            assert torch.equal(values(weights.read(name, rows)), expected.read(name)[rows]), (name, rows)
    # Half a K-quant block cannot move without a second copy of its scale.
    assert (weights.read("layers.0.output").column_order is not None) == ((model, kind) == ("hybrid", "Q4_K"))


def test_a_mix_of_types_gives_the_logits_of_its_weights_in_float32(tmp_path, wide):
    quantised, plain = gguf_files.convert(wide["llama"]), gguf_files.convert(wide["llama"])
    kinds = itertools.cycle(["IQ3_S", "IQ2_XS", "MXFP4", "IQ1_S", "IQ3_XXS", "Q4_K"])
    for name in [name for name, tensor in plain.tensors.items() if tensor.ndim == 2]:
        blocks = quantised.tensors[name] = gguf_files.random_blocks(next(kinds), plain.tensors[name].shape)
        plain.tensors[name] = gguf.quants.dequantize(blocks.data, blocks.type)
    files = (*quantised.write(tmp_path / "mixed.gguf"), *plain.write(tmp_path / "plain.gguf"))
    assert row_errors(*(families.served_logits(file, TOKENS) for file in files)).median() < 0.05


def test_a_file_that_shrinks_or_goes_after_it_was_opened_is_named(tmp_path):
    files = gguf_files.convert(gguf_files.original("llama")).write(tmp_path / "model.gguf")
    _, weights = opened(files)
    os.truncate(files[0], read_gguf(files).header.tensors["token_embd.weight"].offset + 1000)
    with pytest.raises(ModelError, match=r"model.gguf is truncated: it ends within token_embd"):
        weights.read("embedding")
    files[0].unlink()
    with pytest.raises(ModelError, match="No such file"):
        weights.read("norm")


def test_a_scale_that_is_not_a_number_is_refused(tmp_path):
    contents = gguf_files.convert(gguf_files.original("llama"))
    blocks = contents.tensors["blk.0.ffn_up.weight"] = gguf_files.random_blocks("Q4_0", (128, 64))
    blocks.data.view(np.float16)[100, 0] = math.nan
    _, weights = opened(contents.write(tmp_path / "model.gguf"))
    with pytest.raises(ModelError, match=r"blk.0.ffn_up.weight has a scale that is not a number"):
        weights.read("layers.0.up")
