"""BlockTable a runner's logits to those of transformers."""

import random

import torch

from specdec_core.runner.batch import GroupPages, pack
from specdec_core.runner.interface import ForwardInput
from tests import tiny

TEXT = random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=160)


def assert_reads_like(model, runner, *, prompt_length=15, atol=1e-4):
    """Past the window and a page's end, with a rollback, and with a batch that shrinks inside one width bucket."""
    n = prompt_length
    texts = {"a": TEXT[: n + 4], "b": TEXT[30:32]}
    with torch.inference_mode():
        expected = {name: model(torch.tensor([ids])).logits[0] for name, ids in texts.items()}
    runner.open("a")
    runner.open("b")
    first = runner.forward([ForwardInput("a", TEXT[:n])], keep_hidden=True)
    second = runner.forward(
        [ForwardInput("b", texts["b"], num_logits=2), ForwardInput("a", [TEXT[n], 5], 2, num_guesses=1)]
    )
    runner.truncate("a", n + 1)
    third = runner.forward([ForwardInput("a", texts["a"][n + 1 :], num_logits=3)])
    logits = torch.cat([first.logits, second.logits[:3], third.logits]).cpu()
    wanted = torch.cat([expected["a"][n - 1 : n], expected["b"], expected["a"][n:]])
    torch.testing.assert_close(logits, wanted, rtol=0, atol=atol)
    assert len(first.hidden) == n


def logits_of(runner, length=20):
    runner.open("text")
    logits = runner.forward([ForwardInput("text", TEXT[:length], num_logits=length)]).logits
    runner.close("text")
    return logits


def batch_of(counts, lengths, pages, device="cpu"):
    """So many new tokens for sequences of these lengths, in these pages. The table has them in reverse order."""
    width = max(map(len, pages))
    table = torch.tensor([own + [0] * (width - len(own)) for own in reversed(pages)], device=device)
    rows = list(reversed(range(len(pages))))
    return pack([ForwardInput("", [0] * count) for count in counts], lengths, rows, [GroupPages(pages, table)])
