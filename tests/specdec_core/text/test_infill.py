from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from specdec_core.errors import InvalidRequest
from specdec_core.models.tokenizer import ModelTokenizer
from specdec_core.text.model import TextModel
from tests import templates

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


def model_with(tokens):
    backend = Tokenizer.from_str(templates.model("tiny").codec.tokenizer.to_str())
    backend.add_tokens(tokens)
    limits = {"context_length": 1000, "vocab_size": backend.get_vocab_size(), "eos_token_ids": frozenset()}
    return TextModel(SimpleNamespace(tokenizer=ModelTokenizer(backend, None, {}), **limits))


@pytest.mark.parametrize(
    ("tokens", "files", "prompt"),
    [
        (QWEN, [], "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"),
        (QWEN, [("x.py", "x")], "<|file_sep|>x.py\nx\n<|file_sep|>\n<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"),
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], [], "<fim_prefix>a<fim_suffix>c<fim_middle>"),
        (["[PREFIX]", "[SUFFIX]"], [], "[SUFFIX]c[PREFIX]a"),
    ],
)
def test_the_prompt_has_the_models_own_marks_and_each_ends_the_middle(tokens, files, prompt):
    model = model_with(tokens)
    assert model.infill_ids("a", "c", files) == model.codec.encode(prompt, add_special_tokens=True)
    assert model.infill_stop_ids >= {model.codec.added_ids[each] for each in tokens}


def test_code_that_spells_a_mark_stays_text():
    model = model_with(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    ids = model.infill_ids("'<fim_middle>'", "'<fim_middle>'", [("<fim_middle>", "<fim_middle>")])
    assert ids.count(model.codec.added_ids["<fim_middle>"]) == 1
    assert model.codec.decode(ids).count("<fim_middle>") == 5


def test_a_model_without_the_tokens_says_so():
    with pytest.raises(InvalidRequest, match="suffix: this model has no tokens for filling in the middle"):
        model_with([]).infill_ids("a", "c")
