"""The one pipeline that turns a row of logits into a token: argmax(adjusted logits / temperature + shared noise)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from specdec_core.request import SamplingOptions, TokenLogprobs
from specdec_core.sampling import filters, fused, native, noise
from specdec_core.sampling.logprobs import logprob_columns, read_logprobs
from specdec_core.sampling.native import Draw
from specdec_core.sampling.penalties import PenalisedRow, penalise
from specdec_core.sampling.state import SamplingState
from specdec_core.sampling.transfer import download, upload

# Top-p sorts this many scores. Sorting a whole vocabulary costs as much as a draft step, and is needed only when the
# nucleus and the winner both lie beyond them.
NUCLEUS_WINDOW = 256


@dataclass(slots=True)
class Query:
    """Some rows of one sequence. The last follows all the guesses: a target asks for one more row than it has guesses,
    and a drafter for one row. Several queries may share a state."""

    state: SamplingState
    guesses: Sequence[int] = ()
    num_rows: int = 1
    num_logprobs: int | None = None

    @property
    def draws(self) -> list[Draw]:
        state = self.state
        end = state.length + len(self.guesses) + 1
        return [None if state.is_greedy else (state.options, position) for position in range(end - self.num_rows, end)]


@dataclass(slots=True)
class Picks:
    """One entry for each row of a query, in each field that was asked for."""

    token_ids: list[int]
    confidences: Sequence[float] = ()
    alternatives: Sequence[list[tuple[int, float]]] = ()  # the runners-up that are allowed, with their confidences
    logprobs: list[TokenLogprobs] | None = None


def pick(
    logits: torch.Tensor, queries: Sequence[Query], *, with_confidence: bool = False, num_alternatives: int = 0
) -> list[Picks]:
    """Pick a token for each row of `logits`, which is left as it is, with one copy from the device."""
    if not queries:
        return []
    scores = adjust(logits, queries)
    num_ranks = min(1 + num_alternatives, logits.shape[1]) if with_confidence or num_alternatives else 0
    num_top = max([query.num_logprobs for query in queries if query.num_logprobs is not None], default=None)
    choose = _choose_natively if native.can_choose(scores) else _choose_in_torch
    columns = choose(logits, scores, _draws(queries), num_ranks, num_top)

    results, start = [], 0
    for query in queries:
        end = start + query.num_rows
        picks = Picks(columns["token_id"][start:end])
        if num_ranks:
            picks.confidences = columns["confidence"][start:end]
        if num_alternatives:
            rows = map(zip, columns["other_ids"][start:end], columns["others"][start:end])
            picks.alternatives = [[(int(token), belief) for token, belief in row if belief > 0] for row in rows]
        if query.num_logprobs is not None:
            picks.logprobs = read_logprobs(columns, range(start, end), query.num_logprobs)
        results.append(picks)
        start = end
    return results


def best_two(logits: torch.Tensor, queries: Sequence[Query]) -> Iterable[tuple[int, float, int, float]]:
    """For a drafter: each row's pick with its confidence, then its second choice with its confidence."""
    scores = adjust(logits, queries)
    choose = _choose_natively if native.can_choose(scores) else _choose_in_torch
    columns = choose(logits, scores, _draws(queries), 2, None)
    second_ids, seconds = [int(row[0]) for row in columns["other_ids"]], [row[0] for row in columns["others"]]
    return zip(columns["token_id"], columns["confidence"], second_ids, seconds, strict=True)


def best_two_on_device(
    logits: torch.Tensor, states: Sequence[SamplingState], guesses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `best_two`, after guesses that are still on the device, and with no copy from it. No state has a grammar.

    Returns the picks, and [rows, 4] floats. A pick past the nucleus window may be wrong, which a guess may be.
    """
    unknown = [0] * len(guesses)  # only their number matters, except to the penalties
    queries = [Query(state, unknown) for state in states]
    columns = _choose(adjust(logits, queries, guesses), _draws(queries), NUCLEUS_WINDOW, 2)
    picks = (columns["token_id"], columns["confidence"], columns["other_ids"][:, 0], columns["others"][:, 0])
    return picks[0], torch.stack([column.float() for column in picks], dim=1)


def _draws(queries: Sequence[Query]) -> list[Draw]:
    """One for each row, or none if all are greedy."""
    if all(query.state.is_greedy for query in queries):
        return []
    return [draw for query in queries for draw in query.draws]


def adjust(logits: torch.Tensor, queries: Sequence[Query], device_guesses: Sequence[torch.Tensor] = ()) -> torch.Tensor:
    """The logits after bias, penalties, grammar and `min_tokens`, in that order."""
    if not any(query.state.changes_logits for query in queries):
        return logits
    scores, penalised = logits.clone(), []
    spans = list(zip(queries, accumulate((query.num_rows for query in queries), initial=0), strict=False))
    for query, start in spans:
        if query.state.has_bias:
            query.state.add_bias(scores[start : start + query.num_rows])
        if penalties := query.state.penalties:
            guesses, first = () if device_guesses else query.guesses, len(query.guesses) + 1 - query.num_rows
            penalised += [PenalisedRow(start + row, penalties, guesses[: first + row]) for row in range(query.num_rows)]
    if penalised:
        penalise(scores, penalised, device_guesses)
    for query, start in spans:
        if query.state.has_mask:
            query.state.mask(scores[start : start + query.num_rows], query.guesses)
    return scores


def _choose_natively(
    logits: torch.Tensor, scores: torch.Tensor, draws: Sequence[Draw], num_ranks: int, num_top: int | None
) -> dict[str, list[Any]]:
    columns = native.choose(scores, draws, num_ranks)
    while native.UNSURE in columns["token_id"]:
        row = columns["token_id"].index(native.UNSURE)
        settled = _choose_in_torch(logits, scores[row : row + 1], draws[row : row + 1], num_ranks, None)
        for name, column in columns.items():
            column[row] = settled[name][0]
    if num_top is not None:
        columns |= download(logprob_columns(logits, torch.tensor(columns["token_id"]), num_top))
    return columns


def _choose_in_torch(
    logits: torch.Tensor, scores: torch.Tensor, draws: Sequence[Draw], num_ranks: int, num_top: int | None
) -> dict[str, list[Any]]:
    for window in (NUCLEUS_WINDOW, scores.shape[1]):
        on_device = _choose(scores, draws, window, num_ranks)
        if num_top is not None:
            on_device |= logprob_columns(logits, on_device["token_id"], num_top)
        columns = download(on_device)
        if not any(columns.get("is_unsure", ())):
            break
    return columns | {"token_id": list(map(int, columns["token_id"]))}


def _choose(scores: torch.Tensor, draws: Sequence[Draw], window: int, num_ranks: int) -> dict[str, torch.Tensor]:
    if any(draws):
        scores, columns = _draw(scores, draws, window)
    else:
        columns = {"token_id": scores.max(1).indices}  # on CPU, several times faster than argmax
    if num_ranks:
        # Two models that share their noise agree when the winner's lead outlasts the difference in their logits. So
        # the lead after the noise predicts acceptance, where the winner's own probability would not.
        beliefs, winners = scores.softmax(1), columns["token_id"][:, None]
        columns["confidence"] = beliefs.gather(1, winners)[:, 0]
        columns["others"], columns["other_ids"] = beliefs.scatter_(1, winners, 0).topk(num_ranks - 1)
    return columns


def _draw(scores: torch.Tensor, draws: Sequence[Draw], window: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Add noise to the rows that sample. Returns the noisy scores, in units of logits, and the winners."""
    rows = [draw or (SamplingOptions(), 0) for draw in draws]
    keys = [noise.position_key(options.seed, options.choice_index, position) for options, position in rows]
    temperatures = upload([[options.temperature] for options, _ in rows], scores.dtype, scores.device)
    tops, divisors = scores.amax(1, keepdim=True), temperatures.masked_fill(temperatures == 0, 1.0)
    floor, sure = filters.floors(
        scores, lambda some: (some - tops) / divisors, [options for options, _ in rows], window
    )
    draw = fused.kernel(scores.device) or fused.draw_in_torch
    noisy, winners = draw(scores.contiguous(), tops, temperatures, floor, upload(keys, torch.int32, scores.device))
    is_unsure = (scores.gather(1, winners[:, None]) - tops) / divisors < sure
    return noisy, {"token_id": winners, "is_unsure": is_unsure[:, 0]}
