"""Granite 3, dense or with experts: a Llama with four multipliers."""

from dataclasses import replace

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config
from specdec_core.models.families.family import Family, Source
from specdec_core.models.layers import Experts, Mlp
from specdec_core.models.spec import ModelSpec


def _multiplied(config: Config, mlp: Mlp | Experts) -> ModelSpec:
    attention = replace(decoder.attention_of(config), scale=config.number("attention_multiplier", 1.0))
    return replace(
        decoder.uniform_model(config, attention, mlp),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


GRANITE = Family(
    describe=lambda config: _multiplied(config, decoder.mlp_of(config)),
    defaults=decoder.DEFAULTS,
    sources=decoder.SOURCES,
)
GRANITE_MOE = Family(
    describe=lambda config: _multiplied(config, decoder.experts_of(config, "intermediate_size", "num_local_experts")),
    defaults={**decoder.DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2},
    sources=(
        *decoder.SOURCES,
        Source("block_sparse_moe.router.layer", "router"),
        Source("block_sparse_moe.router", "router"),
        Source("block_sparse_moe.input_linear", "experts.gate experts.up"),
        Source("block_sparse_moe.output_linear", "experts.down"),
        *decoder.expert_sources("block_sparse_moe"),
    ),
)
