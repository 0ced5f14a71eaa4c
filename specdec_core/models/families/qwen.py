"""Qwen2 and 2.5, and Qwen3, which norms its queries and keys and may have experts."""

from dataclasses import replace
from functools import partial

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config
from specdec_core.models.families.family import Family, Source
from specdec_core.models.layers import Experts, Layer, Mlp
from specdec_core.models.spec import ModelSpec

DEFAULTS = {
    **decoder.DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
EXPERTS = (*decoder.expert_sources("mlp"), Source("mlp.gate", "router"))


def _window(config: Config) -> int:
    return decoder.window_of(config) if config.flag("use_sliding_window") else 0


def _dense(config: Config, *, has_head_norms: bool) -> ModelSpec:
    full = replace(decoder.attention_of(config), has_head_norms=has_head_norms)
    sliding, mlp = replace(full, window=_window(config)), decoder.mlp_of(config)
    num_full = config.count("max_window_layers", least=0)
    slides = config.layers_of_type("sliding_attention", [index >= num_full for index in range(config.num_layers)])
    return decoder.model_of(config, (Layer(mixer=sliding if each else full, mlp=mlp) for each in slides))


def _moe(config: Config) -> ModelSpec:
    attention = replace(decoder.attention_of(config), has_head_norms=True, window=_window(config))

    def mlp(index: int) -> Mlp | Experts:
        is_dense = index in config.entries("mlp_only_layers") or (index + 1) % config.count("decoder_sparse_step")
        if is_dense or config.count("num_experts", least=0) == 0:
            return decoder.mlp_of(config)
        return replace(decoder.experts_of(config, "moe_intermediate_size"), renormalises=config.flag("norm_topk_prob"))

    return decoder.model_of(config, (Layer(mixer=attention, mlp=mlp(index)) for index in range(config.num_layers)))


QWEN2 = Family(
    describe=partial(_dense, has_head_norms=False),
    defaults=DEFAULTS,
    sources=(*(replace(each, bias=each.holds != "output") for each in decoder.ATTENTION), *decoder.SOURCES),
)
QWEN3 = Family(
    describe=partial(_dense, has_head_norms=True), defaults={**DEFAULTS, "head_dim": 128}, sources=decoder.SOURCES
)
QWEN3_MOE = Family(
    describe=_moe,
    defaults={
        **DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    aliases={"num_local_experts": "num_experts"},
    sources=(*decoder.SOURCES, *EXPERTS),
)
# For text alone, their RoPE's three positions are one, so it is the plain kind.
QWEN2_VL_DEFAULTS = {
    **{"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    **{"num_hidden_layers": 80, "max_window_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8},
}
QWEN3_VL_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000}
