"""A draft with another tokenizer always sees the target's text."""

import functools
import random

import pytest
import torch
from tokenizers import Tokenizer, normalizers

from specdec_core.backends.interface import Output
from specdec_core.draft_server.translation import TranslatingRunner
from specdec_core.models.checkpoint import fetch
from specdec_core.models.tokenizer import ModelTokenizer
from specdec_core.runner.interface import ForwardInput, RunnerInfo
from specdec_core.settings import ModelSettings
from specdec_core.text.chat import ChatTemplate
from specdec_core.text.retokenize import Translator

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PIECES = [
    "Hello",
    " world",
    "ing",
    "1234567",
    " ",
    "   ",
    "\n\n",
    "naïve",
    "e\u0301",
    "Привет",
    "你好",
    "नमस्ते",
    "🦙",
    "\ufffd",
]

pytestmark = pytest.mark.slow


@functools.cache
def tokenizer(name):
    if name != "normalising":
        return fetch(ModelSettings(model=MODELS[name]), weights=False).tokenizer
    backend = Tokenizer.from_str(tokenizer("granite").backend_tokenizer.to_str())
    backend.normalizer = normalizers.NFC()  # as Qwen's has
    return ModelTokenizer(backend, None, {})


class Recorder:
    """A runner that only keeps one sequence's tokens, and has the first 16 in its cache."""

    device = torch.device("cpu")

    def __init__(self, vocab_size):
        names = dict.fromkeys(("model", "revision", "device", "dtype", "kv_dtype", "kernel"), "")
        self.info = RunnerInfo(**names, vocab_size=vocab_size, context_length=10**6, num_threads=1)

    def open(self, _, reusable_ids, salt):
        self.token_ids = list(reusable_ids[:16])
        return len(self.token_ids)

    def forward(self, inputs):
        self.token_ids += inputs[0].token_ids
        return Output(torch.zeros(1, self.info.vocab_size), None)

    def truncate(self, _, length):
        del self.token_ids[length:]


def spelt(codec, ids):
    return b"".join(map(codec.token_bytes, ids))


@pytest.mark.parametrize(
    ("target", "draft"),
    [("smollm3", "smollm2"), ("granite", "smollm2"), ("smollm2", "smollm3"), ("smollm3", "normalising")],
)
def test_the_drafts_text_is_the_targets_through_rollbacks_split_characters_and_special_tokens(target, draft):
    translator, rng = Translator(tokenizer(target), tokenizer(draft)), random.Random(0)
    ours, theirs = translator.target, translator.draft
    lacking = bytes(byte for byte in range(256) if bytes([byte]) not in translator.draft_ids)
    odd_ids = [each for each in ours.special_ids.values() if each != tokenizer(target).eos_token_id][:5]
    odd_ids += filter(None, map(ours.tokenizer.token_to_id, "ä½ł"))  # the bytes of one character
    recorder = Recorder(theirs.tokenizer.get_vocab_size())
    runner = TranslatingRunner(recorder, translator, ours.tokenizer.get_vocab_size())
    text = ours.encode("".join(rng.choices(PIECES, k=30)), add_special_tokens=False)
    num_prompt_tokens = len(text)
    for token_id in text[runner.open("a", text) :]:
        runner.forward([ForwardInput("a", [token_id])])
    for _ in range(300):
        assert spelt(theirs, recorder.token_ids).translate(None, lacking) == spelt(ours, text).translate(None, lacking)
        del text[max(len(text) - rng.choice([0, 0, 1, 4]), num_prompt_tokens) :]
        runner.truncate("a", len(text))
        ids = ours.encode_following("".join(rng.choices(PIECES, k=3))) + rng.sample(odd_ids, rng.choice([0, 0, 2]))
        ids = [each for each in ids[: rng.randint(1, len(ids))] if ours.token_bytes(each).translate(None, lacking)]
        if ids:
            runner.forward([ForwardInput("a", ids, num_guesses=len(ids))])
            text += ids


def test_the_draft_gets_its_own_turn_marks():
    translator = Translator(tokenizer("granite"), tokenizer("smollm2"))
    turns = [{"role": role, "content": f"{role} says"} for role in ("system", "user", "assistant", "user")]
    prompt = translator.target.encode(ChatTemplate(tokenizer("granite")).render(turns).text, add_special_tokens=False)
    text = translator.draft.decode(translator.prompt_to_draft(prompt))
    assert text == ChatTemplate(tokenizer("smollm2")).render(turns).text
    assert translator.shared_ids[tokenizer("granite").eos_token_id] == tokenizer("smollm2").eos_token_id


def test_a_word_that_the_target_splits_is_guessed_as_its_first_piece():
    translator = Translator(tokenizer("granite"), tokenizer("smollm2"))
    (word,), (first, _, *_) = (codec.encode_following(" delicious") for codec in (translator.draft, translator.target))
    assert translator.first_tokens()[word] == first
