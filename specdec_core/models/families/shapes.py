"""The tensors that a `ModelSpec` calls for, biases aside, with their shapes."""

from collections.abc import Iterator

from specdec_core.models.spec import Assistant, Attention, DeltaNet, Eagle3, Experts, Layer, Mlp, ModelSpec

Shape = tuple[int, ...]


def tensor_shapes(spec: ModelSpec) -> Iterator[tuple[str, Shape]]:
    """Those of the model itself. They come one by one, so that a check ends early on an absurd number of experts."""
    optional = (
        {"embedding", "token_offsets"} if isinstance(spec.drafts_as, Eagle3) else {"head"} if spec.is_tied else ()
    )
    yield from ((name, shape) for name, shape in outer_shapes(spec).items() if name not in optional)
    for index, layer in enumerate(spec.layers):
        yield from _in_full(f"layers.{index}", layer, layer_shapes(spec, layer))


def mtp_tensor_shapes(spec: ModelSpec) -> Iterator[tuple[str, Shape]]:
    for index, layer in enumerate(spec.mtp_layers):
        yield from _in_full(f"mtp.{index}", layer, layer_shapes(spec, layer) | mtp_shapes(spec))


def outer_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """With the head, even if it is tied."""
    size, table = spec.hidden_size, (spec.vocab_size, spec.hidden_size)
    shapes: dict[str, Shape] = {"embedding": table, "norm": (size,), "head": table}
    if spec.num_positions:
        shapes["positions"] = (spec.num_positions, size)
    if width := spec.layer_input_size * len(spec.layers):
        shapes["layer_embedding"], shapes["layer_projection"] = (spec.vocab_size, width), (width, size)
        shapes["layer_norm"] = (spec.layer_input_size,)
    if isinstance(head := spec.drafts_as, Eagle3):
        width = head.target_hidden_size * len(head.tapped_layers)
        shapes |= {"join": (size, width), "head": (head.num_draft_tokens, size)}
        shapes |= {f"join_norm{index}": (width // head.num_join_norms,) for index in range(head.num_join_norms)}
        shapes["token_offsets"] = (head.num_draft_tokens,)
    elif isinstance(head, Assistant):
        shapes |= {"join": (size, 2 * head.target_hidden_size), "unjoin": (head.target_hidden_size, size)}
        if head.num_clusters:
            shapes |= {"centroids": (head.num_clusters, size), "token_order": (spec.vocab_size,)}
    return shapes


def mtp_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """What an MTP layer has besides a layer's own."""
    size = spec.hidden_size
    return {"join": (size, 2 * size), "embedding_norm": (size,), "hidden_norm": (size,), "norm": (size,)}


def layer_shapes(spec: ModelSpec, layer: Layer) -> dict[str, Shape]:
    """Without the layer's prefix, and with `experts.up` for each expert's `up`."""
    size, attention, mlp = spec.hidden_size, layer.attention, layer.mlp
    norms = ["attention_norm", "mlp_norm", *(["attention_post_norm", "mlp_post_norm"] if layer.has_post_norms else [])]
    shapes = {
        **dict.fromkeys(norms, (size,)),
        **(_attention(attention, size) if isinstance(attention, Attention) else _delta_net(attention, size)),
        **(_mlp(mlp, size) if isinstance(mlp, Mlp) else _experts(mlp, size)),
    }
    if inputs := spec.layer_input_size:
        shapes |= {"input_gate": (inputs, size), "input_down": (size, inputs), "input_norm": (size,)}
    if layer.has_output_scale:
        shapes["output_scale"] = (1,)
    return shapes


def _in_full(prefix: str, layer: Layer, shapes: dict[str, Shape]) -> Iterator[tuple[str, Shape]]:
    for name, shape in shapes.items():
        if isinstance(layer.mlp, Experts) and name.startswith("experts."):
            part = name.removeprefix("experts.")
            yield from ((f"{prefix}.experts.{index}.{part}", shape) for index in range(layer.mlp.num_experts))
        else:
            yield f"{prefix}.{name}", shape


def _attention(attention: Attention, size: int) -> dict[str, Shape]:
    queries, keys = attention.num_heads * attention.head_dim, attention.num_kv_heads * attention.head_dim
    own, inputs = attention.projections[1:], attention.num_inputs or size
    shapes: dict[str, Shape] = {"query": (queries, inputs), **dict.fromkeys(own, (keys, inputs))}
    shapes["output"] = (size, queries)
    if attention.has_head_norms:
        shapes |= dict.fromkeys(["query_norm", "key_norm"] if own else ["query_norm"], (attention.head_dim,))
    if attention.num_inputs:
        shapes["hidden_norm"] = (size,)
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
        shapes |= _mlp(experts.shared, size, "shared.")
    if experts.has_own_norms:
        shapes |= dict.fromkeys(["router_norm", "experts_norm", "experts_post_norm", "shared_post_norm"], (size,))
        shapes["expert_scales"] = (experts.num_experts,)
    elif experts.shared:
        shapes["shared_router"] = (1, size)
    return shapes
