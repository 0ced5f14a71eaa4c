"""What GGUF calls each family, and its metadata as transformers' config would state it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from specdec_core.errors import ModelError
from specdec_core.models.gguf.header import Header
from specdec_core.models.gguf.metadata import Metadata, Strings
from specdec_core.models.layers.base import GgufConvention

Fields = dict[str, Any]

MAX_HEAD_DIM = MAX_EXPERTS = MAX_LAYERS = 1 << 12
MAX_CONTEXT = 1 << 31
GEMMA3_27B_LAYERS = 62

# By `general.type`, or for older files the architecture.
NOT_MODELS = {
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "mmproj": "a multimodal projector",
    "clip": "a multimodal projector",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    own_fields: Callable[[Metadata, Fields], Fields] = lambda metadata, config: {}  # given the common ones
    convention: GgufConvention = field(default_factory=GgufConvention)
    tensor_names: Mapping[str, str] = field(default_factory=dict)  # the file's, by the usual GGUF name
    finish: Callable[[Header, Fields], Fields] = lambda header, config: {}  # more of them, given the tensors too
    is_head: bool = False


def _gpt2(metadata: Metadata, config: Fields) -> Fields:
    return {
        "n_embd": config["hidden_size"],
        "n_inner": config["intermediate_size"],
        "n_head": config["num_attention_heads"],
        "n_layer": config["num_hidden_layers"],
        "n_positions": config["max_position_embeddings"],
        "layer_norm_epsilon": metadata.factor("{arch}.attention.layer_norm_epsilon"),
    }


def _phi3(metadata: Metadata, config: Fields) -> Fields:
    return {
        "sliding_window": _window(metadata),
        "original_max_position_embeddings": _original_context(metadata, config),
    }


def _smollm3(metadata: Metadata, config: Fields) -> Fields:
    has_rope = _pattern(metadata, "{arch}.attention.rope_pattern", period=4)
    return {"no_rope_layers": list(map(int, has_rope))}


def _gemma(metadata: Metadata, config: Fields) -> Fields:
    local_rope = {"rope_type": "default", "rope_theta": metadata.factor("{arch}.rope.freq_base_swa", 1e4)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local_rope}
    return _sliding(metadata, period=6) | {"rope_parameters": ropes}


def _gemma3(metadata: Metadata, config: Fields) -> Fields:
    # The file does not hold the scale of attention. Like llama.cpp, know the one model that differs by its depth.
    is_27b = config["num_hidden_layers"] == GEMMA3_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    fields = _gemma(metadata, config) | {"query_pre_attn_scalar": scalar}
    if not fields["sliding_window"]:
        fields["layer_types"] = ["full_attention"] * len(fields["layer_types"])
    return fields


def _gemma4(metadata: Metadata, config: Fields) -> Fields:
    fields = _gemma(metadata, config)
    head_dims = config["head_dim"], metadata.size("{arch}.attention.key_length_swa", most=MAX_HEAD_DIM)
    metadata.size("{arch}.rope.dimension_count_swa", head_dims[1], least=head_dims[1], most=head_dims[1])
    kv_heads = _by_layer(metadata, "{arch}.attention.head_count_kv", config["num_attention_heads"])
    fields |= {
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind == "sliding_attention"], "num_key_value_heads": count}
            for index, (kind, count) in enumerate(zip(fields["layer_types"], kv_heads, strict=True))
        },
        "num_kv_shared_layers": metadata.size("{arch}.attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": len(set(_by_layer(metadata, "{arch}.feed_forward_length", 0))) > 1,
        "hidden_size_per_layer_input": metadata.size("{arch}.embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": metadata.get("{arch}.final_logit_softcapping", float, 0.0),
    }
    if metadata.get("{arch}.expert_count", int, 0):
        fields |= _qwen3_moe(metadata, config) | {"enable_moe_block": True}
        fields["top_k_experts"] = fields["num_experts_per_tok"]
    return fields


def _finish_gemma4(header: Header, config: Fields) -> Fields:
    full = f"blk.{[*config['layer_types'][:-1], 'full_attention'].index('full_attention')}"
    return {"attention_k_eq_v": not any(f"{full}.attn_{name}.weight" in header.tensors for name in ("v", "qkv"))}


def _finish_assistant(header: Header, config: Fields) -> Fields:
    size = header.metadata.size("{arch}.embedding_length_out")
    return {"model_type": "gemma4_assistant", "text_config": config, "backbone_hidden_size": size}


def _draft_vocabulary(header: Header, config: Fields) -> Fields:
    head = header.tensors.get("output.weight")
    return {"draft_vocab_size": head.shape[0] if head else config["vocab_size"], "d2t_holds_ids": True}


def _eagle3(metadata: Metadata, config: Fields) -> Fields:
    return {
        "eagle_aux_hidden_state_layer_ids": metadata.get("{arch}.target_layers", np.ndarray).tolist(),
        "target_hidden_size": metadata.size("{arch}.target_hidden_size"),
        "norm_before_residual": metadata.get("{arch}.norm_before_residual", bool, False),
        "norm_before_fc": metadata.get("{arch}.norm_before_fc", bool, False),
    }


def _dflash(metadata: Metadata, config: Fields) -> Fields:
    metadata.get("{arch}.embedding_scale", float, 1.0)  # the target's embedding brings its own
    dflash2 = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    return {
        **_sliding(metadata, period=1),
        **{name: metadata.size("{arch}." + name, 0, least=0) for name in dflash2},
        "output_multiplier": metadata.factor("{arch}.logit_scale", 1.0),
        "final_logit_softcapping": metadata.get("{arch}.final_logit_softcapping", float, 0.0),
        "aux_hidden_state_layer_ids": metadata.get("{arch}.target_layers", np.ndarray).tolist(),
        "block_size": metadata.size("{arch}.block_size", 16),
        "mask_token_id": metadata.get("tokenizer.ggml.mask_token_id", int),
        "causal": metadata.get("{arch}.attention.causal", bool) if "{arch}.attention.causal" in metadata else None,
    }


def _granite(metadata: Metadata, config: Fields) -> Fields:
    return {
        "attention_multiplier": metadata.factor("{arch}.attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": metadata.factor("{arch}.embedding_scale", 1.0),
        "residual_multiplier": metadata.factor("{arch}.residual_scale", 1.0),
        "logits_scaling": metadata.factor("{arch}.logit_scale", 1.0),
    }


def _granite_moe(metadata: Metadata, config: Fields) -> Fields:
    return _granite(metadata, config) | _routing(metadata, "num_local_experts")


def _qwen3_moe(metadata: Metadata, config: Fields) -> Fields:
    size = metadata.size("{arch}.expert_feed_forward_length")
    return _routing(metadata, "num_experts") | {"moe_intermediate_size": size, "norm_topk_prob": True}


def _qwen3_5(metadata: Metadata, config: Fields) -> Fields:
    period = metadata.size("{arch}.full_attention_interval", 4)
    is_recurrent = _pattern(metadata, "{arch}.attention.recurrent_layers", period)[: config["num_hidden_layers"]]
    num_key_heads, num_value_heads = metadata.size("{arch}.ssm.group_count"), metadata.size("{arch}.ssm.time_step_rank")
    if num_value_heads % num_key_heads:
        raise metadata.invalid("{arch}.ssm.group_count", f"{num_key_heads}, for {num_value_heads} value heads")
    return {
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in is_recurrent],
        "linear_conv_kernel_dim": metadata.size("{arch}.ssm.conv_kernel"),
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_value_heads,
        "linear_key_head_dim": metadata.size("{arch}.ssm.state_size"),
        "linear_value_head_dim": metadata.size("{arch}.ssm.inner_size") // num_value_heads,
    }


def _qwen3_5_moe(metadata: Metadata, config: Fields) -> Fields:
    shared = {"shared_expert_intermediate_size": metadata.size("{arch}.expert_shared_feed_forward_length")}
    return _qwen3_5(metadata, config) | _qwen3_moe(metadata, config) | shared


def _gpt_oss(metadata: Metadata, config: Fields) -> Fields:
    truncate = metadata.get("{arch}.rope.scaling.yarn_truncate", bool, False)  # older files leave it out
    fields = _routing(metadata, "num_local_experts") | _sliding(metadata, period=2)
    return fields | {
        "intermediate_size": metadata.size("{arch}.expert_feed_forward_length", config["intermediate_size"]),
        "rope_parameters": config["rope_parameters"] | {"truncate": truncate},
    }


def _lfm2(metadata: Metadata, config: Fields) -> Fields:
    kv_heads = _by_layer(metadata, "{arch}.attention.head_count_kv", config["num_attention_heads"])
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": metadata.size("{arch}.shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


POST_ATTENTION_NORM = {"ffn_norm.weight": "post_attention_norm.weight"}
QWEN3_NEXT_NAMES = POST_ATTENTION_NORM | dict.fromkeys(["ssm_beta.weight", "ssm_alpha.weight"], "ssm_ba.weight")
PAIRED_ROPE = GgufConvention(pairs_rope_channels=True)

# By `general.architecture`. Mistral is written as llama.
ARCHITECTURES = {
    "dflash": Architecture("dflash", _dflash, finish=_draft_vocabulary, is_head=True),
    "eagle3": Architecture("eagle3", _eagle3, PAIRED_ROPE, finish=_draft_vocabulary, is_head=True),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "gemma4": Architecture("gemma4_text", _gemma4, finish=_finish_gemma4),
    "gemma4-assistant": Architecture("gemma4_text", _gemma4, finish=_finish_assistant, is_head=True),
    "gpt2": Architecture("gpt2", _gpt2),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, tensor_names=POST_ATTENTION_NORM),
    "granite": Architecture("granite", _granite, convention=PAIRED_ROPE),
    "granitemoe": Architecture("granitemoe", _granite_moe, convention=PAIRED_ROPE),
    "lfm2": Architecture("lfm2", _lfm2, tensor_names={"output_norm.weight": "token_embd_norm.weight"}),
    "llama": Architecture("llama", convention=PAIRED_ROPE),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3next": Architecture("qwen3_next", _qwen3_5_moe, GgufConvention(tiles_value_heads=False), QWEN3_NEXT_NAMES),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, tensor_names=POST_ATTENTION_NORM),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5_moe, tensor_names=POST_ATTENTION_NORM),
    "smollm3": Architecture("smollm3", _smollm3, convention=PAIRED_ROPE),
}


def architecture_of(metadata: Metadata) -> Architecture:
    """Raises `ModelError` unless the file is a language model of a known family."""
    for key in ("general.type", "general.architecture"):
        if what := NOT_MODELS.get(metadata.get(key, str, "")):
            raise ModelError(f"{metadata.file_name} is {what}, and not a language model.")
    name = metadata.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise ModelError(
            f"{metadata.file_name} has the architecture {name!r}, which is not supported in GGUF. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    if not (metadata.get("{arch}.attention.causal", bool, True) or ARCHITECTURES[name].is_head):
        raise ModelError(f"{metadata.file_name} is not supported: it is a {name} with bidirectional attention.")
    return ARCHITECTURES[name]


def config_of(header: Header) -> Fields:
    """The fields of config.json that decide what the model computes, but for Llama 3's scaling of RoPE."""
    metadata, architecture = header.metadata, architecture_of(header.metadata)
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None and not architecture.is_head:
        raise ModelError(f"{metadata.file_name} has no tensor token_embd.weight.")
    hidden_size, num_heads = metadata.size("{arch}.embedding_length"), metadata.size("{arch}.attention.head_count")
    num_kv_heads = next(filter(None, _by_layer(metadata, "{arch}.attention.head_count_kv", num_heads)), num_heads)
    if num_heads % num_kv_heads:
        raise metadata.invalid("{arch}.attention.head_count_kv", f"{num_kv_heads}, for {num_heads} query heads")
    num_blocks = metadata.size("{arch}.block_count", most=MAX_LAYERS)
    num_mtp_layers = metadata.size("{arch}.nextn_predict_layers", 0, least=0, most=num_blocks)
    if architecture.is_head:  # llama.cpp counts all of an assistant's layers as such
        num_mtp_layers = 0
    num_layers = num_blocks - num_mtp_layers
    config: Fields = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0] if embedding else metadata.get("tokenizer.ggml.tokens", Strings).count,
        "hidden_size": hidden_size,
        "intermediate_size": _by_layer(metadata, "{arch}.feed_forward_length", 0)[0],
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": metadata.size("{arch}.attention.key_length", hidden_size // num_heads, most=MAX_HEAD_DIM),
        "max_position_embeddings": metadata.size("{arch}.context_length", most=MAX_CONTEXT),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "mtp_num_hidden_layers": num_mtp_layers if f"blk.{num_layers}.nextn.eh_proj.weight" in header.tensors else 0,
    }
    if "position_embd.weight" not in header.tensors:
        config["rms_norm_eps"] = metadata.factor("{arch}.attention.layer_norm_rms_epsilon")
        config["rope_parameters"] = _rope(header, config, architecture)
    config |= architecture.own_fields(metadata, config)
    return config | architecture.finish(header, config)


def read_factors(header: Header, name: str, count: int) -> list[float]:
    """A tensor of numbers that RoPE's frequencies are divided by."""
    tensor = header.tensors.get(name)
    if tensor and (tensor.type, tensor.shape) == (GGMLQuantizationType.F32, (count,)):
        factors = np.fromfile(tensor.path, np.float32, count, offset=tensor.offset).tolist()
        if all(1e-6 < factor < 1e31 for factor in factors):
            return factors
    raise header.metadata.invalid(name, f"not {count} positive numbers")


def _rope(header: Header, config: Fields, architecture: Architecture) -> Fields:
    metadata, head_dim = header.metadata, config["head_dim"]
    rope: Fields = {"rope_type": "default", "rope_theta": metadata.factor("{arch}.rope.freq_base", 1e4)}
    num_channels = metadata.size("{arch}.rope.dimension_count", head_dim, most=head_dim)
    if num_channels % 2 or (architecture.convention.pairs_rope_channels and num_channels < head_dim):
        raise metadata.invalid("{arch}.rope.dimension_count", f"{num_channels}, for heads of {head_dim}")
    rope["partial_rotary_factor"] = num_channels / head_dim
    original_context = {"original_max_position_embeddings": _original_context(metadata, config)}
    factor = metadata.get("{arch}.rope.scaling.factor", float, metadata.get("{arch}.rope.scale_linear", float, 0.0))
    scaling = metadata.get("{arch}.rope.scaling.type", str, "linear")
    if "rope_factors_short.weight" in header.tensors:
        for length in ("short", "long"):
            rope[f"{length}_factor"] = read_factors(header, f"rope_factors_{length}.weight", num_channels // 2)
        scale = metadata.factor("{arch}.rope.scaling.attn_factor", 1.0)
        return rope | original_context | {"rope_type": "longrope", "attention_factor": scale}
    if scaling == "none" or not factor:
        return rope
    if scaling not in ("linear", "yarn"):
        raise ModelError(f"{metadata.file_name} is not supported: it scales RoPE by {scaling!r}.")
    rope |= {"rope_type": scaling, "factor": metadata.factor("{arch}.rope.scaling.factor", factor)}
    if scaling == "yarn":
        rope |= original_context | {"truncate": metadata.get("{arch}.rope.scaling.yarn_truncate", bool, True)}
        for ours, theirs in (("attention_factor", "attn_factor"), ("beta_fast",) * 2, ("beta_slow",) * 2):
            if (key := "{arch}.rope.scaling.yarn_" + theirs) in metadata:
                rope[ours] = metadata.factor(key)
    return rope


def _original_context(metadata: Metadata, config: Fields) -> int:
    key = "{arch}.rope.scaling.original_context_length"
    return metadata.size(key, config["max_position_embeddings"], most=MAX_CONTEXT)


def _window(metadata: Metadata) -> int | None:
    return metadata.size("{arch}.attention.sliding_window", 0, least=0, most=MAX_CONTEXT) or None


def _sliding(metadata: Metadata, period: int) -> Fields:
    slides = _pattern(metadata, "{arch}.attention.sliding_window_pattern", period)
    layer_types = ["sliding_attention" if each else "full_attention" for each in slides]
    return {"sliding_window": _window(metadata), "layer_types": layer_types}


def _routing(metadata: Metadata, count_field: str) -> Fields:
    count = metadata.size("{arch}.expert_count", most=MAX_EXPERTS)
    return {count_field: count, "num_experts_per_tok": metadata.size("{arch}.expert_used_count", most=count)}


def _by_layer(metadata: Metadata, key: str, default: int) -> list[int]:
    """A size for each layer. Only Gemma 4's may differ, and LFM2's, which is 0 for a convolution."""
    num_blocks = metadata.size("{arch}.block_count", most=MAX_LAYERS)
    may_differ = metadata.get("general.architecture", str) in ("gemma4", "gemma4-assistant", "lfm2")
    if may_differ and isinstance(metadata.get(key, object, 0), np.ndarray):
        return [max(int(size), 0) for size in metadata.numbers(key, num_blocks)]
    return [metadata.size(key, default, least=min(default, 1))] * num_blocks


def _pattern(metadata: Metadata, key: str, period: int) -> list[bool]:
    """A flag for each layer: as listed under `key`, or else set on all but the last layer of each period."""
    num_blocks = metadata.size("{arch}.block_count")
    if isinstance(metadata.get(key, object, period), np.ndarray):
        return list(map(bool, metadata.numbers(key, num_blocks)))
    period = metadata.size(key, period)
    return [(index + 1) % period != 0 for index in range(num_blocks)]
