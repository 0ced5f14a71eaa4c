"""Qwen3-Next, Qwen3.5 and later: delta nets between gated attention, dense or with experts, and MTP layers."""

from dataclasses import replace

from specdec_core.models.families import decoder, qwen
from specdec_core.models.families.config import MAX_HEAD_DIM, MAX_LAYERS, Config, UnknownVariant, invalid
from specdec_core.models.families.family import Family, Source
from specdec_core.models.head_kinds import Mtp
from specdec_core.models.layers import DeltaNet, Experts, Layer, Mlp
from specdec_core.models.spec import ModelSpec

DEFAULTS = {
    **decoder.DEFAULTS,
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
SOURCES = (
    *decoder.EMBEDDINGS,
    *decoder.with_one_added(*decoder.NORMS),
    Source("self_attn.q_proj", "query output_gate", bias="attention_bias", interleaved_by="num_attention_heads"),
    *(source for source in decoder.ATTENTION if source.holds != "query"),
    Source("linear_attn.in_proj_qkv", "delta_qkv"),
    Source("linear_attn.in_proj_z", "output_gate"),
    Source("linear_attn.in_proj_b", "delta_beta"),
    Source("linear_attn.in_proj_a", "delta_alpha"),
    Source("linear_attn.out_proj", "output"),
    Source("linear_attn.conv1d", "delta_conv"),
    Source("linear_attn.norm", "delta_norm"),
    Source("linear_attn.A_log", "delta_rate", transform="negative_exp"),
    Source("linear_attn.dt_bias", "delta_step"),
    Source("linear_attn.in_proj_qkvz", "delta_qkv output_gate", interleaved_by="linear_num_key_heads"),
    Source("linear_attn.in_proj_ba", "delta_beta delta_alpha", interleaved_by="linear_num_key_heads"),
    *decoder.MLP,
    *qwen.EXPERTS,
    *(Source(f"mlp.shared_expert.{part}_proj", f"shared.{part}") for part in ("gate", "up", "down")),
    Source("mlp.shared_expert_gate", "shared_router"),
)
MTP_SOURCES = (
    Source("fc", "join"),
    *decoder.with_one_added(
        Source("pre_fc_norm_embedding", "embedding_norm"),
        Source("pre_fc_norm_hidden", "hidden_norm"),
        Source("norm", "norm"),
    ),
)


def _delta_net(config: Config) -> DeltaNet:
    if config.activation("hidden_act") != "silu":
        raise UnknownVariant  # the convolution would take it too
    num_key_heads, num_value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if num_value_heads % num_key_heads:
        raise invalid("linear_num_key_heads", num_key_heads, f"a divisor of the {num_value_heads} value heads")
    return DeltaNet(
        num_key_heads=num_key_heads,
        num_value_heads=num_value_heads,
        key_dim=config.count("linear_key_head_dim", most=MAX_HEAD_DIM),
        value_dim=config.count("linear_value_head_dim", most=MAX_HEAD_DIM),
        conv_size=config.count("linear_conv_kernel_dim"),
    )


def _hybrid(config: Config, mlp: Mlp | Experts) -> ModelSpec:
    # Its RoPE has sections for time, height and width. For text the three positions are one, so it is the plain kind.
    attention = replace(decoder.attention_of(config, may_be_partial=True), has_head_norms=True, has_output_gate=True)
    full, linear = Layer(mixer=attention, mlp=mlp), Layer(mixer=_delta_net(config), mlp=mlp)
    is_linear = config.layers_of_type("linear_attention", config.all_layers_but_every("full_attention_interval"))
    num_mtp_layers = config.count("mtp_num_hidden_layers", config.get("num_mtp_layers", 0), least=0, most=MAX_LAYERS)
    model = decoder.model_of(config, (linear if each else full for each in is_linear))
    return replace(model, mtp_layers=(full,) * num_mtp_layers)


def _dense(config: Config) -> ModelSpec:
    return _hybrid(config, decoder.mlp_of(config))


def _experts(config: Config) -> Experts:
    shared = decoder.mlp_of(config, "shared_expert_intermediate_size")
    return replace(decoder.experts_of(config, "moe_intermediate_size"), shared=shared)


def _moe(config: Config) -> ModelSpec:
    return _hybrid(config, _experts(config))


def _next(config: Config) -> ModelSpec:
    if config.entries("mlp_only_layers") or config.count("decoder_sparse_step", 1) > 1:
        raise UnknownVariant
    return _hybrid(config, replace(_experts(config), renormalises=config.flag("norm_topk_prob", True)))


def _mtp_head(config: Config) -> ModelSpec:
    """MLX publishes the MTP layer apart from its model, with the model's config."""
    model = _moe(config) if config.get("num_experts") else _dense(config)
    if len(model.mtp_layers) != 1:
        raise invalid("mtp_num_hidden_layers", len(model.mtp_layers), "1")
    return replace(model, layers=model.mtp_layers, mtp_layers=(), drafts_as=Mtp(target_hidden_size=model.hidden_size))


QWEN3_5 = Family(describe=_dense, defaults=DEFAULTS, sources=SOURCES, mtp_sources=MTP_SOURCES, mlx_adds_ones=True)
QWEN3_5_MOE = replace(
    QWEN3_5,
    describe=_moe,
    defaults={
        **DEFAULTS,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
)
QWEN3_NEXT = replace(
    QWEN3_5,
    describe=_next,
    defaults={
        **QWEN3_5_MOE.defaults,
        "vocab_size": 151936,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "num_mtp_layers": 1,  # its checkpoints have one that their config does not state
    },
)
MTP_HEAD = replace(
    QWEN3_5, describe=_mtp_head, defaults={**DEFAULTS, "num_mtp_layers": 1}, sources=(*SOURCES, *MTP_SOURCES)
)
