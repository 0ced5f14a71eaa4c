"""A tiny checkpoint of each supported family, in the layout that its publisher uses, and a way to run them."""

import contextlib
import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

from specdec_core.loading.load import load_runner
from specdec_core.runner.interface import ForwardInput
from specdec_core.settings import BatchSettings
from specdec_core.weights.safetensors.reader import SafetensorsWeights
from tests import pair, tiny

WINDOW = 16
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA3 = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,  # not the head size, so that a runner which ignores `scaling` fails
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}
LONGROPE = {
    "original_max_position_embeddings": 256,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
}
GEMMA4_MOE = GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}

LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 32}
QWEN3_NEXT = QWEN3_5_MOE | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
}

GPT_OSS = {"head_dim": 16, "sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS |= {"intermediate_size": 64, "max_position_embeddings": 131072, "initializer_range": 0.2}

# name: (model type, config fields)
TEXT_FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
    "phi3": ("phi3", LONGROPE | {"sliding_window": WINDOW}),
    "gpt2": ("gpt2", {"num_key_value_heads": None, "initializer_range": 0.3}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "qwen3_next": ("qwen3_next", QWEN3_NEXT),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "lfm2": ("lfm2", LFM2 | {"tie_word_embeddings": False}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | {"intermediate_size": 32, "num_local_experts": 4}),
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
SIGLIP = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
# name: (model type, the text family inside, config fields)
MULTIMODAL_FAMILIES = {
    "gemma3_multimodal": ("gemma3", "gemma3", {"vision_config": SIGLIP, "tie_word_embeddings": True}),
    "gemma4_multimodal": ("gemma4", "gemma4", {"tie_word_embeddings": True}),
    "qwen3_5_multimodal": ("qwen3_5", "qwen3_5", {"vision_config": QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3_5_moe_multimodal": ("qwen3_5_moe", "qwen3_5_moe", {"vision_config": QWEN_VISION}),
}
FAMILIES = [*TEXT_FAMILIES, *MULTIMODAL_FAMILIES]


def build(family, **overrides):
    if family in MULTIMODAL_FAMILIES:
        model_type, text_family, fields = MULTIMODAL_FAMILIES[family]
        is_tied = fields.get("tie_word_embeddings", False)
        text_config = build(text_family, tie_word_embeddings=is_tied, **overrides).config.to_dict()
        config = transformers.AutoConfig.for_model(model_type, text_config=text_config, initializer_range=0.1, **fields)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    else:
        model_type, fields = TEXT_FAMILIES[family]
        model = tiny.build(model_type, **json.loads(json.dumps(fields | overrides)))  # configs edit what they are given
    # Norms start at one and biases at zero, which would hide a runner that skips them.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    if "gemma3" in family:  # its scaled, tied embedding would otherwise make every token predict itself
        model.get_decoder().norm.weight.data[::2] -= 2
    if family == "gpt_oss":  # so that the biases matter, and some gates pass the clamp
        for layer in model.model.layers:
            layer.mlp.experts.gate_up_proj_bias.data.normal_(0, 3)
            layer.mlp.experts.down_proj_bias.data.normal_()
            layer.mlp.experts.down_proj.data *= 0.1
            layer.self_attn.sinks.data.normal_(1, 2)
    if "gemma4" in family:
        model.get_decoder().norm.weight.data[::2] *= -1
        for index, layer in enumerate(model.get_decoder().layers):
            layer.layer_scalar.fill_(0.8 + 0.1 * index)
            layer.self_attn.q_norm.weight.data *= 0.3  # its attention has no scale, and would magnify rounding
    return model


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="tiny-families-")  # removed when the process ends


@functools.cache
def saved(family):
    """The folder of `build(family)`, made once for all tests. Copy it before you edit it."""
    return tiny.save(build(family), Path(_scratch().name, family))


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def open_folder(folder):
    """Its `Weights`, whose `spec` is the model's."""
    return SafetensorsWeights(sorted(Path(folder).glob("*.safetensors")), read_config(folder))


def served_logits(folder, token_ids):
    runner = load_runner(pair.settings(str(folder), device="cpu"))
    runner.open("only")
    return runner.forward([ForwardInput("only", token_ids, len(token_ids))]).logits


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def add_tensors(folder, tensors):
    path = Path(folder, "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(stored | tensors, path, metadata={"format": "pt"})


def prompt(length, seed=0):
    return [3 + (seed * 53 + index * index * 7 + index * 31) % 250 for index in range(length)]


@contextlib.asynccontextmanager
async def running(target, draft=None, *, prefill_chunk=256, draft_context=None, **settings):
    """A target, linked to a draft that it always waits for, so that a busy machine cannot change what is drafted."""
    async with contextlib.AsyncExitStack() as stack:
        model, batch = pair.settings(target, device="cpu", **settings), BatchSettings(prefill_chunk=prefill_chunk)
        worker = await stack.enter_async_context(pair.target(model, batch))
        if draft:
            model = pair.settings(draft, device="cpu", context_length=draft_context, quantization="none")
            await pair.link(worker, (await stack.enter_async_context(pair.draft(model))).port)
            remote = await worker.call(lambda engine: engine.drafting.drafters["model"])
            draft_by_deadline = remote.draft
            remote.draft = lambda orders, deadline_s: draft_by_deadline(orders, 60.0)
        yield worker


async def ask(worker, prompt_ids, max_tokens, depth=None, drafters=None, **fields):
    request = pair.request(prompt_ids, max_tokens, depth, drafters)
    return await pair.run(worker, dataclasses.replace(request, **fields))
