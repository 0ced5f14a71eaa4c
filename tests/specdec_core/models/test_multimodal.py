"""The text model of a multimodal checkpoint gives the logits that transformers gives for text alone."""

import huggingface_hub
import pytest
import torch
import transformers

from specdec_core.models.checkpoint import fetch
from specdec_core.settings import ModelSettings
from tests import families, tiny

TOKENS = families.prompt(families.WINDOW + 8)
SIZES = {key: value for key, value in tiny.SIZES.items() if "token_id" not in key}
QWEN_VISION = families.QWEN_VISION | {"embed_dim": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}, "head_dim": 16}
GEMMA4_12B = {key: value for key, value in families.GEMMA4.items() if "per_layer" not in key}
PIXTRAL = families.SIGLIP | {"head_dim": 8}
MINISTRAL3 = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 32}
MINISTRAL3 |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}

# name: (the checkpoint's model type, its text model's, that one's fields, the vision tower's)
CHECKPOINTS = {
    "SmolVLM": ("idefics3", "llama", {"pad_token_id": 0}, families.SIGLIP),
    "LLaVA": ("llava", "qwen2", {}, families.SIGLIP),
    "Mistral Small 3": ("mistral3", "mistral", {}, PIXTRAL),
    "Ministral 3": ("mistral3", "ministral3", {"rope_parameters": MINISTRAL3, "head_dim": 16}, PIXTRAL),
    "Qwen2-VL": ("qwen2_vl", "qwen2_vl_text", MROPE, QWEN_VISION),
    "Qwen2.5-VL": ("qwen2_5_vl", "qwen2_5_vl_text", MROPE, QWEN_VISION),
    "Qwen3-VL": ("qwen3_vl", "qwen3_vl_text", MROPE, QWEN_VISION),
    "LFM2-VL": ("lfm2_vl", "lfm2", families.LFM2, families.SIGLIP),
    "Gemma 4 12B": ("gemma4_unified", "gemma4_unified_text", GEMMA4_12B | {"attention_k_eq_v": True}, None),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
@torch.no_grad()
def test_a_text_model_gives_transformers_logits(tmp_path, name):
    model_type, text_type, fields, vision = CHECKPOINTS[name]
    text_config = SIZES | fields | {"model_type": text_type}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=vision and dict(vision)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    folder = tiny.save(model, tmp_path)
    expected = model(input_ids=torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(families.served_logits(folder, TOKENS), expected, atol=3e-4, rtol=1e-4)
    assert fetch(ModelSettings(model=folder)).context_length == (32 if name == "Ministral 3" else 1024)


@pytest.mark.slow
@torch.no_grad()
def test_smolvlms_text_model_gives_transformers_logits_on_its_real_weights():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not in the cache: python scripts/download_models.py {name}")
    checkpoint = fetch(ModelSettings(model=name))
    token_ids = checkpoint.tokenizer.encode(
        "<|im_start|>User: What is the capital of France?<end_of_utterance>\nAssistant:"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint.path, dtype=torch.float32).eval()
    expected = model(input_ids=torch.tensor([token_ids])).logits[0]
    torch.testing.assert_close(families.served_logits(checkpoint.path, token_ids), expected, atol=2e-3, rtol=0)
