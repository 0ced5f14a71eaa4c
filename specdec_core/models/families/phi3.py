"""Phi-3 and Phi-4: fused matrices, and a RoPE that may leave part of each head alone."""

from dataclasses import replace

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config
from specdec_core.models.families.family import Family, Source
from specdec_core.models.families.rope import rope_of, rope_parameters, rope_type
from specdec_core.models.spec import ModelSpec


def _describe(config: Config) -> ModelSpec:
    heads, parameters = decoder.heads_of(config), rope_parameters(config)
    if rope_type(parameters) in ("su", "yarn"):  # what the first checkpoints called it
        parameters["rope_type"] = "longrope"
    rope = rope_of(config, parameters, heads.head_dim, may_be_partial=True)
    attention = replace(heads, rope=rope, window=decoder.window_of(config))
    return decoder.uniform_model(config, attention, decoder.mlp_of(config))


PHI3 = Family(
    describe=_describe,
    defaults={
        **decoder.DEFAULTS,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    sources=(
        *decoder.EMBEDDINGS,
        *decoder.NORMS,
        Source("self_attn.qkv_proj", "query key value"),
        Source("self_attn.o_proj", "output"),
        Source("mlp.gate_up_proj", "gate up"),
        Source("mlp.down_proj", "down"),
    ),
)
