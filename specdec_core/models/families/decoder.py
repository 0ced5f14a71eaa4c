"""Config fields and tensor names that most families share with Llama."""

from collections.abc import Iterable
from dataclasses import replace

from specdec_core.models.families.config import MAX_HEAD_DIM, Config, invalid
from specdec_core.models.families.family import Source
from specdec_core.models.families.rope import rope_of, rope_parameters
from specdec_core.models.layers import Attention, Block, Experts, Layer, Mlp
from specdec_core.models.spec import ModelSpec

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}

EMBEDDINGS = (Source("embed_tokens", "embedding"), Source("lm_head", "head"))
NORMS = (
    Source("norm", "norm"),
    Source("input_layernorm", "attention_norm"),
    Source("post_attention_layernorm", "mlp_norm"),
    Source("self_attn.q_norm", "query_norm"),
    Source("self_attn.k_norm", "key_norm"),
)
ATTENTION = (
    Source("self_attn.q_proj", "query", bias="attention_bias"),
    Source("self_attn.k_proj", "key", bias="attention_bias"),
    Source("self_attn.v_proj", "value", bias="attention_bias"),
    Source("self_attn.o_proj", "output", bias="attention_bias"),
)
MLP = (
    Source("mlp.gate_proj", "gate", bias="mlp_bias"),
    Source("mlp.up_proj", "up", bias="mlp_bias"),
    Source("mlp.down_proj", "down", bias="mlp_bias"),
)
SOURCES = (*EMBEDDINGS, *NORMS, *ATTENTION, *MLP)


def expert_sources(block: str) -> tuple[Source, ...]:
    """The names of experts that are stored one by one, stacked as in transformers, or stacked as in MLX."""
    parts, block = ("gate", "up", "down"), block and f"{block}."
    return (
        *(Source(f"{block}experts.{{expert}}.{part}_proj", f"experts.{part}") for part in parts),
        Source(f"{block}experts.gate_up_proj", "experts.gate experts.up"),
        Source(f"{block}experts.down_proj", "experts.down"),
        *(Source(f"{block}switch_mlp.{part}_proj", f"experts.{part}") for part in parts),
    )


def with_one_added(*norms: Source) -> tuple[Source, ...]:
    return tuple(replace(norm, transform="add_one") for norm in norms)


def heads_of(config: Config) -> Attention:
    """Full attention, with no RoPE yet."""
    num_heads = config.count("num_attention_heads")
    num_kv_heads = config.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise invalid("num_key_value_heads", num_kv_heads, f"a divisor of the {num_heads} attention heads")
    head_dim = config.count("head_dim", config.count("hidden_size") // num_heads, most=MAX_HEAD_DIM)
    return Attention(num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim, scale=head_dim**-0.5)


def attention_of(config: Config, *, may_be_partial: bool = False) -> Attention:
    """Full attention with RoPE."""
    heads = heads_of(config)
    return replace(heads, rope=rope_of(config, rope_parameters(config), heads.head_dim, may_be_partial=may_be_partial))


def window_of(config: Config) -> int:
    return config.count("sliding_window", 0, least=0)


def mlp_of(config: Config, size_field: str = "intermediate_size") -> Mlp:
    return Mlp(size=config.count(size_field), activation=config.activation("hidden_act"))


def experts_of(config: Config, size_field: str, count_field: str = "num_experts") -> Experts:
    num_experts = config.count(count_field)
    num_routed = config.count("num_experts_per_tok", most=num_experts)
    return Experts(expert=mlp_of(config, size_field), num_experts=num_experts, num_routed=num_routed)


def model_of(config: Config, layers: Iterable[Layer]) -> ModelSpec:
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        layers=tuple(layers),
        norm_eps=config.number("rms_norm_eps"),
        is_tied=config.flag("tie_word_embeddings"),
    )


def uniform_model(config: Config, attention: Attention, mlp: Block) -> ModelSpec:
    return model_of(config, [Layer(mixer=attention, mlp=mlp)] * config.num_layers)
