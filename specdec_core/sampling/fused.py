"""The draw of a batch's winners: in plain torch, or on a GPU in one kernel that has been held against that."""

import functools
import logging
import math
from collections.abc import Callable

import torch

from specdec_core.sampling import noise

logger = logging.getLogger(__name__)

TRIAL_SHAPE = (8, 5000)


def draw_in_torch(
    scores: torch.Tensor, tops: torch.Tensor, temperatures: torch.Tensor, floors: torch.Tensor, keys: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The noisy scores less each row's top, with -inf where the tempered score is under its floor, and the winners."""
    scores = scores - tops
    is_dropped = scores / temperatures.masked_fill(temperatures == 0, 1.0) < floors
    noisy = noise.gumbel(keys, scores.shape[1], scores.device).mul_(temperatures).add_(scores)
    return noisy, noisy.masked_fill_(is_dropped, -math.inf).max(1).indices


def kernel(device: torch.device) -> Callable[..., tuple[torch.Tensor, torch.Tensor]] | None:
    if device.type != "cuda" or fault(device):
        return None
    from specdec_core.backends.cuda.sampling import draw

    return draw


@functools.cache
def fault(device: torch.device) -> str | None:
    """A note for the operator, unless the kernel agrees with plain torch on this device."""
    scores = torch.randn(TRIAL_SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
    temperatures = torch.linspace(0, 2, len(scores), device=device)[:, None]
    keys = torch.tensor([noise.position_key(0, 0, row) for row in range(len(scores))], dtype=torch.int32, device=device)
    arguments = (scores, scores.amax(1, keepdim=True), temperatures, torch.full_like(temperatures, -3), keys)
    try:
        from specdec_core.backends.cuda.sampling import draw

        torch.testing.assert_close(draw(*arguments), draw_in_torch(*arguments), rtol=1e-3, atol=1e-3)
    except Exception as error:  # Triton has many kinds
        logger.debug("The sampling kernel failed", exc_info=True)
        return f"The fast kernel for sampling is off: {type(error).__name__}."
    return None
