"""The sampling kernels against their definitions in plain torch, and those against transformers' filters."""

import math

import pytest
import torch
import transformers

from specdec_core.sampling import fused, noise
from tests.devices import DEVICE, needs_triton

pytestmark = needs_triton

VOCAB_SIZE = 50
FILTERS = [
    (1, 0, 1, 0),
    (0.5, 7, 1, 0),
    (1.3, 0, 0.8, 0),
    (1, 0, 1, 0.1),
    (2, 12, 0.6, 0.02),
    (1, 1, 1, 0),
    (1, 0, 1e-9, 0),
]


def draws_of(filters):
    rows = [
        (temperature, top_k, top_p, math.log(min_p) if min_p else -math.inf, *noise.position_key(1, 0, row))
        for row, (temperature, top_k, top_p, min_p) in enumerate(filters)
    ]
    return torch.tensor(rows, dtype=torch.float64, device=DEVICE)


def random_scores(num_rows, vocab_size=VOCAB_SIZE):
    return 2 * torch.randn(num_rows, vocab_size, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def kept_tokens(choose, scores, draws):
    token_ids, confidences = choose(scores, draws, scores.shape[1])
    return [ids[weights > 0].tolist() for ids, weights in zip(token_ids, confidences, strict=True)]


def test_the_filters_keep_the_tokens_that_transformers_keeps():
    scores = random_scores(len(FILTERS))
    for row, kept, (temperature, top_k, top_p, min_p) in zip(
        scores, kept_tokens(fused.choose, scores, draws_of(FILTERS)), FILTERS, strict=True
    ):
        expected = transformers.TopKLogitsWarper(top_k or VOCAB_SIZE)(None, row[None] / temperature)
        expected = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, expected))
        assert sorted(kept) == expected[0].isfinite().nonzero().flatten().tolist()


def test_the_kernel_keeps_the_same_tokens_in_the_same_order_with_ties_and_banned_tokens():
    from specdec_core.backends.cuda import sampling

    scores = random_scores(len(FILTERS) + 1, 14).round()
    scores[:, 3], scores[:, 4], scores[-1, 2:] = -math.inf, -1e9, -math.inf
    draws = draws_of([*FILTERS, (1, 9, 0.99, 0)])  # the last has fewer tokens than its top-k
    assert kept_tokens(sampling.choose, scores, draws) == kept_tokens(fused.choose, scores, draws)
    assert sampling.choose(scores, None, 0)[0].tolist() == fused.choose(scores, None, 0)[0].tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, in the interpreter
def test_a_broken_row_ends_the_search_and_gives_a_valid_id():
    from specdec_core.backends.cuda import sampling

    scores = random_scores(3)
    scores[0], scores[1], scores[2, 5] = math.nan, -math.inf, math.inf
    token_ids, _ = sampling.choose(scores, draws_of([(1, 3, 0.9, 0)] * 3), 2)
    assert ((token_ids >= 0) & (token_ids < VOCAB_SIZE)).all()


def test_penalties_count_the_output_and_the_guesses_and_repetition_also_the_prompt():
    from specdec_core.backends.cuda import sampling

    counts = torch.tensor([[0, 2, fused.IN_PROMPT, 0]], dtype=torch.int32, device=DEVICE)
    rest = ([0, 0, -1], [[-1, -1], [1, 3], [0, 0]], [[2, 0.5, 0.25]] * 3)
    for penalise in (fused.penalise, sampling.penalise):
        scores = torch.tensor([[4.0, 4, -4, 4]] * 3, device=DEVICE)
        penalise(scores, counts, *(torch.tensor(each, device=DEVICE) for each in rest))
        assert scores[:2].tolist() == [[4, 0.75, -8, 4], [4, 0.25, -8, 1.25]]
        assert scores[2].tolist() == [4, 4, -4, 4]


def test_the_kernels_pass_their_trial_and_a_wrong_one_is_noticed(monkeypatch):
    assert fused.fault.__wrapped__(DEVICE) is None
    monkeypatch.setattr(
        "specdec_core.backends.cuda.sampling.choose", lambda scores, _, n: fused.choose(scores, None, n)
    )
    assert "sampling is off" in fused.fault.__wrapped__(DEVICE)
