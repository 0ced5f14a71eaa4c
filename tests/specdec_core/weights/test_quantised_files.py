"""Each quantised format, read as our two forms, is to the bit what its own library makes of it."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from specdec_core.backends.cpu.linear import NativeLinear
from specdec_core.errors import ModelError
from specdec_core.weights.checks import check_tensors
from specdec_core.weights.matrices import Fp8Matrix, IntegerMatrix
from specdec_core.weights.safetensors.reader import SafetensorsWeights
from tests import families, quantised, tiny
from tests.reference import Reference

CASES = {
    f"{library}: {name}": case | {"path": path}
    for library in quantised.LIBRARIES
    for path in [quantised.FOLDER / f"{library}.safetensors"]
    for name, case in quantised.metadata(path, "cases").items()
}


def reader(case, path=None):
    """The function that reads rows of the case's matrix."""
    rows, columns = case["shape"]
    sizes = {"hidden_size": rows, "intermediate_size": columns, "head_dim": 2, "num_hidden_layers": case["layer"] + 1}
    config = {"model_type": "llama", "quantization_config": case["config"], **sizes}
    weights = SafetensorsWeights([path or case["path"]], config)
    return lambda rows=slice(None): weights.read(f"layers.{case['layer']}.down", rows)


def tensors_of(case):
    prefix = f"layers.{case['layer']}.mlp.down_proj."
    stored = safetensors.torch.load(case["path"].read_bytes())
    return {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}


def reader_with(case, tensors, folder):
    named = {f"layers.{case['layer']}.mlp.down_proj.{part}": tensor.contiguous() for part, tensor in tensors.items()}
    safetensors.torch.save_file(named, folder / "model.safetensors")
    return reader(case, folder / "model.safetensors")


def form(matrix):
    if isinstance(matrix, Fp8Matrix):
        return matrix.block_size, matrix.scales.dtype, matrix.scales.shape[1]
    levels = [each and (each.blocks.dtype, each.blocks.shape[1]) for each in (matrix.scales, matrix.offsets)]
    return matrix.bits, matrix.block_size, matrix.zero, matrix.column_order is None, *levels


def assert_keeps_the_contract(matrix):
    assert matrix.dequantise().isfinite().all()
    if isinstance(matrix, IntegerMatrix):
        assert matrix.codes.dtype == torch.uint8 and int(matrix.codes.max()) < 2**matrix.bits
        assert matrix.block_size == matrix.group_size and (matrix.block_size == 16 or matrix.block_size % 32 == 0)
    blocks = matrix.scales.blocks if isinstance(matrix, IntegerMatrix) else matrix.scales
    assert blocks.shape == (matrix.shape[0], -(-matrix.shape[1] // matrix.block_size))


@pytest.mark.parametrize("name", CASES)
def test_a_matrix_and_its_slices_equal_the_librarys(name):
    read = reader(CASES[name])
    whole = read()
    assert quantised.digest(whole.dequantise()) == CASES[name]["digest"]
    assert_keeps_the_contract(whole)
    for rows in (slice(0, 1), slice(5, 19), slice(31, 43), slice(35, None), slice(7, 7)):
        assert read(rows).dequantise().equal(whole.dequantise()[rows]), rows
        assert form(read(rows)) == form(whole)


@pytest.mark.parametrize(
    ("name", "zero"),
    [
        ("gptq: symmetric", 8),
        ("gptq: symmetric, 3 bits", 4),
        ("awq: symmetric", 8),
        ("compressed_tensors: packed, 4 bits", 8),
        ("compressed_tensors: int8", 128),
    ],
)
def test_a_symmetric_matrix_takes_no_more_memory_than_it_must(name, zero):
    matrix = reader(CASES[name])()
    assert (matrix.zero, matrix.offsets, matrix.column_order) == (zero, None, None)
    assert matrix.scales.blocks.dtype == torch.float16


def test_one_scale_that_float16_cannot_hold_widens_those_of_every_slice(tmp_path):
    case = CASES["compressed_tensors: packed, 4 bits"]
    tensors = tensors_of(case)
    tensors["weight_scale"][-1, -1] = 1e-9
    read = reader_with(case, tensors, tmp_path)
    assert read(slice(0, 4)).scales.blocks.dtype == torch.float32
    assert read().scales.blocks.equal(tensors["weight_scale"].float())


@pytest.mark.parametrize("family", quantised.MLX_MODELS)
def test_an_mlx_model_gives_mlxs_logits(family):
    path = quantised.FOLDER / f"mlx-{family}.safetensors"
    weights = SafetensorsWeights([path], quantised.metadata(path, "config"))
    check_tensors(weights, weights.spec.shapes())
    logits = Reference(weights.spec, weights).logits(quantised.MLX_TOKENS)[-1]
    torch.testing.assert_close(logits, torch.tensor(quantised.metadata(path, "logits")), atol=1e-4, rtol=1e-4)
    stored = [weights.read(name) for name, shape in weights.spec.shapes() if len(shape) == 2]
    assert {each.bits for each in stored if isinstance(each, IntegerMatrix)} >= {4}
    assert isinstance(weights.read("embedding"), IntegerMatrix)


@pytest.mark.parametrize("family", quantised.MLX_MODELS)
def test_an_mlx_folder_is_served(tmp_path, family):
    """The kernels round activations to 8 bits, so the logits are near MLX's and not equal."""
    path = shutil.copy(quantised.FOLDER / f"mlx-{family}.safetensors", tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(quantised.metadata(path, "config")))
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    expected = torch.tensor(quantised.metadata(path, "logits"))
    assert (families.served_logits(tmp_path, quantised.MLX_TOKENS)[-1] - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", CASES)
def test_the_native_kernels_take_every_format(name):
    matrix = reader(CASES[name])()
    inputs = torch.randn(3, matrix.shape[1], generator=torch.Generator().manual_seed(0))
    expected = inputs @ matrix.dequantise().T
    assert (NativeLinear(matrix, None)(inputs) - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize(
    ("family", "block", "is_stacked"),
    [("qwen3_5_moe", (16, 32), False), ("qwen3_5_moe", (16, 32), True), ("phi3", None, False)],
)
def test_a_model_in_transformers_fp8_equals_its_dequantisation(tmp_path, family, block, is_stacked):
    """Fused, interleaved and stacked matrices are cut across their blocks. The small ones stay in 16 bits."""
    families.build(family).bfloat16().save_pretrained(tmp_path, save_original_format=not is_stacked)
    scheme = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantiser, packed, widened = SimpleNamespace(quantization_config=scheme), {}, {}
    for name, tensor in safetensors.torch.load_file(tmp_path / "model.safetensors").items():
        parts = Fp8Quantize(quantiser).convert({name: tensor}) if "_proj" in name else {name: tensor}
        packed |= parts
        widened[name] = Fp8Dequantize(quantiser)._dequantize_one(*parts.values()) if len(parts) == 2 else tensor
    safetensors.torch.save_file(packed, tmp_path / "packed")
    safetensors.torch.save_file(widened, tmp_path / "widened")
    config = families.read_config(tmp_path)
    ours = SafetensorsWeights(
        [tmp_path / "packed"], config | {"quantization_config": json.loads(scheme.to_json_string(False))}
    )
    theirs = SafetensorsWeights([tmp_path / "widened"], config)
    for name, _ in ours.spec.shapes():
        stored = ours.read(name, rows := slice(3, 70))
        assert (stored.dequantise() if isinstance(stored, Fp8Matrix) else stored).equal(theirs.read(name, rows)), name
        if name.endswith(("query", "down")):
            assert isinstance(stored, Fp8Matrix)
    assert ours.read("embedding").dtype == torch.bfloat16


def test_a_last_block_of_fp8_may_be_short_on_both_sides(tmp_path):
    values, scales = torch.randn(20, 40).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    case = {"layer": 0, "shape": [20, 40], "config": {"quant_method": "fp8", "weight_block_size": [16, 32]}}
    read = reader_with(case, {"weight": values, "weight_scale_inv": scales}, tmp_path)
    assert read().dequantise().equal(values.float() * torch.kron(scales, torch.ones(16, 32))[:20, :40])


@pytest.mark.parametrize(
    ("name", "part", "damage", "message"),
    [
        ("gptq: symmetric", "qzeros", None, r"lacks .* layers\.\d+\.mlp\.down_proj\.qzeros"),
        ("gptq: symmetric", "qweight", lambda t: t[:-1], "does not hold 64 packed inputs"),
        ("gptq: symmetric", "scales", lambda t: t / 0, "scales is damaged: it holds numbers that are not finite"),
        ("gptq: symmetric", "g_idx", lambda t: t + 10**6, "g_idx is damaged"),
        ("awq: symmetric", "qweight", lambda t: t.float(), "qweight has the type F32"),
        ("mlx: 4 bits, groups of 32", "biases", lambda t: t[:, :1], r"biases has the shape \[32, 1\]"),
        ("compressed_tensors: int8", "weight_scale", lambda t: t.repeat(1, 8), "groups of 8"),
        ("compressed_tensors: int8", "weight_scale", lambda t: t.repeat(1, 7), "does not divide 64"),
        ("compressed_tensors: int8", "weight_scale", lambda t: t + 3e38, "absurdly large"),
        ("compressed_tensors: FP8 by row", "weight", lambda t: (t.float() * torch.nan).to(t.dtype), "not finite"),
        ("compressed_tensors: FP8 by row", "weight", lambda t: t.to(torch.float8_e5m2), "has the type F8_E5M2"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, name, part, damage, message):
    tensors = tensors_of(CASES[name])
    original = tensors.pop(part)
    with pytest.raises(ModelError, match=message):
        reader_with(CASES[name], tensors | ({part: damage(original)} if damage else {}), tmp_path)()


def test_quantised_tensors_need_a_config_that_says_so():
    with pytest.raises(ModelError, match="has no `quantization_config`"):
        reader(CASES["gptq: symmetric"] | {"config": None})()


def test_tensors_of_any_type_shape_and_content_are_read_or_refused(tmp_path):
    rng, outcomes = random.Random(0), []
    torch.manual_seed(0)
    dtypes = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float8_e4m3fn]
    originals = {name: tensors_of(case) for name, case in CASES.items()}
    for _ in range(600):
        name = rng.choice(list(CASES))
        tensors = dict(originals[name])
        part = rng.choice([*tensors, *tensors, "weight", "weight_zero_point", "weight_g_idx"])
        like = tensors.get(part, torch.zeros(32))
        sizes = [0, 1, 2, 3, 4, 32, 64, *like.shape]
        shape = rng.choice([like.shape, like.shape[::-1], rng.choices(sizes, k=rng.randrange(4))])
        dtype = rng.choice([like.dtype, rng.choice(dtypes)])
        noise = torch.randint(256, (torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8)
        tensors[part] = noise.view(dtype).view(shape)
        case = CASES[name] | {"config": rng.choice([CASES[name]] * 5 + [rng.choice(list(CASES.values()))])["config"]}
        try:
            matrix = reader_with(case, tensors, tmp_path)()
        except ModelError:
            outcomes.append("refused")
            continue
        outcomes.append("read")
        assert list(matrix.shape) == case["shape"]
        if not isinstance(matrix, torch.Tensor):
            assert_keeps_the_contract(matrix)
    assert min(outcomes.count("read"), outcomes.count("refused")) > 50


def test_a_header_with_any_byte_changed_is_read_or_refused(tmp_path):
    rng, case, num_refused = random.Random(0), CASES["gptq: activation order"], 0
    reader_with(case, tensors_of(case), tmp_path)
    original = (path := tmp_path / "model.safetensors").read_bytes()
    for _ in range(400):
        data = bytearray(original)
        data[rng.randrange(8 + int.from_bytes(data[:8], "little"))] = rng.choice(b'0123456789-,"[]\xff\x00')
        path.write_bytes(data)
        try:
            assert_keeps_the_contract(reader(case, path)())
        except ModelError:
            num_refused += 1
    assert num_refused > 300
