"""Real checkpoints against transformers' greedy tokens in float32, which were recorded once."""

import huggingface_hub
import pytest

from specdec_core.loading.load import load_runner
from specdec_core.loading.selftest import self_test
from specdec_core.runner.interface import ForwardInput
from specdec_core.settings import ModelSettings

# name: (the tokens of "The three laws of motion are", those that follow)
RECORDED = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": (
        [1318, 8019, 42203, 432, 21108, 884],
        [44, 203, 203, 35, 32, 2244, 1300, 821, 6109, 45055, 821, 6109],
    ),
    "HuggingFaceTB/SmolLM3-3B": (
        [791, 2380, 7016, 315, 11633, 527],
        [2380, 6913, 7016, 315, 29924, 30126, 430, 7664, 279, 5133, 1990, 264],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED)
def test_a_real_checkpoint_gives_the_tokens_of_transformers(name):
    weight_files = ("model.safetensors", "model-00001-of-00002.safetensors")
    is_optional = "SmolLM3" in name  # at 6 GB
    if is_optional and not any(
        isinstance(huggingface_hub.try_to_load_from_cache(name, file), str) for file in weight_files
    ):
        pytest.skip(f"{name} is not in the cache: python scripts/download_models.py {name}")
    prompt_ids, expected = RECORDED[name]
    runner = load_runner(ModelSettings(model=name, device="cpu"))
    assert self_test(runner) is None

    runner.open("text")
    feed, token_ids = prompt_ids, []
    for _ in expected:
        feed = runner.forward([ForwardInput("text", feed)]).logits.argmax(-1).tolist()
        token_ids += feed
    assert token_ids == expected
