"""Which architectures the runner computes exactly, and why the others are refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from specdec_core.errors import ModelError

# By the text model's `model_type`. The tests hold each of these equal to transformers' own output.
HYBRID_FAMILIES = frozenset({"qwen3_5_text", "qwen3_5_moe_text"})
TESTED_FAMILIES = HYBRID_FAMILIES | {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "phi3", "gpt2"}

# Config fields that, when set, change attention in a way that the paged KV cache does not follow.
UNSUPPORTED_FIELDS = {
    "is_encoder_decoder": "an encoder and a decoder",
    "add_cross_attention": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "use_bidirectional_attention": "bidirectional attention",
    "attn_logit_softcapping": "soft-capped attention",
    "attention_chunk_size": "chunked attention",
    "num_kv_shared_layers": "layers that share keys and values",
    "kv_lora_rank": "latent attention",
    "alibi": "ALiBi positions",
    "state_size": "state-space layers",
    "mamba_d_state": "state-space layers",
}


def refuse_by_format(name: str, raw_config: Mapping[str, Any]) -> None:
    """Judge config.json as it is written, since transformers may not be able to read these at all."""
    if str(raw_config.get("model_type")).startswith("gemma4") and "assistant" in raw_config["model_type"]:
        raise ModelError(
            f"{name} is a Gemma 4 assistant, which drafts from its target's own KV cache. "
            "Gemma 4 assistants are not supported."
        )
    for section in (raw_config, raw_config.get("text_config")):
        if isinstance(section, dict) and (scheme := section.get("quantization_config") or section.get("quantization")):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else None
            raise ModelError(
                f"{name} has quantised weights{f' ({method})' if method else ''}, which are not supported. "
                "Name the original checkpoint; `kv_dtype` can still quantise the KV cache."
            )


def refuse_by_architecture(name: str, config: Any) -> None:
    text_config = config.get_text_config()
    if feature := next(_unsupported_features(config, text_config), None):
        raise ModelError(f"{name} ({config.model_type}) is not supported: it has {feature}.")


def refuse_several_gpus(num_gpus: float) -> None:
    if num_gpus > 1:
        raise ModelError(
            f"A model across several GPUs is not supported, and {num_gpus:g} were asked for one replica. "
            "Give each replica one GPU, and add replicas to use more."
        )


def has_experts(text_config: Any) -> bool:
    return any(getattr(text_config, field, 0) for field in ("num_experts", "num_local_experts", "n_routed_experts"))


def rope_limit(text_config: Any) -> tuple[int, str] | None:
    """The length past which RoPE would change, and the RoPE type, if it is one that changes.

    transformers rescales by the largest position in a forward. Past this length, a token's logits would depend on
    the draft after it and on its neighbours in the batch.
    """
    parameters = getattr(text_config, "rope_parameters", None) or {}
    limits = []
    for rope in [entry for entry in parameters.values() if isinstance(entry, dict)] or [parameters]:
        rope_type = rope.get("rope_type", "default")
        if rope_type == "longrope":
            limits.append((rope["original_max_position_embeddings"], rope_type))
        elif "dynamic" in rope_type:
            limits.append((text_config.max_position_embeddings, rope_type))
    return min(limits, default=None)


def context_caps(text_config: Any) -> Iterator[tuple[int, str]]:
    """Each length past which the output could be wrong, with the reason."""
    if limit := rope_limit(text_config):
        yield limit[0], f"{limit[1]} RoPE would change its scaling"
    # Some families (Qwen2 MoE, Phi MoE) put their window only in the mask, which paged attention never sees.
    if text_config.model_type not in TESTED_FAMILIES and (window := getattr(text_config, "sliding_window", None)):
        yield window, "the sliding window of an untested family would begin"


def _unsupported_features(config: Any, text_config: Any) -> Iterator[str]:
    for field, feature in UNSUPPORTED_FIELDS.items():
        if getattr(text_config, field, None) or getattr(config, field, None):
            yield feature
    known_layers = {"full_attention", "sliding_attention"}
    if text_config.model_type in HYBRID_FAMILIES:
        known_layers.add("linear_attention")
    for layer_type in sorted(set(getattr(text_config, "layer_types", None) or ()) - known_layers):
        yield f"layers of type {layer_type}"
    if text_config.model_type not in TESTED_FAMILIES and "auto_map" not in vars(config):
        yield from _unsupported_code(config)


def _unsupported_code(config: Any) -> Iterator[str]:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None or not getattr(config, "is_decoder", True):
        yield "no causal language model"
    elif not model_class.is_backend_compatible():
        yield "attention code that cannot be given a paged KV cache"
    elif not model_class._supports_sdpa:
        yield "attention that is not a plain scaled dot product, such as attention sinks"
