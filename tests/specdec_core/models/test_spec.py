"""A config.json means to us what it means to transformers. `test_safetensors.py` compares the logits."""

import copy
import math
import random
import subprocess
import sys

import pytest
import torch
import transformers

from specdec_core.errors import ModelError
from specdec_core.models.families import FAMILIES, TEXT_MODEL_TYPES, family_of, spec_of
from specdec_core.models.families.quantisation import scheme_of
from specdec_core.models.layers import Attention
from tests import families, quantised

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
FACTORS = {"short_factor": [1 + i / 37 for i in range(48)], "long_factor": [2.0 + i for i in range(48)]}
LLAMA3 = families.LLAMA3_ROPE | {"original_max_position_embeddings": 8192}
GEMMA3_4B = {"hidden_size": 2560, "sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
# In the spellings that publishers use, with much left to the defaults.
CONFIGS = {
    "Llama 3.1": ("llama", {"rope_theta": 500000.0, "rope_scaling": LLAMA3}),
    "Llama 3.2": ("llama", {"rope_theta": 500000, "head_dim": 64, "rope_scaling": LLAMA3 | {"factor": 32.0}}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3}, "num_key_value_heads": None}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "the new spelling wins": ("llama", {"rope_theta": 5e5, "rope_parameters": {"rope_theta": 1e5}}),
    "Mistral 0.3": ("mistral", {"rope_theta": 1e6, "sliding_window": None, "rope_scaling": None}),
    "Qwen2.5": ("qwen2", {"rope_theta": 1e6, "sliding_window": 131072, "max_window_layers": 1}),
    "Qwen2, sliding": ("qwen2", {"use_sliding_window": True, "max_window_layers": 3}),
    "YaRN": ("qwen3", {"rope_theta": 1e6, "rope_scaling": YARN}),
    "YaRN, its length implied": ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 2.5}}),
    "YaRN, its factor implied": ("qwen3", {"rope_scaling": YARN | {"factor": None}, "max_position_embeddings": 99999}),
    "YaRN, tuned": ("qwen3", {"rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}}),
    "YaRN, mscale": ("qwen3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    "YaRN, its scale given": ("smollm3", {"rope_scaling": YARN | {"attention_factor": 1.25}}),
    "Phi-3, 128k": ("phi3", {"max_position_embeddings": 131072, "rope_scaling": {"type": "su", **FACTORS}}),
    "Phi-4 mini": (
        "phi3",
        {"num_attention_heads": 24, "partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope", **FACTORS}},
    ),
    "Gemma 3, 1B": ("gemma3_text", {"rope_theta": 2e6, "rope_local_base_freq": 2e4, "sliding_window_pattern": 3}),
    "Gemma 3, 4B": ("gemma3", {"text_config": GEMMA3_4B | {"num_hidden_layers": 6}}),
    "Qwen3.5, YaRN": ("qwen3_5_text", {"full_attention_interval": 2, "rope_parameters": YARN | {"rope_theta": 1e7}}),
}


def as_transformers_reads(config):
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def without_weights(text_config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(text_config)


@pytest.mark.parametrize("model_type", [*FAMILIES, *TEXT_MODEL_TYPES, "ministral3"])
def test_the_defaults_are_transformers_own(model_type):
    bare = {"model_type": model_type}
    filled = as_transformers_reads(bare)
    assert spec_of(bare) == spec_of(filled.to_dict()) is not None
    _, ours = family_of(bare)
    length = ours.get("max_position_embeddings", ours.get("n_positions"))
    assert length == filled.get_text_config().max_position_embeddings


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_spelling_gives_transformers_attention(name):
    config = {"model_type": CONFIGS[name][0], "num_hidden_layers": 4, **CONFIGS[name][1]}
    spec, theirs = spec_of(config), as_transformers_reads(config)
    assert spec == spec_of(theirs.to_dict())
    model = without_weights(text_config := theirs.get_text_config())
    sizes = (each.numel() for key, each in model.named_parameters() if not key.endswith(".bias"))
    assert sum(math.prod(shape) for _, shape in spec.shapes()) == sum(sizes)
    rotary = type(model.model.rotary_emb)(text_config)
    for index, (layer, their_layer) in enumerate(zip(spec.layers, model.model.layers, strict=True)):
        ours = layer.mixer
        assert isinstance(ours, Attention) == hasattr(their_layer, "self_attn")
        if isinstance(ours, Attention):
            their_window = getattr(their_layer.self_attn, "sliding_window", getattr(text_config, "sliding_window", 0))
            assert (ours.scale, ours.window) == (their_layer.self_attn.scaling, their_window or 0)
        if isinstance(ours, Attention) and ours.rope:
            prefix = f"{text_config.layer_types[index]}_" if spec.family == "gemma3_text" else ""
            assert ours.rope.scale == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"), rel=1e-12)
            # torch's power function may round the other way, depending on the processor.
            frequencies, expected = torch.tensor(ours.rope.frequencies), getattr(rotary, f"{prefix}inv_freq")
            torch.testing.assert_close(frequencies, expected, rtol=2**-22, atol=0)
            assert (frequencies == expected).float().mean() > 0.9


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("phimoe", {}),
        (None, {}),
        ("llama", {"hidden_act": "relu"}),
        ("llama", {"rope_scaling": {"rope_type": "unheard of"}}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("mistral", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["chunked_attention"]}),
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}),
        ("gpt2", {"activation_function": "gelu"}),
    ],
)
def test_what_a_spec_cannot_say_is_left_to_transformers(model_type, fields):
    assert spec_of({"model_type": model_type, **fields}) is None


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"hidden_size": "4096"}),
        ("llama", {"num_hidden_layers": 10**9}),
        ("llama", {"num_attention_heads": 0}),
        ("llama", {"num_key_value_heads": 5}),
        ("llama", {"rms_norm_eps": float("nan")}),
        ("llama", {"rope_theta": 1}),
        ("llama", {"rope_scaling": [2.0]}),
        ("qwen3", {"layer_types": ["full_attention"]}),
        ("qwen3_moe", {"num_experts_per_tok": 129}),
        ("gemma3", {"text_config": 7}),
        ("gpt2", {"n_head": 7}),
    ],
)
def test_nonsense_is_refused_by_its_name(model_type, fields):
    with pytest.raises(ModelError, match=f"`{next(iter(fields))}` is"):
        spec_of({"model_type": model_type, **fields})


def compressed(layout="pack-quantized", **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 e5m2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        ({"quant_method": "gptq", "bits": 5}, "GPTQ with 5 bits"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the gemv layout"),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="float"), "nvfp4"),
        (compressed("float-quantized", num_bits=4, type="float"), "float with 4 bits"),
        (compressed(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"bits": 4, "model.layers.0.mlp.up_proj": {"bits": 4, "mode": "mxfp4"}}, "MLX's mxfp4"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(stated, name):
    for config in ({"quantization_config": stated}, {"text_config": {"quantization_config": stated}}):
        with pytest.raises(ModelError, match=f"{name}.*, which is not supported"):
            scheme_of(config)


def test_a_scheme_states_the_bits_of_a_weight():
    assert scheme_of({"quantization": {"bits": 6, "group_size": 64}}).bits == 6
    assert scheme_of({"quantization_config": {"quant_method": "fp8"}}).bits == 8
    assert scheme_of({"quantization_config": compressed(num_bits=4, group_size=128)}).bits == 4
    assert scheme_of({"quantization_config": compressed("dense") | {"config_groups": {}}}) is None
    assert scheme_of({"quantization_config": None}) is None


def test_a_config_with_any_value_changed_is_read_or_refused():
    values = [
        None,
        True,
        0,
        1,
        -1,
        3,
        0.5,
        1e-40,
        1e29,
        1e300,
        10**400,
        math.nan,
        "",
        "yarn",
        [],
        [[]],
        [0, 0],
        {"a": 1},
    ]
    configs = [{"model_type": model_type, **family.defaults} for model_type, family in FAMILIES.items()]
    configs += [{"model_type": model_type, **fields} for model_type, fields in CONFIGS.values()]
    for library in quantised.LIBRARIES:
        cases = quantised.metadata(quantised.FOLDER / f"{library}.safetensors", "cases")
        configs += [{"quantization_config": case["config"]} for case in cases.values()]
    rng, num_refused = random.Random(0), 0
    for _ in range(4000):
        config = section = copy.deepcopy(rng.choice(configs))
        while isinstance(section[name := rng.choice(list(section))], dict) and section[name] and rng.random() < 0.9:
            section = section[name]
        section[name] = rng.choice(values)
        try:
            spec_of(config), scheme_of(config)
        except ModelError:
            num_refused += 1
    assert 1000 < num_refused < 3000


def test_a_spec_needs_neither_torch_nor_transformers():
    script = (
        "import sys; from specdec_core.models.families import quantisation, spec_of; "
        "assert spec_of({'model_type': 'llama'}) and not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "config",
    [
        {"draft_vocab_size": 32000, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}},
        {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": [2, 18, 33]},
    ],
    ids=["SpecForge", "speculators"],
)
def test_each_eagle_layout_counts_layers_in_its_own_way(config):
    assert spec_of(config).drafts_as.tapped_layers == (2, 18, 33)
