"""Where each tensor of a ModelSpec lies in a GGUF file, and how llama.cpp's converter has reordered it.

The converter has already done what `ModelSpec` asks of the values: it adds the 1 to the norms that leave it out, and
stores a delta net's rate rather than its logarithm.
"""

import math
from dataclasses import dataclass

import numpy as np

from specdec_core.errors import ModelError
from specdec_core.models.families import shapes
from specdec_core.models.gguf.architectures import architecture_of
from specdec_core.models.gguf.header import Header, Tensor
from specdec_core.models.spec import Attention, DeltaNet, Experts, Layer, Mlp, ModelSpec

FLOAT_TYPES = ("F32", "F16", "BF16")
INTEGER_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")

NORM_NAMES = {
    "attention_norm": "attn_norm",
    "mlp_norm": "ffn_norm",
    "attention_post_norm": "post_attention_norm",
    "mlp_post_norm": "post_ffw_norm",
}
GEMMA4_NAMES = {
    "layer_embedding": "per_layer_token_embd.weight",
    "layer_projection": "per_layer_model_proj.weight",
    "layer_norm": "per_layer_proj_norm.weight",
    "input_gate": "inp_gate.weight",
    "input_down": "proj.weight",
    "input_norm": "post_norm.weight",
    "output_scale": "layer_output_scale.weight",
    "router_norm": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "experts_norm": "pre_ffw_norm_2.weight",
    "experts_post_norm": "post_ffw_norm_2.weight",
    "shared_post_norm": "post_ffw_norm_1.weight",
}
MTP_NORM_NAMES = {"embedding_norm": "nextn.enorm", "hidden_norm": "nextn.hnorm", "norm": "nextn.shared_head_norm"}


@dataclass(frozen=True, slots=True)
class Source:
    """The rows of a file's tensor that make one of ours. A stack of experts counts as one tall matrix."""

    tensor: Tensor
    shape: tuple[int, ...]  # ours
    first_row: int = 0
    row_order: np.ndarray | None = None  # our row i is the file's first_row + row_order[i]
    head_order: np.ndarray | None = None  # the columns are in heads of one size: our head i is the file's head_order[i]


def locate_tensors(header: Header, spec: ModelSpec) -> dict[str, Source]:
    """By our names. Raises `ModelError` for a tensor that is missing, misshapen or of a type that is not supported."""
    layout = _Layout(header, spec.hidden_size)
    layout.add("embedding", "token_embd", (spec.vocab_size, spec.hidden_size))
    layout.add("norm", "output_norm", (spec.hidden_size,))
    if not spec.is_tied:
        layout.add("head", "output", (spec.vocab_size, spec.hidden_size))
    if spec.num_positions:
        layout.add("positions", "position_embd", (spec.num_positions, spec.hidden_size))
    for index, layer in enumerate(spec.layers):
        layout.add_layer(f"layers.{index}.", f"blk.{index}.", layer)
        for name, shape in shapes.layer_shapes(spec, layer).items():
            if name in GEMMA4_NAMES:
                layout.add_exactly(f"layers.{index}.{name}", f"blk.{index}.{GEMMA4_NAMES[name]}", shape)
    for name, shape in shapes.outer_shapes(spec).items():
        if name in GEMMA4_NAMES:
            layout.add_exactly(name, GEMMA4_NAMES[name], shape)
    first_mtp = f"blk.{len(spec.layers)}."  # it holds what the MTP layers share
    for index, layer in enumerate(spec.mtp_layers):
        layout.add_layer(f"mtp.{index}.", f"blk.{len(spec.layers) + index}.", layer)
        layout.add(f"mtp.{index}.join", first_mtp + "nextn.eh_proj", (spec.hidden_size, 2 * spec.hidden_size))
        for ours, theirs in MTP_NORM_NAMES.items():
            layout.add(f"mtp.{index}.{ours}", first_mtp + theirs, (spec.hidden_size,))
    return layout.sources


class _Layout:
    """In each method, `ours` and `theirs` are a name or a prefix: that of `ModelSpec`, and that of the file."""

    def __init__(self, header: Header, hidden_size: int) -> None:
        self.sources: dict[str, Source] = {}
        self._header = header
        self._architecture = architecture_of(header.metadata)
        self._hidden_size = hidden_size

    def add(self, ours: str, theirs: str, shape: tuple[int, ...]) -> None:
        self._take(ours, self._find(theirs + ".weight", shape), shape)

    def add_exactly(self, ours: str, theirs: str, shape: tuple[int, ...]) -> None:
        self.sources[ours] = Source(self._find(theirs, shape), shape)

    def add_layer(self, ours: str, theirs: str, layer: Layer) -> None:
        for name, their_name in (NORM_NAMES | dict(self._architecture.tensor_names)).items():
            if layer.has_post_norms or "post" not in name:
                self.add(ours + name, theirs + their_name, (self._hidden_size,))
        if isinstance(layer.attention, Attention):
            self._add_attention(ours, theirs, layer.attention)
        else:
            self._add_delta_net(ours, theirs, layer.attention)
        if isinstance(layer.mlp, Mlp):
            self._add_mlp(ours, theirs + "ffn_{}", layer.mlp)
        else:
            self._add_experts(ours, theirs, layer.mlp)

    def _add_attention(self, ours: str, theirs: str, attention: Attention) -> None:
        head_dim = attention.head_dim
        size, kv_size = attention.num_heads * head_dim, attention.num_kv_heads * head_dim
        parts = {"attn_q": size * (1 + attention.has_output_gate), "attn_k": kv_size, "attn_v": kv_size}
        num_parts = len(set(attention.projections))
        query, *others = self._find_parts(theirs, dict(list(parts.items())[:num_parts]), fused="attn_qkv")
        query_order = key_order = None
        if self._architecture.pairs_rope_channels:
            query_order = _swapped(attention.num_heads, head_dim // 2, 2, 1)
            key_order = query_order[:kv_size]
        if attention.has_output_gate:  # each head's queries are followed by its gates
            query_order, gate_order = _swapped(1, attention.num_heads, 2, head_dim).reshape(2, size)
            self._take_rows(ours + "output_gate", query, size, gate_order)
        self._take_rows(ours + "query", query, size, query_order)
        for name, part, order in zip(("key", "value"), others, (key_order, None), strict=False):
            self._take_rows(ours + name, part, kv_size, order)
        self.add(ours + "output", theirs + "attn_output", (self._hidden_size, size))
        if attention.has_head_norms:
            self.add(ours + "query_norm", theirs + "attn_q_norm", (head_dim,))
        if attention.has_head_norms and others:
            self.add(ours + "key_norm", theirs + "attn_k_norm", (head_dim,))

    def _add_delta_net(self, ours: str, theirs: str, net: DeltaNet) -> None:
        num_heads, size = net.num_value_heads, net.num_value_heads * net.value_dim
        qkv, gate = self._find_parts(theirs, {"attn_qkv": net.conv_dim, "attn_gate": size}, fused="attn_qkv_gate")
        beta, alpha = self._find_parts(theirs, {"ssm_beta": num_heads, "ssm_alpha": num_heads}, fused="ssm_beta_alpha")

        # The file has the first value head of every key head, then the second of each, and so on.
        tiles = (1, num_heads // net.num_key_heads, net.num_key_heads)
        heads, values = _swapped(*tiles, 1), _swapped(*tiles, net.value_dim)
        channels = np.concatenate([np.arange(net.conv_dim - size), net.conv_dim - size + values])
        self._take_rows(ours + "delta_qkv", qkv, net.conv_dim, channels)
        self._take_rows(ours + "output_gate", gate, size, values)
        self._take_rows(ours + "delta_beta", beta, num_heads, heads)
        self._take_rows(ours + "delta_alpha", alpha, num_heads, heads)
        for name, their_name, shape, order in (
            ("delta_conv", "ssm_conv1d.weight", (net.conv_dim, net.conv_size), channels),
            ("delta_rate", "ssm_a", (num_heads,), heads),
            ("delta_step", "ssm_dt.bias", (num_heads,), heads),
        ):
            self.sources[ours + name] = Source(self._find(theirs + their_name, shape), shape, row_order=order)
        self.add(ours + "delta_norm", theirs + "ssm_norm", (net.value_dim,))
        output = self._find(theirs + "ssm_out.weight", (self._hidden_size, size))
        self.sources[ours + "output"] = Source(output, (self._hidden_size, size), head_order=heads)

    def _add_mlp(self, ours: str, theirs: str, mlp: Mlp) -> None:
        """`theirs` has a place for the name of the matrix."""
        if mlp.is_gated:  # Phi-3 keeps both in its `up`
            parts = {theirs.format("gate"): mlp.size, theirs.format("up"): mlp.size}
            gate, up = self._find_parts("", parts, fused=theirs.format("up"))
            self._take_rows(ours + "gate", gate, mlp.size)
            self._take_rows(ours + "up", up, mlp.size)
        else:
            self.add(ours + "up", theirs.format("up"), (mlp.size, self._hidden_size))
        self.add(ours + "down", theirs.format("down"), (self._hidden_size, mlp.size))

    def _add_experts(self, ours: str, theirs: str, experts: Experts) -> None:
        count, size, hidden_size = experts.num_experts, experts.expert.size, self._hidden_size
        self.add(ours + "router", theirs + "ffn_gate_inp", (count, hidden_size))
        parts = {"ffn_gate_exps": size, "ffn_up_exps": size}
        gate, up = self._find_parts(theirs, parts, fused="ffn_gate_up_exps", stack=(count,))
        down = self._find(theirs + "ffn_down_exps.weight", (count, hidden_size, size)), 0
        for name, (stack, first_row) in {"gate": gate, "up": up, "down": down}.items():
            shape = (hidden_size, size) if name == "down" else (size, hidden_size)
            stride = math.prod(stack.shape) // (count * shape[1])
            for index in range(count):
                self.sources[f"{ours}experts.{index}.{name}"] = Source(stack, shape, first_row + index * stride)
        if experts.shared and experts.has_own_norms:
            self._add_mlp(ours + "shared.", theirs + "ffn_{}", experts.shared)
        elif experts.shared:
            self._add_mlp(ours + "shared.", theirs + "ffn_{}_shexp", experts.shared)
            self.add(ours + "shared_router", theirs + "ffn_gate_inp_shexp", (1, hidden_size))

    def _find_parts(
        self, theirs: str, num_rows: dict[str, int], *, fused: str, stack: tuple[int, ...] = ()
    ) -> list[tuple[Tensor, int]]:
        """Matrices that read the hidden state, which a file may hold as one. For each, its tensor and first row."""
        has_parts = all(f"{theirs}{name}.weight" in self._header.tensors for name in num_rows)
        if has_parts or f"{theirs}{fused}.weight" not in self._header.tensors:
            shapes = {name: (*stack, size, self._hidden_size) for name, size in num_rows.items()}
            return [(self._find(f"{theirs}{name}.weight", shape), 0) for name, shape in shapes.items()]
        sizes = list(num_rows.values())
        tensor = self._find(f"{theirs}{fused}.weight", (*stack, sum(sizes), self._hidden_size))
        return [(tensor, sum(sizes[:index])) for index in range(len(sizes))]

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        metadata = self._header.metadata
        if (tensor := self._header.tensors.get(name)) is None:
            raise ModelError(f"{metadata.file_name} has no tensor {name}.")
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise metadata.invalid(name, f"of shape {tensor.shape}, where the header's sizes make it {shape}")
        if tensor.type.name not in FLOAT_TYPES + (INTEGER_TYPES if len(shape) > 1 and shape[-1] > 1 else ()):
            raise ModelError(
                f"{metadata.file_name}: {name} has the type {tensor.type.name}, which is not "
                f"supported. A matrix may be in {', '.join(FLOAT_TYPES + INTEGER_TYPES)}."
            )
        return tensor

    def _take_rows(self, ours: str, part: tuple[Tensor, int], num_rows: int, order: np.ndarray | None = None) -> None:
        self._take(ours, part[0], (num_rows, self._hidden_size), part[1], order)

    def _take(
        self, ours: str, tensor: Tensor, shape: tuple[int, ...], first_row: int = 0, order: np.ndarray | None = None
    ) -> None:
        """With its bias, if it has one."""
        self.sources[ours] = Source(tensor, shape, first_row, order)
        if (name := tensor.name.removesuffix("weight") + "bias") in self._header.tensors:
            self.sources[ours + ".bias"] = Source(self._find(name, tensor.shape[:1]), shape[:1], first_row, order)


def _swapped(outer: int, first: int, second: int, inner: int) -> np.ndarray:
    """The order that reads rows stored as [outer, first, second, inner] as [outer, second, first, inner]."""
    return (
        np.arange(outer * first * second * inner, dtype=np.int32)
        .reshape(outer, first, second, inner)
        .swapaxes(1, 2)
        .ravel()
    )
