"""Which checkpoints are computed exactly, and why the others are refused."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from specdec_core.errors import ModelError
from specdec_core.models.families.config import Config

if TYPE_CHECKING:
    from specdec_core.models.files import ModelFiles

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


def has_own_model_code(raw_config: Mapping[str, Any]) -> bool:
    """Whether transformers would run Python files of the checkpoint's for its model, if they were trusted."""
    return bool(Config(raw_config).section("auto_map").keys() & {"AutoConfig", "AutoModelForCausalLM"})


def refuse_quantised(name: str, raw_config: Mapping[str, Any]) -> None:
    """Refuse quantised weights in an unknown family, from the raw config: transformers may be unable to read it."""
    for section in (raw_config, raw_config.get("text_config")):
        if isinstance(section, dict) and (scheme := section.get("quantization_config") or section.get("quantization")):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else None
            raise ModelError(
                f"{name} has quantised weights{f' ({method})' if method else ''}, which are read only for the "
                f"known families, and this {raw_config.get('model_type')} model is not of one. "
                "Name the original checkpoint; `kv_dtype` can still quantise the KV cache."
            )


def read_transformers_config(files: "ModelFiles", trust_remote_code: bool) -> Any:
    import transformers  # takes seconds, which a known family should not have to wait for

    raw_config = files.read_json("config.json")
    model_type = str(raw_config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" not in raw_config:
            raise ModelError(f"{files.name} has the model type {model_type!r}, which transformers does not know.")
        if not trust_remote_code:
            raise ModelError(f"{files.name} needs its own Python code. Read it, then set `trust_remote_code`.")
    try:
        return transformers.AutoConfig.from_pretrained(files.path, trust_remote_code=trust_remote_code)
    except Exception as error:  # each config class validates in its own way
        raise ModelError(f"{files.name}: config.json is not valid: {error}") from error


def fields_of(config: Any) -> Config:
    """The fields of transformers' config, under their usual names too where a family has its own."""
    names = {*vars(config), *config.attribute_map, *UNSUPPORTED_FIELDS}
    names |= {"model_type", "layer_types", "max_position_embeddings", "sliding_window"}  # properties, in some
    return Config({name: getattr(config, name, None) for name in names})


def refuse_by_fields(name: str, whole: Config, text: Config) -> None:
    """Refuse a checkpoint whose config, or its text model's, has a feature that paged attention cannot follow."""
    features = [feature for field, feature in UNSUPPORTED_FIELDS.items() if text.get(field) or whole.get(field)]
    if not features:
        other_types = set(map(str, text.entries("layer_types"))) - {"full_attention", "sliding_attention"}
        features = [f"layers of type {each}" for each in sorted(other_types)]
    if features:
        raise ModelError(f"{name} ({whole.get('model_type')}) is not supported: it has {features[0]}.")


def refuse_by_code(name: str, config: Any) -> None:
    """Refuse a checkpoint whose code in transformers cannot use our paged attention."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    text_config = config.get_text_config()
    if model_class is None and text_config is not config and type(text_config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(
            f"{name} is a multimodal {config.model_type} checkpoint, whose {text_config.model_type} text model "
            "cannot be loaded alone. Name a text-only version of it, or a GGUF file of it."
        )
    if model_class is None or not getattr(config, "is_decoder", True):
        feature = "no causal language model"
    elif not model_class.is_backend_compatible():
        feature = "attention code that cannot be given a paged KV cache"
    elif not model_class._supports_sdpa:
        feature = "attention that is not a plain scaled dot product, such as attention sinks"
    else:
        return
    raise ModelError(f"{name} ({config.model_type}) is not supported: it has {feature}.")
