"""GPT-2: learnt positions, layer norms, biases everywhere, and matrices stored as [inputs, outputs]."""

from specdec_core.models.families.config import MAX_HEAD_DIM, MAX_LAYERS, Config, UnknownVariant, invalid
from specdec_core.models.families.family import Family, Source
from specdec_core.models.layers import Attention, Layer, Mlp
from specdec_core.models.spec import ModelSpec


def _describe(config: Config) -> ModelSpec:
    if config.flag("add_cross_attention"):
        raise UnknownVariant
    hidden_size, num_heads = config.count("n_embd"), config.count("n_head")
    head_dim, remainder = divmod(hidden_size, num_heads)
    if remainder or head_dim > MAX_HEAD_DIM:
        raise invalid("n_head", num_heads, f"a divisor of {hidden_size} that leaves heads of at most {MAX_HEAD_DIM}")
    size = config.count("n_inner", 4 * hidden_size)
    mlp = Mlp(size=size, activation=config.activation("activation_function"), is_gated=False)

    def layer(index: int) -> Layer:
        scale = head_dim**-0.5 if config.flag("scale_attn_weights") else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        attention = Attention(num_heads=num_heads, num_kv_heads=num_heads, head_dim=head_dim, scale=scale)
        return Layer(mixer=attention, mlp=mlp)

    return ModelSpec(
        family="gpt2",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        layers=tuple(layer(index) for index in range(config.count("n_layer", most=MAX_LAYERS))),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon"),
        is_tied=config.flag("tie_word_embeddings"),
        num_positions=config.count("n_positions"),
    )


GPT2 = Family(
    describe=_describe,
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    layer_prefix="h",
    sources=(
        Source("wte", "embedding"),
        Source("wpe", "positions"),
        Source("lm_head", "head"),
        Source("ln_f", "norm", bias=True),
        Source("ln_1", "attention_norm", bias=True),
        Source("ln_2", "mlp_norm", bias=True),
        Source("attn.c_attn", "query key value", bias=True, is_transposed=True),
        Source("attn.c_proj", "output", bias=True, is_transposed=True),
        Source("mlp.c_fc", "up", bias=True, is_transposed=True),
        Source("mlp.c_proj", "down", bias=True, is_transposed=True),
    ),
)
