"""The tensors that a `ModelSpec` calls for, biases aside, with their shapes."""

from collections.abc import Iterator

from specdec_core.models.spec import Attention, DeltaNet, Experts, Layer, Mlp, ModelSpec

Shape = tuple[int, ...]


def tensor_shapes(spec: ModelSpec) -> Iterator[tuple[str, Shape]]:
    """Those of the model itself. They come one by one, so that a check ends early on an absurd number of experts."""
    yield from ((name, shape) for name, shape in outer_shapes(spec).items() if name != "head" or not spec.is_tied)
    for index, layer in enumerate(spec.layers):
        yield from _in_full(f"layers.{index}", layer, layer_shapes(spec, layer))


def mtp_tensor_shapes(spec: ModelSpec) -> Iterator[tuple[str, Shape]]:
    for index, layer in enumerate(spec.mtp_layers):
        yield from _in_full(f"mtp.{index}", layer, layer_shapes(spec, layer) | mtp_shapes(spec))


def outer_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """With the head, even if it is tied."""
    table = (spec.vocab_size, spec.hidden_size)
    positions = {"positions": (spec.num_positions, spec.hidden_size)} if spec.num_positions else {}
    return {"embedding": table, **positions, "norm": (spec.hidden_size,), "head": table}


def mtp_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """What an MTP layer has besides a layer's own."""
    size = spec.hidden_size
    return {"join": (size, 2 * size), "embedding_norm": (size,), "hidden_norm": (size,), "norm": (size,)}


def layer_shapes(spec: ModelSpec, layer: Layer) -> dict[str, Shape]:
    """Without the layer's prefix, and with `experts.up` for each expert's `up`."""
    size, attention, mlp = spec.hidden_size, layer.attention, layer.mlp
    norms = ["attention_norm", "mlp_norm", *(["attention_post_norm", "mlp_post_norm"] if layer.has_post_norms else [])]
    return {
        **dict.fromkeys(norms, (size,)),
        **(_attention(attention, size) if isinstance(attention, Attention) else _delta_net(attention, size)),
        **(_mlp(mlp, size) if isinstance(mlp, Mlp) else _experts(mlp, size)),
    }


def _in_full(prefix: str, layer: Layer, shapes: dict[str, Shape]) -> Iterator[tuple[str, Shape]]:
    for name, shape in shapes.items():
        if isinstance(layer.mlp, Experts) and name.startswith("experts."):
            part = name.removeprefix("experts.")
            yield from ((f"{prefix}.experts.{index}.{part}", shape) for index in range(layer.mlp.num_experts))
        else:
            yield f"{prefix}.{name}", shape


def _attention(attention: Attention, size: int) -> dict[str, Shape]:
    queries, keys = attention.num_heads * attention.head_dim, attention.num_kv_heads * attention.head_dim
    shapes: dict[str, Shape] = {
        "query": (queries, size),
        "key": (keys, size),
        "value": (keys, size),
        "output": (size, queries),
    }
    if attention.has_head_norms:
        shapes |= dict.fromkeys(["query_norm", "key_norm"], (attention.head_dim,))
    if attention.has_output_gate:
        shapes["output_gate"] = (queries, size)
    return shapes


def _delta_net(net: DeltaNet, size: int) -> dict[str, Shape]:
    values = net.num_value_heads * net.value_dim
    return {
        "delta_qkv": (net.conv_dim, size),
        "delta_beta": (net.num_value_heads, size),
        "delta_alpha": (net.num_value_heads, size),
        "output_gate": (values, size),
        "output": (size, values),
        "delta_conv": (net.conv_dim, net.conv_size),
        "delta_norm": (net.value_dim,),
        "delta_rate": (net.num_value_heads,),
        "delta_step": (net.num_value_heads,),
    }


def _mlp(mlp: Mlp, size: int, prefix: str = "") -> dict[str, Shape]:
    gate = {f"{prefix}gate": (mlp.size, size)} if mlp.is_gated else {}
    return {**gate, f"{prefix}up": (mlp.size, size), f"{prefix}down": (size, mlp.size)}


def _experts(experts: Experts, size: int) -> dict[str, Shape]:
    shapes = {"router": (experts.num_experts, size), **_mlp(experts.expert, size, "experts.")}
    if experts.shared:
        shapes |= {"shared_router": (1, size), **_mlp(experts.shared, size, "shared.")}
    return shapes
