"""A real target, and a draft that is the same model with its ids shuffled."""

import json
import random
from pathlib import Path

import pytest
import pytest_asyncio
import torch

from tests import pair, tiny
from tests.pair import again, request, run, run_all

pytestmark = pytest.mark.asyncio(loop_scope="module")

NUM_SPECIAL = 3  # they keep their ids
LETTERS = dict.fromkeys(pair.encode("abcdefgh "), 8.0)  # so that the text is whole characters


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def linked(tiny_target, tmp_path_factory):
    old_ids = [*range(NUM_SPECIAL), *random.Random(0).sample(range(NUM_SPECIAL, tiny.VOCAB_SIZE), tiny.VOCAB_SIZE - 3)]
    model = tiny.build()
    with torch.no_grad():
        for table in {model.get_input_embeddings().weight, model.lm_head.weight}:
            table.copy_(table[old_ids])
    folder = tiny.save(model, tmp_path_factory.mktemp("shuffled"))
    path = Path(folder, "tokenizer.json")
    stored = json.loads(path.read_text())
    stored["model"]["vocab"] = {text: old_ids.index(old) for text, old in stored["model"]["vocab"].items()}
    path.write_text(json.dumps(stored))
    async with pair.linked(tiny_target, folder) as replicas:
        yield replicas


@pytest.mark.parametrize("ahead", ["off", "on"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.0, "seed": 5, "top_k": 9, "frequency_penalty": 0.3},
        {"temperature": 1.0, "grammar": "start: /([a-c][0-9]){20}/", "stop_token_ids": frozenset({tiny.EOS})},
    ],
    ids=["greedy", "seeded", "constrained"],
)
async def test_it_guesses_as_a_draft_with_the_targets_tokenizer_would(linked, options, ahead):
    worker, server = linked
    for batcher in server._translating.values() if "grammar" in options else ():
        batcher._grammars.compile(options["grammar"])  # or its first guesses might come before that is ready
    asked = [request("Once upon a time, " * count, 40, logit_bias=LETTERS, **options) for count in (1, 12)]
    plain = await run_all(worker, asked)
    drafted = await run_all(worker, [again(each, depth=4, ahead=ahead) for each in asked])
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert all(each.num_accepted == each.num_drafted > 20 for each in drafted)
    await pair.until_empty(worker, server)


async def test_any_bytes_give_the_same_text_after_a_reconnection(linked):
    worker, server = linked
    worker.disconnect_draft()
    await pair.link(worker, server.port)
    asked = request(range(3, 200, 3), 60, temperature=2.0, seed=1)
    result = await run(worker, again(asked, depth=3))
    assert result.token_ids == (await run(worker, asked)).token_ids and result.num_accepted
