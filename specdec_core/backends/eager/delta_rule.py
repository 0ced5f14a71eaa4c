"""The gated delta rule. For each head, with a state S of [key_dim, value_dim], at each token:

S = decay * S;    update = beta * (value - key @ S);    S = S + outer(key, update);    output = query @ S
"""

import torch

CHUNK_SIZE = 64  # tokens. A chunk costs its length squared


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
