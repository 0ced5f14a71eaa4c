"""SmolLM2-360M drafted by 135M, through the whole service."""

import asyncio

import pytest
import transformers

from tests import tiny
from tests.deployments.cluster import harness

pytestmark = pytest.mark.ray

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
DEPTHS = [0, 1, 4, 8, "auto"]
QUESTIONS = ["Write a Python function that adds two numbers.", "Why is the sky blue?"]
NUM_TOKENS = 16


@pytest.fixture(scope="module")
def service(cluster, tmp_path_factory):
    args = harness.service_args(TARGET, DRAFT, tmp_path_factory.mktemp("state"), speculation={"drafters": ["model"]})
    with cluster.serving(args) as service:
        asyncio.run(service.until_settled(num_targets=1))
        yield service


@pytest.fixture(scope="module")
def references():
    """Prompt ids, each with transformers' own output."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    yield [(ids, tiny.reference_greedy(TARGET, ids, NUM_TOKENS)) for ids in prompts]
    tiny.reference_model.cache_clear()


def completion(prompt_ids, depth):
    return {"prompt": prompt_ids, "max_tokens": NUM_TOKENS, "ignore_eos": True, "speculation": {"depth": depth}}


@pytest.mark.parametrize("depth", DEPTHS)
async def test_greedy_output_is_that_of_transformers(references, service, depth):
    prompt_ids, expected = references[0]
    answer = await service.complete(completion(prompt_ids, depth))
    assert answer.choices[0][1] == expected
    if depth != "auto":
        assert answer.speculation["max_depth"] == depth


async def test_greedy_output_is_that_of_transformers_in_a_mixed_batch(references, service):
    cases = [(ids, expected, depth) for ids, expected in references for depth in DEPTHS]
    answers = await asyncio.gather(*(service.complete(completion(ids, depth)) for ids, _, depth in cases))
    assert [answer.choices[0][1] for answer in answers] == [expected for _, expected, _ in cases]
    figures = [answer.speculation for answer in answers]
    assert 0 < sum(f["num_accepted_draft_tokens"] for f in figures) < sum(f["num_draft_tokens"] for f in figures)
