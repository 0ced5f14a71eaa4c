"""LFM2 and LFM2.5: short convolutions, with attention in a few layers."""

from dataclasses import replace

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config, UnknownVariant
from specdec_core.models.families.family import Family, Source
from specdec_core.models.layers import Layer, Mlp, ShortConv
from specdec_core.models.spec import ModelSpec


def _describe(config: Config) -> ModelSpec:
    if config.flag("conv_bias"):
        raise UnknownVariant
    attention, mlp = replace(decoder.attention_of(config), has_head_norms=True), Mlp(size=_mlp_size(config))
    conv = ShortConv(size=config.count("hidden_size"), conv_size=config.count("conv_L_cache", most=64))
    indices = range(config.num_layers)
    attending = indices if config.get("full_attn_idxs") is None else config.entries("full_attn_idxs")
    is_conv = config.layers_of_type("conv", [index not in attending for index in indices])
    return decoder.model_of(config, (Layer(mixer=conv if each else attention, mlp=mlp) for each in is_conv))


def _mlp_size(config: Config) -> int:
    size = config.count("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return size
    size = int(config.number("block_ffn_dim_multiplier") * size)
    return size + -size % config.count("block_multiple_of")


LFM2 = Family(
    describe=_describe,
    defaults={
        **decoder.DEFAULTS,
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
    },
    aliases={"norm_eps": "rms_norm_eps", "block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"},
    sources=(
        *decoder.EMBEDDINGS,
        *(source for source in decoder.ATTENTION if source.holds != "output"),
        Source("embedding_norm", "norm"),
        Source("operator_norm", "attention_norm"),
        Source("ffn_norm", "mlp_norm"),
        Source("self_attn.q_layernorm", "query_norm"),
        Source("self_attn.k_layernorm", "key_norm"),
        Source("self_attn.out_proj", "output"),
        Source("conv.in_proj", "key query value"),
        Source("conv.conv", "conv"),
        Source("conv.out_proj", "output"),
        Source("feed_forward.w1", "gate"),
        Source("feed_forward.w3", "up"),
        Source("feed_forward.w2", "down"),
    ),
)
