"""The one pipeline that turns a row of logits into a token: argmax(adjusted logits / temperature + shared noise)."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from specdec_core.backends.cuda.streams import Download
from specdec_core.request import TokenLogprobs
from specdec_core.sampling import fused, native
from specdec_core.sampling.logprobs import Logprobs
from specdec_core.sampling.penalties import PenalisedRow, penalise
from specdec_core.sampling.state import DRAW_SIZE, SamplingState
from specdec_core.sampling.transfer import upload, upload_ids


@dataclass(slots=True)
class Query:
    """Some rows of one sequence's logits, of which the last follows all the guesses.

    A target asks for one more row than it has guesses, and a drafter for one row. Several queries may share a state.
    """

    state: SamplingState
    guesses: Sequence[int] = ()
    num_rows: int = 1
    num_logprobs: int | None = None


@dataclass(slots=True)
class Picks:
    """One token for each row of a query, with its log-probabilities if the query asked for them."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None


class Sampling:
    """Picks a token for each row of `logits`, which are left as they are. On a GPU only `wait` waits for the device.

    With `num_ranks`, each row gets that many tokens, best first, and their confidences. A confidence is the softmax
    after the noise: two models that share their noise agree when the winner's lead outlasts their difference.
    """

    def __init__(self, logits: torch.Tensor, queries: Sequence[Query], num_ranks: int = 0) -> None:
        self._num_ranks, self._stride = num_ranks, max(num_ranks, 1)
        scores, draws = adjust(logits, queries), _draws(queries)
        self._download: Download | None = None
        if native.can_choose(scores):
            self._token_ids, self._confidences = _choose_natively(scores, draws, num_ranks)
            winners = None
        else:
            winners, confidences = _choose_in_torch(scores, draws, num_ranks)
        self.logprobs: Logprobs | None = None
        if nums_top := [query.num_logprobs for query in queries if query.num_logprobs is not None]:
            picked = upload_ids(self._token_ids[:: self._stride], logits.device) if winners is None else winners[:, 0]
            self.logprobs = Logprobs(logits, picked, max(nums_top))
        if winners is not None:  # last, so that waiting for it also waits for the log-probabilities
            self._download = Download(torch.stack([winners.float(), confidences]) if num_ranks else winners)

    def wait(self) -> tuple[list[int], list[float]]:
        """The tokens and the confidences of all rows, one row after another."""
        if self._download is None:
            return self._token_ids, self._confidences
        values = self._download.wait()
        if not self._num_ranks:
            return values.view(-1).tolist(), []
        token_ids, confidences = values.flatten(1).tolist()
        return list(map(int, token_ids)), confidences  # a float holds every id below 2**24 exactly


def pick(logits: torch.Tensor, queries: Sequence[Query]) -> list[Picks]:
    """Sample, wait, and hand each query its own rows."""
    sampling = Sampling(logits, queries)
    token_ids, _ = sampling.wait()
    results, start = [], 0
    for query in queries:
        end = start + query.num_rows
        picks = Picks(token_ids[start:end])
        if sampling.logprobs and query.num_logprobs is not None:
            picks.logprobs = sampling.logprobs.read(range(start, end), query.num_logprobs)
        results.append(picks)
        start = end
    return results


def best_tokens(logits: torch.Tensor, queries: Sequence[Query], count: int) -> list[list[tuple[int, float]]]:
    """Each row's pick and then its runners-up that are allowed, up to `count` in all, with their confidences."""
    count = min(count, logits.shape[1])
    ranked = list(zip(*Sampling(logits, queries, count).wait(), strict=True))
    rows = (ranked[start : start + count] for start in range(0, len(ranked), count))
    return [[best, *(other for other in others if other[1] > 0)] for best, *others in rows]


def best_two_on_device(
    logits: torch.Tensor, states: Sequence[SamplingState], guesses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's best two tokens and their confidences, after guesses that are still on the device too.

    No state may have a grammar, which needs the guesses on the host.
    """
    unknown = [0] * len(guesses)  # only their number matters, except to the penalties
    queries = [Query(state, unknown) for state in states]
    return _choose_in_torch(adjust(logits, queries, guesses), _draws(queries), 2)


def adjust(logits: torch.Tensor, queries: Sequence[Query], device_guesses: Sequence[torch.Tensor] = ()) -> torch.Tensor:
    """The logits after bias, penalties, grammar and `min_tokens`, in that order."""
    if not any(query.state.changes_logits for query in queries):
        return logits
    scores, vocab_size = logits.clone(memory_format=torch.contiguous_format), logits.shape[1]
    spans = list(zip(queries, accumulate((query.num_rows for query in queries), initial=0), strict=False))
    biases: dict[int, float] = {}  # by their place in all the rows, as are the banned tokens
    banned: list[int] = []
    penalised: list[PenalisedRow] = []
    for query, start in spans:
        state, first = query.state, len(query.guesses) + 1 - query.num_rows
        for row in range(start, start + query.num_rows) if state.changes_logits else ():
            num_guesses = first + row - start
            biases.update((row * vocab_size + token, bias) for token, bias in state.bias.items())
            if state.is_too_early_to_stop(num_guesses) and not state.has_grammar:
                banned += (row * vocab_size + token for token in state.stop_ids)
            if state.penalties:
                penalised.append(
                    PenalisedRow(row, state.penalties, () if device_guesses else query.guesses[:num_guesses])
                )
    if biases:
        amounts = upload(list(biases.values()), scores.dtype, scores.device)
        scores.view(-1).index_add_(0, upload_ids(list(biases), scores.device), amounts)
    if penalised:
        penalise(scores, penalised, device_guesses)
    if banned:
        scores.view(-1).index_fill_(0, upload_ids(banned, scores.device), -math.inf)
    for query, start in spans:
        if query.state.has_grammar:
            query.state.apply_grammar(scores[start : start + query.num_rows], query.guesses)
    return scores


def _draws(queries: Sequence[Query]) -> "array[float] | None":
    """Each row's `SamplingState.draw`, one after another, or None if all are greedy."""
    if all(query.state.is_greedy for query in queries):
        return None
    draws = array("d")
    for query in queries:
        for num_guesses in range(len(query.guesses) + 1 - query.num_rows, len(query.guesses) + 1):
            draws.extend(query.state.draw(num_guesses))
    return draws


def _choose_natively(
    scores: torch.Tensor, draws: "array[float] | None", num_ranks: int
) -> tuple[list[int], list[float]]:
    """In C, but in torch for a row whose winner C's rounding could change."""
    (token_ids, confidences), stride = native.choose(scores, draws, num_ranks), max(num_ranks, 1)
    for row in range(len(scores)) if native.UNSURE in token_ids else ():
        if token_ids[row * stride] == native.UNSURE:
            own = draws and draws[row * DRAW_SIZE : (row + 1) * DRAW_SIZE]
            settled_ids, settled = _choose_in_torch(scores[row : row + 1], own, num_ranks)
            token_ids[row * stride : (row + 1) * stride] = settled_ids[0].tolist()
            confidences[row * num_ranks : (row + 1) * num_ranks] = settled[0, :num_ranks].tolist()
    return token_ids, confidences


def _choose_in_torch(
    scores: torch.Tensor, draws: "array[float] | None", num_ranks: int
) -> tuple[torch.Tensor, torch.Tensor]:
    rows = None
    if draws:
        rows = torch.frombuffer(draws, dtype=torch.float64).view(-1, DRAW_SIZE).to(scores.device, non_blocking=True)
    return fused.kernels(scores.device).choose(scores.contiguous(), rows, num_ranks)
