"""Gemma 3: norms on both sides of each block, and sliding layers with a RoPE of their own."""

from dataclasses import replace

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config, UnknownVariant
from specdec_core.models.families.family import Family, Source
from specdec_core.models.families.rope import rope_of
from specdec_core.models.layers import Layer, Mlp
from specdec_core.models.spec import ModelSpec

UNKNOWN_FEATURES = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def _describe(config: Config) -> ModelSpec:
    if any(config.get(name) for name in UNKNOWN_FEATURES):
        raise UnknownVariant
    heads = replace(decoder.heads_of(config), scale=config.number("query_pre_attn_scalar") ** -0.5, has_head_norms=True)
    mlp = Mlp(size=config.count("intermediate_size"), activation=config.activation("hidden_activation"))

    def layer(layer_type: str, theta_field: str, window: int) -> Layer:
        parameters = {
            "rope_theta": config.get(theta_field),
            **Config(config.section("rope_parameters")).section(layer_type),
            **(config.section("rope_scaling") if layer_type == "full_attention" else {}),
        }
        attention = replace(heads, window=window, rope=rope_of(config, parameters, heads.head_dim))
        return Layer(mixer=attention, mlp=mlp, has_post_norms=True)

    full = layer("full_attention", "rope_theta", 0)
    sliding = layer("sliding_attention", "rope_local_base_freq", decoder.window_of(config))
    slides = config.layers_of_type("sliding_attention", config.all_layers_but_every("sliding_window_pattern"))
    model = decoder.model_of(config, (sliding if each else full for each in slides))
    return replace(model, embedding_scale=model.hidden_size**0.5)


# Gemma 4 has these defaults and these norms too.
SHARED_DEFAULTS = {
    **decoder.DEFAULTS,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}
NORMS = (
    *(norm for norm in decoder.NORMS if norm.holds != "mlp_norm"),
    Source("post_attention_layernorm", "attention_post_norm"),
    Source("pre_feedforward_layernorm", "mlp_norm"),
    Source("post_feedforward_layernorm", "mlp_post_norm"),
)
GEMMA3 = Family(
    describe=_describe,
    defaults={
        **SHARED_DEFAULTS,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    sources=(*decoder.with_one_added(*NORMS), *decoder.EMBEDDINGS, *decoder.ATTENTION, *decoder.MLP),
)
