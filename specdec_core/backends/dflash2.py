"""What DFlash2 adds to a DFlash head. `BlockConv` and `DFlash` in `models/` say what each part computes."""

import torch
import torch.nn.functional as F

from specdec_core.backends.network import Builder, Function
from specdec_core.weights.interface import read_float32

# Taken off a token that is not a candidate. Those keep their order, since a grammar may allow no candidate.
NON_CANDIDATE_PENALTY = 1e4


class BlockConvolution:
    """Lets each slot read the slots just before it, on the way into a sublayer and on the way out."""

    def __init__(self, builder: Builder, name: str, block_size: int) -> None:
        self._base = read_float32(builder.weights, f"{name}_base").to(builder.device)
        self._project, self._block_size = builder.linear(f"{name}_projection"), block_size

    def around(self, sublayer: Function, x: torch.Tensor) -> torch.Tensor:
        """`x` holds whole blocks, one after another."""
        _, num_taps, hidden_size = self._base.shape
        by_group = self._project(x).unflatten(1, (2, num_taps, -1))
        by_channel = by_group.repeat_interleave(hidden_size // by_group.shape[-1], dim=-1)
        entering, leaving = (self._base + by_channel).unbind(1)
        return self._convolve(sublayer(self._convolve(x, entering)), leaving)

    def _convolve(self, x: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
        """`kernels` is [slots, taps, channels]. Tap t reads the slot t places earlier, or zeros before the block."""
        blocks = x.unflatten(0, (-1, self._block_size))
        delayed = [F.pad(blocks, (0, 0, tap, 0))[:, : self._block_size] for tap in range(kernels.shape[1])]
        return (torch.stack(delayed, dim=2).flatten(0, 1) * kernels).sum(1).to(x.dtype)


class Selector:
    """Rescores a slot's likeliest tokens by how well each follows the guess before it."""

    def __init__(self, builder: Builder, num_candidates: int) -> None:
        self._num_candidates, self._project = num_candidates, builder.linear("selector_projection")
        self._predecessors = builder.embedding("predecessors").look_up
        self._successors = builder.embedding("successors").look_up

    def __call__(self, logits: torch.Tensor, states: torch.Tensor, previous_ids: torch.Tensor) -> torch.Tensor:
        scores, candidates = logits.topk(self._num_candidates)
        queries = self._predecessors(previous_ids).float() * self._project(states)
        keys = self._successors(candidates.flatten()).unflatten(0, candidates.shape)
        return (logits - NON_CANDIDATE_PENALTY).scatter_(1, candidates, scores + (keys * queries[:, None]).sum(2))
