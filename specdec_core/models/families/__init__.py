"""The known families: from config.json to a `ModelSpec`, and to the names of the tensors in safetensors files.

Nothing here imports torch or transformers, which take seconds. To add a family, write its `Family` and list it below.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specdec_core.models.families import eagle3, gemma3, gemma4, gpt2, granite, llama, phi3, qwen, qwen3_5, smollm3
from specdec_core.models.families.config import Config, UnknownVariant
from specdec_core.models.families.family import Family
from specdec_core.models.spec import ModelSpec

# By the text model's `model_type`.
FAMILIES = {
    "gemma3_text": gemma3.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gpt2": gpt2.GPT2,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "smollm3": smollm3.SMOLLM3,
}
HEADS = {"eagle3": eagle3.EAGLE3, "gemma4_assistant": gemma4.ASSISTANT}
# The family inside each multimodal checkpoint.
TEXT_MODEL_TYPES = {name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")}


def spec_of(config: Mapping[str, Any]) -> ModelSpec | None:
    """The spec for a config.json, or None for an unknown family or variant. Raises `ModelError`."""
    if known := family_of(config):
        family, text_config = known
        with suppress(UnknownVariant):
            return family.describe(text_config)
    return None


def family_of(config: Mapping[str, Any]) -> tuple[Family, Config] | None:
    """A config's family, and its text model's fields with the family's defaults filled in."""
    if (flat := eagle3.fields_of(config)) is not None:
        config = flat | {"model_type": "eagle3"}
    model_type = str(config.get("model_type"))
    text_model_type = TEXT_MODEL_TYPES.get(model_type, model_type)
    if (family := (FAMILIES | HEADS).get(text_model_type)) is None:
        return None
    fields = {**family.defaults, **config}
    if model_type in TEXT_MODEL_TYPES:
        is_tied = fields.get("tie_word_embeddings")  # publishers state it at either level
        fields = {**family.defaults, **Config(config).section("text_config")}
        fields["tie_word_embeddings"] = is_tied or fields.get("tie_word_embeddings")
    fields |= {name: fields[alias] for alias, name in family.aliases.items() if alias in fields}
    return family, Config(fields | {"model_type": text_model_type})
