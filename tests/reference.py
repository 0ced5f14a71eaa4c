"""What `models/spec.py` says a model computes, written plainly, to hold a spec and its weights against transformers."""

import torch
import torch.nn.functional as F

from specdec_core.loading.selftest import row_errors
from specdec_core.models.layers import Attention, DeltaNet, Experts, Mlp, ShortConv
from specdec_core.weights.interface import read_float32, read_optional


class Reference:
    """One sequence, with no cache. Every x is [tokens, channels]."""

    def __init__(self, spec, weights):
        self.spec = spec
        self.weights = weights
        self.kv = {}  # by the layer's prefix

    def logits(self, token_ids):
        return self.head(self.hidden(token_ids))

    def head(self, hidden):
        logits = self.linear("head" if "head" in self.weights else "embedding", hidden) * self.spec.logit_scale
        return self.spec.logit_cap * (logits / self.spec.logit_cap).tanh() if self.spec.logit_cap else logits

    def hidden(self, token_ids):
        x = self.tensor("embedding")[token_ids] * self.spec.embedding_scale
        if self.spec.num_positions:
            x += self.tensor("positions")[: len(x)]
        if size := self.spec.layer_input_size:
            projected = (self.linear("layer_projection", x) / x.shape[1] ** 0.5).unflatten(1, (-1, size))
            own = self.tensor("layer_embedding")[token_ids].unflatten(1, (-1, size)) * size**0.5
            inputs = (self.norm("layer_norm", projected) + own) / 2**0.5
        for index, layer in enumerate(self.spec.layers):
            prefix = f"layers.{index}."
            x = self.layer(prefix, layer, x)
            if size:
                gate = F.gelu(self.linear(f"{prefix}input_gate", x), approximate="tanh")
                x = x + self.norm(f"{prefix}input_norm", self.linear(f"{prefix}input_down", gate * inputs[:, index]))
            if layer.has_output_scale:
                x = x * self.tensor(f"{prefix}output_scale")
        return self.norm("norm", x)

    def mtp_hidden(self, next_ids, hidden):
        embedded = self.norm("mtp.0.embedding_norm", self.tensor("embedding")[next_ids])
        x = self.linear("mtp.0.join", torch.cat([embedded, self.norm("mtp.0.hidden_norm", hidden)], 1))
        return self.norm("mtp.0.norm", self.layer("mtp.0.", self.spec.mtp_layers[0], x))

    def tensor(self, name):
        return read_float32(self.weights, name)

    def linear(self, name, x):
        return F.linear(x, self.tensor(name), read_optional(self.weights, f"{name}.bias"))

    def norm(self, name, x):
        if self.spec.norm == "rms":
            return F.rms_norm(x, x.shape[-1:], self.tensor(name), self.spec.norm_eps)
        return F.layer_norm(x, x.shape[-1:], self.tensor(name), self.tensor(f"{name}.bias"), self.spec.norm_eps)

    def layer(self, prefix, layer, x):
        attend = {Attention: self.attention, DeltaNet: self.delta_net, ShortConv: self.short_conv}[type(layer.mixer)]
        mlp = {Mlp: self.mlp, Experts: self.experts}[type(layer.mlp)]
        for name, block, part in (("attention", attend, layer.mixer), ("mlp", mlp, layer.mlp)):
            self.residual = x
            y = block(prefix, part, self.norm(f"{prefix}{name}_norm", x))
            x = x + self.spec.residual_scale * (
                self.norm(f"{prefix}{name}_post_norm", y) if layer.has_post_norms else y
            )
        return x

    def attention(self, prefix, spec, x):
        def heads(name, norm=None):
            y = self.linear(prefix + name, x).unflatten(1, (-1, spec.head_dim))
            y = self.norm(prefix + norm, y) if norm and spec.has_head_norms else y
            return rotate(spec.rope, y) if norm and spec.rope else y

        if spec.kv_layer is None:
            v = heads(spec.projections[2])
            v = F.rms_norm(v, v.shape[-1:], eps=self.spec.norm_eps) if spec.has_value_norm else v
            self.kv[prefix] = heads("key", "key_norm"), v
        q, (k, v) = (
            heads("query", "query_norm"),
            self.kv[prefix if spec.kv_layer is None else f"layers.{spec.kv_layer}."],
        )
        age = torch.arange(len(x))[:, None] - torch.arange(len(x))
        mask = (age >= 0) & (age < (spec.window or len(x)))
        q, k, v = (each.transpose(0, 1) for each in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale, enable_gqa=True).transpose(0, 1).flatten(1)
        if spec.has_sinks:
            scores = (q @ k.repeat_interleave(len(q) // len(k), 0).mT * spec.scale).masked_fill(~mask, -torch.inf)
            kept = (scores.logsumexp(2).T - self.tensor(f"{prefix}sinks")).sigmoid()
            y = y * kept.repeat_interleave(spec.head_dim, 1)
        if spec.has_output_gate:
            y = y * self.linear(f"{prefix}output_gate", x).sigmoid()
        return self.linear(f"{prefix}output", y)

    def delta_net(self, prefix, spec, x):
        mixed = F.pad(self.linear(f"{prefix}delta_qkv", x).T, (spec.conv_size - 1, 0))
        mixed = F.silu(F.conv1d(mixed, self.tensor(f"{prefix}delta_conv")[:, None], groups=spec.conv_dim)).T
        q, k, v = mixed.tensor_split([spec.num_key_heads * spec.key_dim * n for n in (1, 2)], dim=1)
        q, k = (each.unflatten(1, (-1, spec.key_dim)) for each in (q, k))
        q, k = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        q, k = (each.repeat_interleave(spec.num_value_heads // spec.num_key_heads, dim=1) for each in (q, k))
        v = v.unflatten(1, (-1, spec.value_dim))
        beta = self.linear(f"{prefix}delta_beta", x).sigmoid()
        step = F.softplus(self.linear(f"{prefix}delta_alpha", x) + self.tensor(f"{prefix}delta_step"))
        decay = (self.tensor(f"{prefix}delta_rate") * step).exp()
        state, outputs = torch.zeros(spec.num_value_heads, spec.key_dim, spec.value_dim), []
        for t in range(len(x)):
            state = state * decay[t, :, None, None]
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) * spec.key_dim**-0.5)
        y = self.norm(f"{prefix}delta_norm", torch.stack(outputs)).flatten(1)
        return self.linear(f"{prefix}output", y * F.silu(self.linear(f"{prefix}output_gate", x)))

    def short_conv(self, prefix, spec, x):
        gated = F.pad((self.linear(f"{prefix}key", x) * self.linear(f"{prefix}value", x)).T, (spec.conv_size - 1, 0))
        mixed = F.conv1d(gated, self.tensor(f"{prefix}conv")[:, None], groups=spec.size).T
        return self.linear(f"{prefix}output", self.linear(f"{prefix}query", x) * mixed)

    def mlp(self, prefix, spec, x):
        activate = F.silu if spec.activation == "silu" else lambda y: F.gelu(y, approximate="tanh")
        up = self.linear(f"{prefix}up", x)
        if spec.clamp:
            up = up.clamp(-spec.clamp, spec.clamp) + 1
            activate = lambda y: F.silu(spec.alpha * y.clamp(max=spec.clamp)) / spec.alpha  # noqa: E731
        y = activate(self.linear(f"{prefix}gate", x)) * up if spec.is_gated else activate(up)
        return self.linear(f"{prefix}down", y)

    def experts(self, prefix, spec, x):
        routed = given = x
        if spec.has_own_norms:
            routed = self.norm(f"{prefix}router_norm", self.residual) / x.shape[1] ** 0.5
            given = self.norm(f"{prefix}experts_norm", self.residual)
        shares, chosen = self.linear(f"{prefix}router", routed).softmax(1).topk(spec.num_routed)
        if spec.renormalises:
            shares = shares / shares.sum(1, keepdim=True)
        if spec.has_own_norms:
            shares = shares * self.tensor(f"{prefix}expert_scales")[chosen]
        y = sum(
            (shares * (chosen == index)).sum(1, keepdim=True)
            * self.mlp(f"{prefix}experts.{index}.", spec.expert, given)
            for index in chosen.unique().tolist()
        )
        if spec.has_own_norms:
            shared = self.mlp(f"{prefix}shared.", spec.shared, x)
            return self.norm(f"{prefix}experts_post_norm", y) + self.norm(f"{prefix}shared_post_norm", shared)
        if spec.shared:
            y = y + self.linear(f"{prefix}shared_router", x).sigmoid() * self.mlp(f"{prefix}shared.", spec.shared, x)
        return y


def rotate(rope, heads):
    half = len(rope.frequencies)
    angles = torch.arange(len(heads))[:, None, None] * torch.tensor(rope.frequencies)
    cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
    first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)


def mtp_shapes(spec):
    for prefix, layer in spec.named_mtp_layers.items():
        for name, tensor in (spec.layer_tensors(layer) | spec.mtp_tensors()).items():
            yield from ((prefix + each, tensor.shape) for each in tensor.names(name))


def relative_error(logits, expected):
    return float(row_errors(logits, expected).max())
