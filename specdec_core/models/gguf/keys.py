"""Refuses a GGUF file with a key that may change what its model computes, and that nothing here has read."""

from typing import Any

from specdec_core.errors import ModelError
from specdec_core.models.gguf.metadata import Metadata, Strings

DESCRIPTIVE_SECTIONS = ("general.", "tokenizer.", "split.", "quantize.", "training.", "GGUF.")

# The keys below are given without the architecture's name.
OTHER_MODALITIES = ("vision.", "audio.", "mm.")
INERT_KEYS = {
    # Repeated by a tensor's shape, which is checked.
    "vocab_size",
    "attention.value_length",
    "attention.value_length_swa",
    "expert_used_count",
    "expert_shared_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    # For a part that the model lacks unless another key or a tensor says so.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "rope.freq_base_swa",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    # For images and embeddings.
    "deepstack_mapping",
    "n_deepstack_layers",
    "image_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
    "mrope_sections",
    "rope.dimension_sections",
    "rope.mrope_section",
    "rope.mrope_interleaved",
    "pooling_type",
}
# Keys that change nothing at this value.
NEUTRAL_VALUES = {
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "embedding_scale": 1,
    "logit_scale": 1,
    "residual_scale": 1,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "norm_top_k_prob": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.finetuned": True,
    "ssm.v_head_reordered": True,
}


def refuse_unread_keys(metadata: Metadata) -> None:
    """Call this once the model's config has been read."""
    section = metadata.get("general.architecture", str) + "."
    for key in sorted(metadata.values.keys() - metadata.read_keys):
        if not _is_harmless(key, metadata.values[key], section):
            raise ModelError(
                f"{metadata.file_name} is not supported: its key {key:.100} is not known, and may change what the "
                f"model computes. If you know that it does not, remove it with `gguf-new-metadata --remove-metadata`."
            )


def _is_harmless(key: str, value: Any, section: str) -> bool:
    if key.startswith(DESCRIPTIVE_SECTIONS):
        return True
    if not key.startswith(section):  # publishers add remarks of their own, and a transform needs numbers
        return isinstance(value, str | Strings)
    name = key.removeprefix(section)
    if name in NEUTRAL_VALUES:
        return isinstance(value, int | float) and value == NEUTRAL_VALUES[name]
    return name in INERT_KEYS or name.startswith(OTHER_MODALITIES)
