"""Llama, and Mistral, which adds a window."""

from dataclasses import replace

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config, UnknownVariant
from specdec_core.models.families.family import Family
from specdec_core.models.spec import ModelSpec


def _llama(config: Config) -> ModelSpec:
    return decoder.uniform_model(config, decoder.attention_of(config), decoder.mlp_of(config))


def _mistral(config: Config) -> ModelSpec:
    if "layer_types" in config.fields:
        raise UnknownVariant  # transformers takes it for a Ministral
    attention = replace(decoder.attention_of(config), window=decoder.window_of(config))
    return decoder.uniform_model(config, attention, decoder.mlp_of(config))


LLAMA = Family(describe=_llama, defaults=decoder.DEFAULTS, sources=decoder.SOURCES)
MISTRAL = Family(
    describe=_mistral,
    defaults={
        **decoder.DEFAULTS,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    sources=decoder.SOURCES,
)
# Its queries are scaled past the original context, so `models/context.py` ends the context there.
MINISTRAL3_DEFAULTS = {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
        **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
}
