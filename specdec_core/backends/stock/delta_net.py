"""transformers' delta net on a ragged batch."""

import importlib
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from specdec_core.backends.recurrent import LayerState, RecurrentStep

CHUNK_SIZE = 64


class RaggedDeltaNet(torch.nn.Module):
    """Stands in for transformers' layer: projections run on the whole batch, the recurrence on each sequence."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self._delta_rule = importlib.import_module(type(layer).__module__).torch_chunk_gated_delta_rule
        self._overlap = layer.conv_kernel_size - 1
        self.state_bytes = 4 * (layer.value_dim * layer.head_k_dim + self._overlap * layer.conv_dim)

    def forward(self, hidden_states: torch.Tensor, *, paged: Any, **_: Any) -> torch.Tensor:
        layer, batch, x = self.layer, paged.batch, hidden_states[0]
        inputs = torch.cat([layer.in_proj_qkv(x), layer.in_proj_b(x), layer.in_proj_a(x)], dim=-1)
        spans = zip(batch.recurrent, pairwise(batch.starts.tolist()), strict=True)
        mixed = torch.cat([self._advance(step, int(batch.positions[a]), inputs[a:b]) for step, (a, b) in spans])
        gated = layer.norm(mixed.reshape(-1, layer.head_v_dim), layer.in_proj_z(x).reshape(-1, layer.head_v_dim))
        return layer.out_proj(gated.reshape(1, len(x), -1))

    def _advance(self, step: RecurrentStep, position: int, new: torch.Tensor) -> torch.Tensor:
        index = self.layer.layer_idx
        state = step.before.get(index) or LayerState(0, None, new.new_zeros(self._overlap, new.shape[1]))
        inputs = torch.cat([state.inputs[: self._overlap + position - state.length], new])  # rejected guesses go here
        length, matrix, outputs = state.length, state.matrix, []
        for stop in sorted({step.snapshot_length or length, step.final_length, position + len(new)}):
            if stop > length:
                output, matrix = self._run(inputs[: self._overlap + stop - length], matrix)
                outputs.append(output)
                length, inputs = stop, inputs[stop - length :]
            if stop == step.snapshot_length:
                step.snapshot[index] = LayerState(stop, matrix, inputs[: self._overlap].clone())
            if stop == step.final_length:
                step.after[index] = LayerState(stop, matrix, inputs.clone())
        return torch.cat(outputs)[-len(new) :]

    def _run(self, inputs: torch.Tensor, matrix: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Continue from `matrix` over all but the first `_overlap` rows of `inputs`."""
        layer, count = self.layer, len(inputs) - self._overlap
        qkv, b, a = inputs.split([layer.conv_dim, layer.num_v_heads, layer.num_v_heads], dim=-1)
        qkv = F.silu(F.conv1d(qkv.T[None], layer.conv1d.weight, groups=layer.conv_dim)[0].T)
        query, key, value = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
        group = layer.num_v_heads // layer.num_k_heads
        query, key = (x.reshape(1, count, -1, layer.head_k_dim).repeat_interleave(group, dim=2) for x in (query, key))
        output, matrix = self._delta_rule(
            query,
            key,
            value.reshape(1, count, -1, layer.head_v_dim),
            g=-layer.A_log.float().exp() * F.softplus(a[None, -count:].float() + layer.dt_bias),
            beta=b[None, -count:].sigmoid(),
            chunk_size=min(CHUNK_SIZE, count),
            initial_state=matrix,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return output[0], matrix
