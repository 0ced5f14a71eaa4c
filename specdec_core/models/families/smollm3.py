"""SmolLM3: a Llama with no RoPE on every fourth layer."""

from dataclasses import replace

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config, UnknownVariant
from specdec_core.models.families.family import Family
from specdec_core.models.layers import Layer
from specdec_core.models.spec import ModelSpec


def _describe(config: Config) -> ModelSpec:
    has_rope = config.all_layers_but_every("no_rope_layer_interval")
    if config.get("no_rope_layers") is not None:  # despite its name, 1 for each layer that has RoPE
        has_rope = config.entries("no_rope_layers", config.num_layers)
    uses_window = config.flag("use_sliding_window")
    slides = config.layers_of_type("sliding_attention", [uses_window and not each for each in has_rope])
    if any(slides) and not uses_window:
        raise UnknownVariant  # transformers' mask and its attention would disagree
    full, mlp, window = decoder.attention_of(config), decoder.mlp_of(config), decoder.window_of(config)
    attentions = (
        replace(full, rope=full.rope if rope else None, window=window if sliding else 0)
        for rope, sliding in zip(has_rope, slides, strict=True)
    )
    return decoder.model_of(config, (Layer(mixer=attention, mlp=mlp) for attention in attentions))


SMOLLM3 = Family(
    describe=_describe,
    defaults={
        **decoder.DEFAULTS,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
    sources=decoder.SOURCES,
)
