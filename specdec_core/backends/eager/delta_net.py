"""The gated delta rule. For each head, with a state S of [key_dim, value_dim], at each token:

S = decay * S;    update = beta * (value - key @ S);    S = S + outer(key, update);    output = query @ S
"""

import torch
import torch.nn.functional as F

from specdec_core.backends.eager.loader import ForwardContext, Loader
from specdec_core.models.layers import DeltaNet

CHUNK_SIZE = 64  # tokens. A chunk costs its length squared
UNIT_LENGTH_EPS = 1e-6  # whatever the model's norms use


class EagerDeltaNet:
    """A gated delta net. The matrix products take the whole batch, and the recurrence is in float32."""

    def __init__(self, spec: DeltaNet, index: int, loader: Loader) -> None:
        self.spec, self.index, self.kernels = spec, index, loader.kernels
        self.inputs = loader.linear(*spec.input_matrices)
        self.constants = tuple(map(loader.float32, ("delta_conv", "delta_rate", "delta_step")))
        self.norm = loader.norm("delta_norm")
        self.output_gate = loader.linear("output_gate")
        self.output = loader.linear_out("output")

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        heads = self.kernels.recurrence(self, self.inputs(x), context.batch)
        y = self.kernels.ops.norm(heads.flatten(0, 1), self.norm).view(len(x), -1)
        return self.output((y * F.silu(self.output_gate(x).float())).to(x.dtype))

    def rule(self, inputs: torch.Tensor, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        spec, (conv, rate, step) = self.spec, self.constants
        qkv = F.silu((inputs[:, : spec.conv_dim].float().unfold(0, spec.conv_size, 1) * conv).sum(-1))
        beta, alpha = inputs[spec.conv_size - 1 :, spec.conv_dim :].float().chunk(2, dim=1)
        qk, values = qkv.tensor_split([2 * spec.num_key_heads * spec.key_dim], dim=1)
        qk = qk.unflatten(1, (-1, spec.key_dim)).transpose(0, 1)
        qk = qk * (qk.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()
        queries, keys = qk.repeat_interleave(spec.num_value_heads // spec.num_key_heads, dim=0).chunk(2)
        outputs, state = delta_rule(
            queries * spec.key_dim**-0.5,
            keys,
            values.unflatten(1, (-1, spec.value_dim)).transpose(0, 1),
            beta.sigmoid().T[..., None],
            (rate * F.softplus(alpha + step)).T[..., None],
            matrix,
        )
        return outputs.transpose(0, 1), state


def delta_rule(
    queries: torch.Tensor,  # [heads, num_tokens, key_dim], like the keys
    keys: torch.Tensor,
    values: torch.Tensor,  # [heads, num_tokens, value_dim]
    betas: torch.Tensor,  # [heads, num_tokens, 1], like the decays
    log_decays: torch.Tensor,
    state: torch.Tensor,  # [heads, key_dim, value_dim]; left as it is
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs and the last state.

    An update is linear in the earlier ones of its chunk, so one triangular solve finds them all.
    """
    outputs = []
    chunks = (x.split(CHUNK_SIZE, dim=1) for x in (queries, keys, values, betas, log_decays))
    for query, key, value, beta, log_decay in zip(*chunks, strict=True):
        total = log_decay.cumsum(1)
        since_start = total.exp()
        between = (total - total.mT).tril().exp().tril()  # [heads, t, s]: the decay from token s to token t
        updates = torch.linalg.solve_triangular(
            beta * between * (key @ key.mT),
            beta * (value - since_start * (key @ state)),
            upper=False,
            unitriangular=True,
        )
        outputs.append(since_start * (query @ state) + (between * (query @ key.mT)) @ updates)
        state = since_start[:, -1:] * state + (key.mT * between[:, -1:]) @ updates
    return torch.cat(outputs, dim=1), state
