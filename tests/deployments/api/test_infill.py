"""Filling in the middle, as `suffix` and as llama.cpp's `/infill`."""

import json
import shutil

import pytest

from specdec_core.client import Client
from tests import tiny
from tests.deployments.api.harness import ScriptedBackend, serving, serving_backend

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def coder(tiny_target, tmp_path_factory):
    folder = shutil.copytree(tiny_target, tmp_path_factory.mktemp("coder") / "model")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<fim_prefix>", "<fim_middle>", "<fim_suffix>"], special_tokens=True)
    tiny.build(vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with serving_backend(str(folder), ScriptedBackend()) as served:
        yield served


def test_both_routes_and_the_client_make_one_prompt(coder):
    coder.backend.say("a + b")
    shared = {"seed": 1, "max_tokens": 9, "temperature": 0}
    completion = coder.post("/v1/completions", prompt="def add(a, b):\n    return ", suffix="\n", **shared)
    filled = coder.post("/infill", input_prefix="def add(a, b):\n", prompt="    return ", input_suffix="\n", **shared)
    with Client(coder.grpc_address) as client:
        reply = client.generate("def add(a, b):\n    return ", suffix="\n", **shared)
        prompt = client.detokenize(coder.backend.requests[0].prompt_ids)
    coder.backend.assert_same_requests()
    assert prompt == "<fim_prefix>def add(a, b):\n    return <fim_suffix>\n<fim_middle>"
    assert completion["choices"][0]["text"] == filled["content"] == reply.text == "a + b"
    assert (filled["stop"], filled["stop_type"], filled["tokens_predicted"]) == (True, "eos", 6)


def test_what_an_editor_sends(coder):
    coder.backend.say("one\ntwo")
    body = {"input_prefix": "", "input_suffix": "", "input_extra": [{"filename": "a.py", "text": "A = 1"}]}
    body |= {"n_indent": 4, "samplers": ["top_k", "infill"], "cache_prompt": True, "response_fields": ["content"]}
    text = coder.http.post("/infill", json=body | {"n_predict": 64, "stop": ["\n"], "stream": True}).text
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in text.strip().split("\n\n")]
    assert "".join(chunk["content"] for chunk in [*chunks, last]) == "one" and not chunks[0]["stop"]
    assert (last["stop_type"], last["stopping_word"]) == ("word", "\n")
    assert last["warnings"] == ["n_indent: not applied", "samplers: not applied"]
    assert "A = 1" in coder.post("/detokenize", tokens=coder.backend.requests[0].prompt_ids)["prompt"]


def test_a_model_without_the_tokens_says_so(scripted):
    for path, body in (("/infill", {"input_prefix": "a"}), ("/v1/completions", {"prompt": "a", "suffix": "b"})):
        response = scripted.http.post(path, json=body)
        assert response.status_code == 400 and "filling in the middle" in response.text
    assert scripted.post("/v1/completions", prompt="a", suffix="")["choices"][0]["text"] == "Hello"


@pytest.mark.slow
def test_granite_gives_one_text_on_both_routes_at_any_depth():
    """This checkpoint has the tokens but uses them poorly: as in transformers, it writes the function again."""
    prefix, suffix = "def add(a, b):\n    return ", "\n\nprint(add(1, 2))\n"
    texts = set()
    with serving(GRANITE) as served:
        for depth in (0, "auto"):
            shared = {"temperature": 0, "max_tokens": 14, "speculation": {"depth": depth}}
            texts.add(served.post("/v1/completions", prompt=prefix, suffix=suffix, **shared)["choices"][0]["text"])
            texts.add(served.post("/infill", input_prefix=prefix, input_suffix=suffix, **shared)["content"])
    [middle] = texts
    assert "return a + b" in middle
