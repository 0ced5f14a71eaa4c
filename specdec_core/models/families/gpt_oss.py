"""gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from specdec_core.models.families import decoder
from specdec_core.models.families.config import Config
from specdec_core.models.families.family import Family, Source
from specdec_core.models.layers import Layer
from specdec_core.models.spec import ModelSpec

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _describe(config: Config) -> ModelSpec:
    full = replace(decoder.attention_of(config), has_sinks=True)
    sliding = replace(full, window=decoder.window_of(config))
    experts = decoder.experts_of(config, "intermediate_size", "num_local_experts")
    expert = replace(experts.expert, clamp=config.number("swiglu_limit"), alpha=config.number("swiglu_alpha"))
    slides = config.layers_of_type("sliding_attention", [index % 2 == 0 for index in range(config.num_layers)])
    mlp = replace(experts, expert=expert)
    return decoder.model_of(config, (Layer(mixer=sliding if each else full, mlp=mlp) for each in slides))


GPT_OSS = Family(
    describe=_describe,
    defaults={
        **decoder.DEFAULTS,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": YARN,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    },
    sources=(
        *decoder.EMBEDDINGS,
        *decoder.NORMS,
        *decoder.ATTENTION,
        Source("self_attn.sinks", "sinks"),
        Source("mlp.router", "router", bias=True),
        Source(
            "mlp.experts.gate_up_proj",
            "experts.gate experts.up",
            bias=True,
            is_transposed=True,
            interleaved_by="intermediate_size",
        ),
        Source("mlp.experts.down_proj", "experts.down", bias=True, is_transposed=True),
    ),
    end_tokens=("<|call|>",),
)
