"""The model's own log-probabilities, before any bias, penalty, filter or temperature."""

from collections.abc import Sequence
from typing import Any

import torch

from specdec_core.request import TokenLogprobs
from specdec_core.sampling.transfer import download, upload

# Stands for minus infinity, which JSON cannot carry.
LOWEST_LOGPROB = -9999.0


def logprob_columns(logits: torch.Tensor, token_ids: torch.Tensor, num_top: int) -> dict[str, torch.Tensor]:
    logprobs = logits.log_softmax(1).clamp_(min=LOWEST_LOGPROB)
    top = logprobs.topk(min(max(num_top, 1), logits.shape[1]))
    return {"logprob": logprobs.gather(1, token_ids[:, None])[:, 0], "top_ids": top.indices, "top": top.values}


def read_logprobs(columns: dict[str, list[Any]], rows: range, num_top: int) -> list[TokenLogprobs]:
    """Read downloaded `logprob_columns`."""
    return [
        TokenLogprobs(
            columns["logprob"][row],
            tuple(zip(map(int, columns["top_ids"][row][:num_top]), columns["top"][row][:num_top], strict=True)),
        )
        for row in rows
    ]


def score_tokens(logits: torch.Tensor, token_ids: Sequence[int], num_top: int) -> list[TokenLogprobs]:
    """The log-probabilities of given tokens, one for each row."""
    if not token_ids:
        return []
    columns = logprob_columns(logits, upload(token_ids, torch.long, logits.device), num_top)
    return read_logprobs(download(columns), range(len(token_ids)), num_top)
