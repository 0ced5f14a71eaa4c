import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import transformers.dynamic_module_utils
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch
from specdec_core.sampling.grammar import GrammarCompiler
from specdec_core.settings import ModelSettings
from specdec_core.text.chat import ChatTemplate, jinja
from tests import families, tiny

TEXT = " Two  words, 1234 and é\n<|im_end|> more"
CHAT = [{"role": "user", "content": "Hi"}]
OWN_CODE = """
from transformers import PreTrainedTokenizerFast

class Own(PreTrainedTokenizerFast):
    def apply_chat_template(self, *args, **options):
        return "its own way"
"""


def get(folder, **settings):
    return fetch(ModelSettings(model=str(folder), **settings))


def state_no_end_token(folder):
    (folder / "generation_config.json").unlink()
    families.edit_json(folder / "config.json", eos_token_id=None)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    return tmp_path / "xdg" / "specdec" / "tokenizers"


@pytest.fixture
def sentencepiece_folder(folder):
    """As Llama 2 was published: with tokenizer.model, and no tokenizer.json."""
    model, lines = io.BytesIO(), ["the quick brown fox jumps over the lazy dog"] * 4
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=50, minloglevel=2
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}')
    return folder


@pytest.mark.parametrize("tokenizer_class", ["TokenizersBackend", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_fresh_and_cached_it_is_the_tokenizer_that_transformers_builds(folder, cache, tokenizer_class):
    added = {str(tiny.VOCAB_SIZE): {"content": "<only-in-the-config>", "special": True}}
    families.edit_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class, added_tokens_decoder=added)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    stock = transformers.AutoTokenizer.from_pretrained(folder)
    grammar = 'start: "12" /[a-c]+/'
    stock_mask = LLMatcher(from_tokenizer(stock, eos_token=[tiny.EOS]), grammar).compute_bitmask()

    for tokenizer in (get(folder).tokenizer, get(folder).tokenizer):
        assert len(list(cache.iterdir())) == 1
        assert json.loads(tokenizer.backend_tokenizer.to_str()) == json.loads(stock.backend_tokenizer.to_str())
        assert tokenizer.encode(TEXT) == stock.encode(TEXT)
        assert ChatTemplate(tokenizer).render(CHAT).text == "Hi<|im_end|>"
        allowed = GrammarCompiler(tokenizer, len(stock), [tiny.EOS]).compile(grammar).allowed([], 1)[0]
        assert sum(1 << int(i) for i in allowed.nonzero()[0]) == int.from_bytes(stock_mask, "little") != 0


def test_a_cached_tokenizer_keeps_its_named_templates_and_its_own_special_tokens(folder, cache):
    families.edit_json(folder / "tokenizer_config.json", extra_special_tokens={"boi_token": "<|im_start|>"})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("Tools{{ boi_token }}")
    for tokenizer in (get(folder).tokenizer, get(folder).tokenizer):
        assert jinja.render(tokenizer.chat_template, CHAT, [{}], tokenizer.special_tokens_map) == "Tools<|im_start|>"


def test_a_trusted_tokenizer_of_the_checkpoints_own_renders_its_chats(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE)
    families.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    for is_trusted in (False, True):
        template = ChatTemplate(get(folder, trust_remote_code=is_trusted).tokenizer)
        assert (template.render(CHAT).text == "its own way") == is_trusted


def test_the_cache_follows_the_files_and_survives_damage(folder, cache):
    assert get(folder).tokenizer.chat_template == tiny.CHAT_TEMPLATE
    (folder / "chat_template.jinja").write_text("edited")
    assert get(folder).tokenizer.chat_template == "edited"
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:500])
    assert get(folder).tokenizer.chat_template == "edited"


def test_a_cache_that_cannot_be_written_is_done_without(folder, cache):
    cache.parents[1].write_text("a file, where a folder should be")
    assert get(folder).tokenizer.eos_token_id == tiny.EOS


@pytest.mark.slow
def test_a_known_family_needs_neither_torch_nor_transformers_with_a_warm_cache(tiny_target):
    assert get(tiny_target).tokenizer
    script = f"""
import sys
from specdec_core.models.pairing import ModelSettings, choose_draft
from specdec_core.text.chat import ChatTemplate
draft = choose_draft(ModelSettings(model={tiny_target!r}), {tiny_target!r}).checkpoint
assert draft.eos_token_ids and ChatTemplate(draft.tokenizer).render({CHAT}).text
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("file", "eos_token"),
    [
        ("tokenizer_config.json", "<|im_start|>"),
        ("tokenizer_config.json", {"__type": "AddedToken", "content": "<|im_start|>"}),
        ("special_tokens_map.json", {"content": "<|im_start|>"}),
    ],
)
def test_the_tokenizers_end_token_counts_however_it_is_saved(folder, file, eos_token):
    state_no_end_token(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    (folder / file).write_text(json.dumps({"tokenizer_class": "TokenizersBackend", "eos_token": eos_token}))
    assert get(folder).eos_token_ids == {1}


def test_the_end_token_counts_with_only_vocab_and_merges(folder):
    state_no_end_token(folder)
    tiny.byte_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    families.edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert get(folder).eos_token_ids == {tiny.EOS}


def test_an_end_token_that_the_head_cannot_give_is_left_out(folder):
    families.edit_json(folder / "tokenizer_config.json", eos_token="<not-in-the-vocabulary>")
    assert get(folder).eos_token_ids == {tiny.EOS}


@pytest.mark.parametrize("has_config", [True, False])
def test_a_sentencepiece_model_alone_loads(sentencepiece_folder, has_config):
    state_no_end_token(sentencepiece_folder)
    if not has_config:
        (sentencepiece_folder / "tokenizer_config.json").unlink()
    reference = sentencepiece.SentencePieceProcessor(model_file=str(sentencepiece_folder / "tokenizer.model"))
    checkpoint = get(sentencepiece_folder)
    assert checkpoint.tokenizer.encode("the lazy fox", add_special_tokens=False) == reference.encode("the lazy fox")
    assert checkpoint.eos_token_ids == {reference.eos_id()}


def test_a_template_only_in_chat_template_json_is_used(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "From JSON: {{ messages[0].content }}"}))
    assert get(folder).tokenizer.chat_template == tiny.CHAT_TEMPLATE
    (folder / "chat_template.jinja").unlink()
    assert ChatTemplate(get(folder).tokenizer).render(CHAT).text == "From JSON: Hi"


def test_a_model_without_a_tokenizer_is_refused(folder):
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match="cannot load the tokenizer"):
        _ = get(folder).tokenizer
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="has no tokenizer"):
        _ = get(folder).tokenizer
