"""Routing tokens through a mixture of experts, in plain torch."""

from collections.abc import Callable

import torch


def mix_experts(
    x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor, run: Callable[[int, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The weighted sum of each token's experts. `run(expert, rows)` is called once for each expert that has tokens.

    `chosen` and `shares` are [num_tokens, experts for a token].
    """
    order = chosen.flatten().argsort()
    groups = x[order // chosen.shape[1]].split(chosen.flatten().bincount().tolist())
    outputs = torch.cat([run(expert, rows) for expert, rows in enumerate(groups) if len(rows)])
    return (outputs[order.argsort()].unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)
