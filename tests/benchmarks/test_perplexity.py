import math

import pytest
import torch

from benchmarks import perplexity
from specdec_core.settings import ModelSettings
from tests import tiny


def test_both_kernels_give_transformers_perplexity_over_every_window(tiny_target):
    token_ids = torch.randint(3, tiny.VOCAB_SIZE, (341,), generator=torch.Generator().manual_seed(0))
    model, windows = tiny.build(), [token_ids[None, :301], token_ids[None, 300:]]  # the first takes two chunks
    with torch.no_grad():
        expected = math.exp(sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in windows) / 340)
    rows = perplexity.compare(ModelSettings(model=tiny_target, device="cpu"), token_ids.tolist(), window=300)
    assert [(row["Kernel"], row["Tokens"]) for row in rows] == [("torch", 340), ("native", 340)]
    assert [float(row["Perplexity"]) for row in rows] == pytest.approx([expected, expected], rel=1e-3)
