"""The one pipeline that turns a row of logits into a token: argmax(adjusted logits / temperature + shared noise)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specdec_core.request import TokenLogprobs
from specdec_core.sampling import filters, noise
from specdec_core.sampling.logprobs import logprob_columns, read_logprobs
from specdec_core.sampling.state import SamplingState
from specdec_core.sampling.transfer import download, upload

# Top-p sorts this many scores. Sorting a whole vocabulary costs as much as a draft step, and is needed only when the
# nucleus and the winner both lie beyond them.
NUCLEUS_WINDOW = 256


@dataclass(frozen=True, slots=True)
class Query:
    """One sequence's rows. The last follows all the guesses: a target asks for one more row than it has guesses,
    and a drafter for one row."""

    state: SamplingState
    guesses: Sequence[int] = ()
    num_rows: int = 1
    num_logprobs: int | None = None

    @property
    def positions(self) -> range:
        end = self.state.length + len(self.guesses) + 1
        return range(end - self.num_rows, end)


@dataclass(frozen=True, slots=True)
class Picks:
    """One entry for each row of a query."""

    token_ids: list[int]
    confidences: list[float]  # empty unless asked for
    logprobs: list[TokenLogprobs] | None


def pick(logits: torch.Tensor, queries: Sequence[Query], *, with_confidence: bool = False) -> list[Picks]:
    """Pick a token for each row of `logits`, which is left as it is, with one copy from the device."""
    if not queries:
        return []
    ends = itertools.accumulate(query.num_rows for query in queries)
    spans = [range(end - query.num_rows, end) for query, end in zip(queries, ends, strict=True)]
    scores = _adjust(logits, queries, spans)
    num_top = max((query.num_logprobs for query in queries if query.num_logprobs is not None), default=None)

    for window in (NUCLEUS_WINDOW, logits.shape[1]):
        on_device = _choose(scores, queries, window, with_confidence)
        if num_top is not None:
            on_device |= logprob_columns(logits, on_device["token_id"], num_top)
        columns = download(on_device)
        if not any(columns.get("is_unsure", ())):
            break

    return [
        Picks(
            [int(columns["token_id"][row]) for row in rows],
            [columns["confidence"][row] for row in rows] if with_confidence else [],
            None if query.num_logprobs is None else read_logprobs(columns, rows, query.num_logprobs),
        )
        for query, rows in zip(queries, spans, strict=True)
    ]


def _adjust(logits: torch.Tensor, queries: Sequence[Query], spans: Sequence[range]) -> torch.Tensor:
    if not any(query.state.changes_logits for query in queries):
        return logits
    scores = logits.clone()
    for query, rows in zip(queries, spans, strict=True):
        query.state.adjust(scores[rows.start : rows.stop], query.guesses)
    return scores


def _choose(
    scores: torch.Tensor, queries: Sequence[Query], window: int, with_confidence: bool
) -> dict[str, torch.Tensor]:
    if all(query.state.is_greedy for query in queries):
        columns = {"token_id": scores.max(1).indices}  # on CPU, several times faster than argmax
    else:
        scores, columns = _draw(scores, queries, window)
    if with_confidence:
        # Two models that share their noise agree when the winner's lead outlasts the difference in their logits. So
        # the lead after the noise predicts acceptance, where the winner's own probability would not.
        columns["confidence"] = scores.softmax(1).amax(1)
    return columns


def _draw(scores: torch.Tensor, queries: Sequence[Query], window: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Add noise to the rows that sample. Returns the noisy scores, in units of logits, and the winners."""
    rows = [(query.state, position) for query in queries for position in query.positions]
    keys = [noise.position_key(state.options.seed, state.options.choice_index, position) for state, position in rows]
    temperatures = upload(
        [[0.0 if state.is_greedy else state.options.temperature] for state, _ in rows], scores.dtype, scores.device
    )
    scores = scores - scores.amax(1, keepdim=True)
    tempered = scores / temperatures.masked_fill(temperatures == 0, 1.0)
    floor, sure = filters.floors(tempered, [state.options for state, _ in rows], window)
    noisy = noise.gumbel(keys, scores.shape[1], scores.device).mul_(temperatures).add_(scores)
    winners = noisy.masked_fill_(tempered < floor, -math.inf).max(1).indices
    return noisy, {"token_id": winners, "is_unsure": (tempered.gather(1, winners[:, None]) < sure)[:, 0]}
