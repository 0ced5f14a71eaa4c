"""Gemma 4: two sizes of head, layers that share KV, an input for each layer, and experts beside the dense MLP."""

from collections.abc import Mapping
from dataclasses import replace

from specdec_core.models.families import decoder, gemma3
from specdec_core.models.families.config import MAX_HEAD_DIM, Config, UnknownVariant, invalid
from specdec_core.models.families.family import Family, Source
from specdec_core.models.families.rope import rope_of
from specdec_core.models.head_kinds import Assistant
from specdec_core.models.layers import Attention, Experts, Layer, Mlp
from specdec_core.models.spec import ModelSpec

UNBOUND = -1  # an assistant's `kv_layer`, until it is fitted to a target


def _describe(config: Config) -> ModelSpec:
    if config.get("use_bidirectional_attention") == "all" or config.get("hidden_activation") != "gelu_pytorch_tanh":
        raise UnknownVariant
    slides = config.layers_of_type("sliding_attention", config.all_layers_but_every("sliding_window_pattern"))
    slides[-1] = False
    num_own = len(slides) - config.count("num_kv_shared_layers", least=0, most=len(slides))
    last_own = {is_sliding: index for index, is_sliding in enumerate(slides[:num_own])}
    if num_own and len(last_own) < len(set(slides)):
        raise invalid("num_kv_shared_layers", len(slides) - num_own, "few enough to leave a layer of each type")

    def layer(index: int, is_sliding: bool) -> Layer:
        attention, is_shared = _attention(config, index, is_sliding), index >= num_own
        if is_shared:
            attention = replace(attention, kv_layer=last_own.get(is_sliding, UNBOUND))
        mlp = _mlp(config, width=2 if is_shared and config.flag("use_double_wide_mlp") else 1)
        return Layer(mixer=attention, mlp=mlp, has_post_norms=True, has_output_scale=True)

    model = decoder.model_of(config, (layer(*each) for each in enumerate(slides)))
    input_size = config.count("hidden_size_per_layer_input", 0, least=0)
    if input_size and config.count("vocab_size_per_layer_input") != model.vocab_size:
        raise UnknownVariant
    return replace(
        model,
        embedding_scale=model.hidden_size**0.5,
        logit_cap=config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else 0.0,
        layer_input_size=input_size,
    )


def _attention(config: Config, index: int, is_sliding: bool) -> Attention:
    values_are_keys = config.flag("attention_k_eq_v") and not is_sliding
    own: Mapping[str, object] = {}
    if "per_layer_config" in config.fields:  # as transformers saves it; the publisher has the two fields below
        by_layer = config.section("per_layer_config")
        own = next((Config(by_layer).section(key) for key in by_layer if str(key).lstrip("0") == str(index or "")), {})
    elif not is_sliding:
        own = {"head_dim": config.count("global_head_dim", 512, most=MAX_HEAD_DIM)}
        if values_are_keys and config.get("num_global_key_value_heads"):
            own = {**own, "num_key_value_heads": config.get("num_global_key_value_heads")}
    heads = decoder.heads_of(Config({**config.fields, **own}))
    ropes = Config(config.section("rope_parameters") or DEFAULT_ROPES)
    return replace(
        heads,
        scale=1.0,
        window=config.count("sliding_window") if is_sliding else 0,
        rope=rope_of(config, ropes.section("sliding_attention" if is_sliding else "full_attention"), heads.head_dim),
        has_head_norms=True,
        has_value_norm=True,
        values_are_keys=values_are_keys,
    )


def _mlp(config: Config, width: int) -> Mlp | Experts:
    dense = Mlp(size=width * config.count("intermediate_size"), activation="gelu_tanh")
    if not config.flag("enable_moe_block"):
        return dense
    num_experts = config.count("num_experts")
    return Experts(
        expert=replace(dense, size=config.count("moe_intermediate_size")),
        num_experts=num_experts,
        num_routed=config.count("top_k_experts", most=num_experts),
        shared=dense,
        has_own_norms=True,
    )


def _assistant(config: Config) -> ModelSpec:
    text = Config({**config.section("text_defaults"), **config.section("text_config")})
    shared = {"num_kv_shared_layers": text.num_layers, "tie_word_embeddings": config.flag("tie_word_embeddings")}
    model = _describe(Config({**text.fields, **shared, "model_type": config.get("model_type")}))
    num_clusters = config.count("num_centroids") if config.flag("use_ordered_embeddings") else 0
    if num_clusters and model.vocab_size % num_clusters:
        raise invalid("num_centroids", num_clusters, f"a divisor of the {model.vocab_size} tokens")
    head = Assistant(
        target_hidden_size=config.count("backbone_hidden_size"),
        num_clusters=num_clusters,
        num_chosen_clusters=num_clusters and config.count("centroid_intermediate_top_k", most=num_clusters),
    )
    return replace(model, drafts_as=head, logit_cap=0.0)


DEFAULT_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
DEFAULTS = {
    **gemma3.SHARED_DEFAULTS,
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
}
UNIFIED_DEFAULTS = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262144}  # 12B
UNIFIED_ASSISTANT_DEFAULTS = {"backbone_hidden_size": 3840, "text_defaults": DEFAULTS | UNIFIED_DEFAULTS}
SOURCES = (
    *decoder.EMBEDDINGS,
    *gemma3.NORMS,
    Source("layer_scalar", "output_scale"),
    *decoder.ATTENTION,
    *decoder.MLP,
    Source("embed_tokens_per_layer", "layer_embedding"),
    Source("per_layer_model_projection", "layer_projection"),
    Source("per_layer_projection_norm", "layer_norm"),
    Source("per_layer_input_gate", "input_gate"),
    Source("per_layer_projection", "input_down"),
    Source("post_per_layer_input_norm", "input_norm"),
    *(Source(f"mlp.{part}_proj", f"shared.{part}") for part in ("gate", "up", "down")),
    Source("router.proj", "router"),
    Source("router.scale", "router_norm"),
    Source("router.per_expert_scale", "expert_scales"),
    Source("pre_feedforward_layernorm_2", "experts_norm"),
    Source("post_feedforward_layernorm_2", "experts_post_norm"),
    Source("post_feedforward_layernorm_1", "shared_post_norm"),
    *decoder.expert_sources(""),
    *(Source(f"experts.switch_glu.{part}_proj", f"experts.{part}") for part in ("gate", "up", "down")),  # MLX's
)

GEMMA4 = Family(describe=_describe, defaults=DEFAULTS, sources=SOURCES)
ASSISTANT = Family(
    describe=_assistant,
    defaults={
        "text_defaults": DEFAULTS,
        "backbone_hidden_size": 1536,
        "num_centroids": 2048,
        "centroid_intermediate_top_k": 32,
        "tie_word_embeddings": True,
        "max_position_embeddings": 2**31 - 1,  # a head has its target's context
    },
    sources=(
        *SOURCES,
        Source("pre_projection", "join"),
        Source("post_projection", "unjoin"),
        Source("masked_embedding.centroids", "centroids"),
        Source("masked_embedding.token_ordering", "token_order", is_index=True),
    ),
)
