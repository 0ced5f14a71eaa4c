"""Each family's spec and tensors, computed plainly, give transformers' logits, however they are stored."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specdec_core.errors import ModelError
from specdec_core.loading.selftest import row_errors
from specdec_core.models.checkpoint import fetch
from specdec_core.models.families.quantisation import scheme_of
from specdec_core.settings import ModelSettings
from specdec_core.weights.checks import check_tensors
from specdec_core.weights.safetensors.reader import SafetensorsWeights
from tests import families, heads, tiny
from tests.reference import Reference, mtp_shapes

TOKENS = families.prompt(families.WINDOW + 8)


def opened(folder):
    weights = families.open_folder(folder)
    check_tensors(weights, weights.spec.shapes())
    weights.refuse_unused()
    return weights


@torch.no_grad()
def assert_equals_transformers(folder):
    weights = opened(folder)
    expected = tiny.reference_model(str(folder))(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(Reference(weights.spec, weights).logits(TOKENS), expected, atol=1e-4, rtol=1e-4)


def edited(family, folder, edit):
    """A copy of the family's checkpoint, whose tensors `edit` has changed in place."""
    shutil.copytree(families.saved(family), folder, dirs_exist_ok=True)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_gives_transformers_logits(family):
    assert_equals_transformers(families.saved(family))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0], "attention_bias": True}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 4}),
        ("qwen3_5", {"attention_bias": True}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 4}),
        ("phi3", {"partial_rotary_factor": 0.5, "rope_parameters": None}),
        ("gpt2", {"n_inner": 48, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    ],
)
def test_a_variant_gives_transformers_logits(tmp_path, family, fields):
    assert_equals_transformers(tiny.save(families.build(family, **fields), tmp_path))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_multimodal", "granitemoe"])
def test_experts_may_be_stacked_as_transformers_holds_them(tmp_path, family):
    families.build(family).save_pretrained(tmp_path, save_original_format=False, max_shard_size="200KB")
    assert "experts.gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "fused_experts"), [("qwen3_5", False), ("qwen3_5_moe", False), ("qwen3_5_moe", True)]
)
@torch.no_grad()
def test_an_mtp_layer_gives_the_reference_heads_logits(tmp_path, family, fused_experts):
    model, head = heads.build(family)
    weights = opened(heads.save(model, head, tmp_path, fused_experts=fused_experts))
    check_tensors(weights, mtp_shapes(weights.spec))
    ours = Reference(weights.spec, weights)
    logits = ours.head(ours.mtp_hidden(TOKENS[1:], ours.hidden(TOKENS[:-1])))
    torch.testing.assert_close(logits[-1:], heads.reference_logits(model, head, TOKENS), atol=1e-4, rtol=1e-4)


def test_a_fine_tune_that_dropped_its_mtp_layer_opens(tmp_path):
    families.edit_json(edited("qwen3_5", tmp_path, lambda tensors: None) / "config.json", mtp_num_hidden_layers=1)
    weights = opened(tmp_path)
    assert weights.spec.mtp_layers
    assert "mtp.0.join" not in weights


@pytest.mark.parametrize("family", ["phi3", "gpt2", "qwen3_5_moe", "granitemoe"])
def test_any_slice_is_those_rows_of_the_whole(family):
    weights = opened(families.saved(family))
    for name, shape in weights.spec.shapes():
        whole = weights.read(name)
        assert whole.shape == shape
        for rows in (slice(1, 3), slice(20, 75), slice(32, None), slice(5, 5)):
            assert weights.read(name, rows).equal(whole[rows]), (name, rows)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counts of what a process reads and maps")
def test_a_slice_costs_its_rows_and_nothing_stays_mapped():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    weights = opened(families.saved("gpt2"))
    weights.read("embedding", slice(0, 1))
    before = bytes_read()
    rows = weights.read("embedding", slice(100, 164))
    assert bytes_read() - before < 2 * rows.nbytes < weights.read("embedding").nbytes
    tiny.reference_model.cache_clear()
    mapped = Path("/proc/self/maps").read_text().count(families.saved("gpt2"))
    kept = [weights.read(name) for name, _ in weights.spec.shapes()]
    assert kept and Path("/proc/self/maps").read_text().count(families.saved("gpt2")) <= mapped


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nothing_is_rounded_or_widened(tmp_path, dtype):
    weights = opened(tiny.save(families.build("gemma3").to(dtype), tmp_path))
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert weights.read("layers.1.up").dtype == dtype
    assert weights.read("layers.1.up").equal(stored["model.layers.1.mlp.up_proj.weight"])
    assert weights.read("norm").equal(1 + stored["model.norm.weight"].float())


@pytest.mark.parametrize("head", ["alone", "the same", "different"])
def test_a_tied_model_may_store_a_head(tmp_path, head):
    def edit(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if head == "alone":
            del tensors["model.embed_tokens.weight"]
        if head == "different":
            tensors["lm_head.weight"][-1] += 1

    assert_equals_transformers(edited("qwen3", tmp_path, edit))
    assert ("head" in opened(tmp_path)) == (head == "different")
    weights = opened(tmp_path)
    expected = Reference(weights.spec, weights).logits(TOKENS)
    torch.testing.assert_close(families.served_logits(tmp_path, TOKENS), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight_scale", (128, 1)),
        ("llama", "model.layers.0.self_attn.q_proj.bias", (64,)),
        ("llama", "model.layers.0.self_attn.q_norm.weight", (16,)),
        ("llama", "lm_head.weight_scale", (1,)),
        ("qwen3_moe", "model.layers.0.mlp.experts.3.up_proj.lora_A.weight", (4, 64)),
        ("qwen3_5_multimodal", "model.language_model.layers.2.self_attn.sinks", (4,)),
    ],
)
def test_a_tensor_that_nothing_uses_in_a_layer_that_runs_stops_the_load(tmp_path, family, name, shape):
    edited(family, tmp_path, lambda tensors: tensors.update({name: torch.ones(shape)}))
    with pytest.raises(ModelError, match=f"has the tensor {name}, which its config does not call for"):
        families.served_logits(tmp_path, TOKENS)


def test_tensors_that_change_nothing_are_ignored(tmp_path):
    inert = {
        "model.layers.0.self_attn.q_proj.bias": torch.zeros(64),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.0.self_attn.k_scale": torch.ones(()),
        "model.layers.2.mlp.up_proj.weight": torch.ones(128, 64),
        "value_head.weight": torch.ones(1, 64),
    }
    assert_equals_transformers(edited("llama", tmp_path, lambda tensors: tensors.update(inert)))


def test_only_the_given_files_are_read_and_the_last_one_decides(tmp_path):
    folder = edited("llama", tmp_path, lambda tensors: None)
    safetensors.torch.save_file({"model.norm.weight": torch.zeros(64)}, folder / "other.safetensors")
    files, config = [folder / "model.safetensors", folder / "other.safetensors"], families.read_config(folder)
    assert SafetensorsWeights(files[:1], config).read("norm").any()
    assert not SafetensorsWeights(files, config).read("norm").any()


@pytest.mark.parametrize(
    ("family", "name", "tensor", "message"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", None, r"lacks some of its weights, such as layers\.1\.up"),
        ("llama", "lm_head.weight", None, "such as head"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias", None, r"such as layers\.0\.self_attn\.k_proj\.bias"),
        ("llama", "model.norm.weight", torch.ones(65), r"model\.norm\.weight has the shape \[65\].* \[64\]"),
        ("llama", "model.norm.weight", torch.ones(64, dtype=torch.int16), "has the type I16"),
        ("phi3", "model.layers.0.self_attn.qkv_proj.weight", torch.ones(192, 64), r"\[192, 64\].* \[128, 64\]"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight", torch.ones(3, 64, 64), "4 experts"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named_at_open(tmp_path, family, name, tensor, message):
    edited(family, tmp_path, lambda tensors: tensors.pop(name) if tensor is None else tensors.update({name: tensor}))
    with pytest.raises(ModelError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize("field", ["vocab_size", "num_experts", "moe_intermediate_size"])
def test_an_absurd_size_fails_before_memory_is_taken(field):
    folder = Path(families.saved("qwen3_5_moe"))
    weights = SafetensorsWeights([folder / "model.safetensors"], families.read_config(folder) | {field: 2 * 10**9})
    with pytest.raises(ModelError, match="2000000000"):
        check_tensors(weights, weights.spec.shapes())


def test_a_file_that_is_cut_short_is_named_at_open_and_when_read(tmp_path):
    weights = opened(edited("gpt2", tmp_path, lambda tensors: None))
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    for action in (lambda: opened(tmp_path), lambda: weights.read("norm"), lambda: weights.read("layers.1.up")):
        with pytest.raises(ModelError, match=r"model\.safetensors is damaged or cut short"):
            action()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct", "openai-community/gpt2"]
)
def test_a_published_checkpoint_has_just_the_tensors_of_its_spec(name):
    if "granite" in name:
        fetch(ModelSettings(model=name))
    config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str) or not any(Path(config).parent.glob("*.safetensors")):
        pytest.skip(f"{name} is not in the cache, and is too large to download for its headers")
    weights = opened(Path(config).parent)
    names = [each for name, _ in weights.spec.shapes() for each in (name, f"{name}.bias") if each in weights]
    stored = 0
    for path in Path(config).parent.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            keys = [key for key in list(file.keys()) if not key.endswith(".attn.bias")]  # GPT-2's causal mask
            stored += sum(torch.Size(file.get_slice(key).get_shape()).numel() for key in keys)
    assert sum(torch.Size(weights.shape(each)).numel() for each in names) == stored


def test_gemma4s_experts_may_be_stacked_as_mlx_holds_them(tmp_path):
    def edit(tensors):
        for layer in ("model.layers.0.experts.", "model.layers.1.experts."):
            parts = (*tensors.pop(f"{layer}gate_up_proj").chunk(2, 1), tensors.pop(f"{layer}down_proj"))
            for name, part in zip(("gate", "up", "down"), parts, strict=True):
                tensors[f"{layer}switch_glu.{name}_proj.weight"] = part.contiguous()

    expected = families.served_logits(families.saved("gemma4_moe"), TOKENS)
    assert torch.equal(families.served_logits(edited("gemma4_moe", tmp_path, edit), TOKENS), expected)


@pytest.mark.parametrize(
    ("file", "stated"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}),
        ("config.json", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}),
    ],
)
def test_modelopts_fp8_is_read_from_either_file(tmp_path, file, stated):
    name = "model.layers.0.mlp.up_proj."
    codes = torch.randn(128, 64).to(torch.float8_e4m3fn)
    scales = {f"{name}weight_scale": torch.tensor(0.125), f"{name}input_scale": torch.tensor(3.0)}
    folder = edited("llama", tmp_path / "fp8", lambda tensors: tensors.update({f"{name}weight": codes} | scales))
    (folder / file).write_text(json.dumps(stated | (families.read_config(folder) if file == "config.json" else {})))
    plain = edited("llama", tmp_path / "plain", lambda tensors: tensors.update({f"{name}weight": codes.float() / 8}))
    logits, expected = (families.served_logits(each, TOKENS) for each in (folder, plain))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_gptq_may_be_stated_in_its_own_file_alone(tmp_path):
    folder = edited("llama", tmp_path, lambda tensors: None)
    (folder / "quantize_config.json").write_text('{"bits": 8, "group_size": 32, "desc_act": false, "sym": true}')
    scheme = scheme_of(fetch(ModelSettings(model=str(folder))).raw_config)
    assert (scheme.method, scheme.bits, scheme.group_sizes, scheme.zero_shift) == ("gptq", 8, (32,), 1)


def test_gpt_oss_experts_in_mxfp4_are_what_transformers_makes_of_them(tmp_path):
    generator, plain = torch.Generator().manual_seed(0), {}

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, num_inputs, num_outputs = tensors.pop(name).shape
            grid = (count, num_outputs, num_inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 123, grid, generator=generator, dtype=torch.uint8)
            plain[name] = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"]).float()

    folder = edited("gpt_oss", tmp_path / "mxfp4", quantise)
    families.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    ours, expected = (
        opened(folder),
        opened(edited("gpt_oss", tmp_path / "plain", lambda tensors: tensors.update(plain))),
    )
    for name in (f"layers.1.experts.{index}.{part}" for index in (0, 3) for part in ("gate", "up", "down")):
        assert torch.equal(ours.read(name, slice(3, 41)).dequantise(), expected.read(name)[3:41])
    errors = row_errors(*(families.served_logits(each, TOKENS) for each in (folder, tmp_path / "plain")))
    assert errors.median() < 0.02, errors  # inputs are rounded to 8 bits, which sends a few tokens to other experts
