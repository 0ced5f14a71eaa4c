"""The model's own log-probabilities, before any bias, penalty, filter or temperature."""

import functools
from collections.abc import Sequence

import torch

from specdec_core.backends.cuda.streams import Download
from specdec_core.request import LOWEST_LOGPROB, TokenLogprobs
from specdec_core.sampling.transfer import upload_ids


class Logprobs:
    """Computes, for each row of logits, the log-probability of one token and those of the `num_top` best."""

    def __init__(self, logits: torch.Tensor, token_ids: torch.Tensor, num_top: int) -> None:
        logprobs = logits.log_softmax(1).clamp_(min=LOWEST_LOGPROB)
        self._num_top = min(num_top, logits.shape[1])
        top = logprobs.topk(self._num_top)
        self._download = Download(
            torch.cat([logprobs.gather(1, token_ids[:, None]), top.values, top.indices.float()], 1)
        )

    def read(self, rows: range, num_top: int) -> list[TokenLogprobs]:
        first_id = 1 + self._num_top
        return [
            TokenLogprobs(
                row[0], tuple(zip(map(int, row[first_id : first_id + num_top]), row[1:first_id], strict=False))
            )
            for row in self._rows[rows.start : rows.stop]
        ]

    @functools.cached_property
    def _rows(self) -> list[list[float]]:
        return self._download.wait().tolist()


def score_tokens(logits: torch.Tensor, token_ids: Sequence[int], num_top: int) -> list[TokenLogprobs]:
    """The log-probabilities of given tokens, one for each row."""
    if not token_ids:
        return []
    return Logprobs(logits, upload_ids(token_ids, logits.device), num_top).read(range(len(token_ids)), num_top)
