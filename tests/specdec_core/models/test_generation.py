"""What a checkpoint says about generating from it is read alike from either format."""

import pytest

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch
from specdec_core.request import SamplingOptions
from specdec_core.settings import ModelSettings
from tests import families, gguf_files, tiny
from tests.families import ask, prompt, running

PROMPT = prompt(9)


def as_gguf(folder, **metadata):
    contents = gguf_files.convert(folder)
    contents.metadata |= metadata
    return str(contents.write(folder / "model.gguf")[0])


@pytest.mark.parametrize("form", ["safetensors", "gguf", "unknown family"])
async def test_suppressed_tokens_are_never_picked(tmp_path, form):
    model = tiny.save(tiny.build("olmo" if form == "unknown family" else "llama"), tmp_path)
    suppressed = sorted(set(tiny.reference_greedy(model, PROMPT, 8)))
    tiny.reference_model.cache_clear()
    families.edit_json(tmp_path / "generation_config.json", suppress_tokens=suppressed)
    expected = tiny.reference_greedy(model, PROMPT, 16)
    if form == "gguf":
        model = as_gguf(tmp_path, **{"tokenizer.ggml.suppress_tokens": suppressed})
    async with running(model) as worker:
        assert (await ask(worker, PROMPT, 16, depth=0)).token_ids == expected
        sampled = await ask(worker, PROMPT, 64, sampling=SamplingOptions(temperature=2.0, seed=1))
    assert set(suppressed).isdisjoint(expected + sampled.token_ids)


def test_suppressed_tokens_must_be_ids(folder):
    families.edit_json(folder / "generation_config.json", suppress_tokens=["<image>"])
    with pytest.raises(ModelError, match=r"`suppress_tokens`.*a list of token ids"):
        fetch(ModelSettings(model=str(folder)))


def test_advised_sampling_is_the_same_in_both_formats(folder):
    advised = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert fetch(ModelSettings(model=str(folder))).sampling_defaults == {}
    families.edit_json(folder / "generation_config.json", do_sample=True, **advised)
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    for model in (str(folder), as_gguf(folder, **keys)):
        assert fetch(ModelSettings(model=model)).sampling_defaults == advised
