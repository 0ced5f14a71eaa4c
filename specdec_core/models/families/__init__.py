"""The known families: from config.json to a `ModelSpec`, and to the names of the tensors in safetensors files.

Nothing here imports torch or transformers, which take seconds. To add a family, write its `Family` and list it below.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specdec_core.models.families import (
    dflash,
    eagle3,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from specdec_core.models.families.config import Config, UnknownVariant
from specdec_core.models.families.family import Family
from specdec_core.models.spec import ModelSpec

# By the text model's `model_type`.
FAMILIES = {
    "gemma3_text": gemma3.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gpt2": gpt2.GPT2,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "lfm2": lfm2.LFM2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "smollm3": smollm3.SMOLLM3,
}
HEADS = {
    "dflash": dflash.DFLASH,
    "eagle3": eagle3.EAGLE3,
    "gemma4_assistant": gemma4.ASSISTANT,
    "qwen3_5_mtp": qwen3_5.MTP_HEAD,
}
# Model types that compute what a family above does, with other defaults.
VARIANTS: dict[str, tuple[str, Mapping[str, Any]]] = {
    "gemma4_unified_text": ("gemma4_text", gemma4.UNIFIED_DEFAULTS),
    "gemma4_unified_assistant": ("gemma4_assistant", gemma4.UNIFIED_ASSISTANT_DEFAULTS),
    "ministral3": ("mistral", llama.MINISTRAL3_DEFAULTS),
    "qwen2_vl_text": ("qwen2", qwen.QWEN2_VL_DEFAULTS),
    "qwen2_5_vl_text": ("qwen2", qwen.QWEN2_VL_DEFAULTS),
    "qwen3_vl_text": ("qwen3", qwen.QWEN3_VL_DEFAULTS),
}
# The text model inside these multimodal checkpoints. Any other names its own, in its `text_config`.
TEXT_MODEL_TYPES = {
    name: f"{name}_text"
    for name in ("gemma3", "gemma4", "gemma4_unified", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
}


def spec_of(config: Mapping[str, Any]) -> ModelSpec | None:
    """The spec for a config.json, or None for an unknown family or variant. Raises `ModelError`."""
    if known := family_of(config):
        family, text_config = known
        with suppress(UnknownVariant):
            return family.describe(text_config)
    return None


def family_of(config: Mapping[str, Any]) -> tuple[Family, Config] | None:
    """A config's family, and its text model's fields with the family's defaults filled in."""
    if (flat := dflash.fields_of(config)) is not None:
        config = flat | {"model_type": "dflash"}
    elif config.get("model_type") != "dflash" and (flat := eagle3.fields_of(config)) is not None:
        config = flat | {"model_type": "eagle3"}
    model_type, text_config = _text_model(config)
    model_type, own_defaults = VARIANTS.get(model_type, (model_type, {}))
    if (family := (FAMILIES | HEADS).get(model_type)) is None:
        return None
    fields = {**family.defaults, **own_defaults, **text_config}
    fields |= {name: fields[alias] for alias, name in family.aliases.items() if alias in fields}
    if text_config is not config and config.get("tie_word_embeddings", family.defaults.get("tie_word_embeddings")):
        fields["tie_word_embeddings"] = True  # publishers state it at either level
    return family, Config(fields | {"model_type": model_type})


def _text_model(config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The type and the config of a multimodal checkpoint's text model, or else the checkpoint's own."""
    model_type = str(config.get("model_type"))
    inner = Config(config).section("text_config") or Config(config).section("llm_config")
    if model_type == "qwen3_5_mtp":
        return model_type, inner
    if model_type in TEXT_MODEL_TYPES:
        return TEXT_MODEL_TYPES[model_type], inner or config  # Qwen2-VL has its text model's fields at the top
    if inner and model_type not in FAMILIES | HEADS | VARIANTS:
        return str(inner.get("model_type")), inner
    return model_type, config
